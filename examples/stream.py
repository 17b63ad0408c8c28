"""Stream a video file through a Qwen-VL in constant memory, and ask about it along the way."""

import argparse
from itertools import count, islice
from pathlib import Path

import torch

import mrope
from examples import common

WINDOW, ASK_EVERY = 4, 3  # In seconds.


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.stream", description=__doc__)
    parser.add_argument("--video", type=Path, help="default: a pan over Matplotlib's photo of Grace Hopper")
    parser.add_argument("--checkpoint", help="a Qwen-VL's hub id or folder; default: small random weights")
    args = parser.parse_args()

    with common.video_file(args.video, seconds=9) as path:
        model, processor = common.load(args.checkpoint)
        cache = mrope.StreamingCache(mrope.patch(model), frames=WINDOW)

        def encode(text: str, video: list[common.Frame] | None = None) -> dict[str, torch.Tensor]:
            return dict(common.encode(processor, text, video=video or ()).to(model.device))

        model(**encode("<|im_start|>user\nThis is a live video."), past_key_values=cache, logits_to_keep=1)
        question = encode("What do you see now?<|im_end|>\n<|im_start|>assistant\n")
        pictures = common.read_video(path)
        for second in count(1):
            # The tower joins two pictures into one frame.
            if not (pair := list(islice(pictures, 2))):
                break
            cache.start_frame()
            model(**encode(common.VIDEO, pair), past_key_values=cache, logits_to_keep=1)
            held = cache.get_seq_length()
            print(f"{pair[0][0]:6.1f} s: {held} tokens in the cache")
            if second % ASK_EVERY == 0:
                tokens = model.generate(**question, past_key_values=cache, max_new_tokens=12, do_sample=False)
                answer = processor.decode(
                    tokens[0, question["input_ids"].shape[1] :], skip_special_tokens=True
                )
                print(f"{'':10}Answer: {common.printable(answer)}")
                cache.crop(held - cache.get_seq_length())  # Forget the question and the answer.


if __name__ == "__main__":
    common.run(main)
