"""Take a photo and a video through a patched Qwen-VL, and compare it with the stock model."""

import argparse
from collections.abc import Callable
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import torch
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

import mrope
from benchmarks.timing import race
from examples import common, tiny

MAX_FRAMES = 8


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--image", type=Path, help="default: Matplotlib's photo of Grace Hopper")
    parser.add_argument("--video", type=Path, help=f"{MAX_FRAMES} frames are read; default: a pan over it")
    parser.add_argument("--checkpoint", help="a Qwen-VL's hub id or folder; default: small random weights")
    args = parser.parse_args()

    image = common.read_image(args.image)
    with common.video_file(args.video, seconds=2) as path:
        frames = list(islice(common.read_video(path), MAX_FRAMES))
    stock, processor = common.load(args.checkpoint)
    print(
        f"Image: {common.printable(args.image or 'the sample photo')}, read at {image.width}x{image.height}"
    )
    clip = common.printable(args.video or "an MP4 that pans over the sample photo")
    print(f"Video: {clip}, {len(frames)} frames from its first {frames[-1][0] + 1 / common.FPS:.1f} s")

    question = f"{common.IMAGE}{common.VIDEO}Describe the photo and the video."
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    inputs = common.encode(processor, prompt, [image], frames).to(stock.device)
    positions = mrope.load(stock.config).positions(inputs)
    print_positions(positions.ids[:, 0], inputs["mm_token_type_ids"][0])

    patched = mrope.patch(tiny.twin(stock))
    expected, logits = (model(**inputs, logits_to_keep=32).logits for model in (stock, patched))
    print(
        f"\nDifference from stock: at most {(logits - expected).abs().max():.1e}, in {logits.dtype} logits "
        f"of up to {expected.abs().max():.1f}"
    )
    answer = patched.generate(**inputs, max_new_tokens=32 if args.checkpoint else 8, do_sample=False)
    words = processor.decode(answer[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"Answer: {common.printable(words)}")

    print(f"\nKernel: {mrope.Rope(mrope.load(stock.config).text).kernel(logits)}, on {stock.device}")
    print(f"Speed-up of norm + rotation, at Qwen3-VL-8B's head counts: {rotation_speed_up(positions.ids)}")
    print("  That is over transformers' eager code. Compiled code is far closer: see `mrope bench qwen3-vl`.")
    whole = speed_up(lambda: stock(**inputs, logits_to_keep=1), lambda: patched(**inputs, logits_to_keep=1))
    print(f"Speed-up of the whole model, of whose work that is a small part: {whole}")


def print_positions(ids: torch.Tensor, types: torch.Tensor) -> None:
    print(f"\nPositions of {len(types)} tokens:\n{'':8}{'tokens':>6}  {'t':10}{'h':10}w")
    begin = 0
    for kind, run in groupby(types.tolist()):
        count = len(list(run))
        spans = [(int(axis.min()), int(axis.max())) for axis in ids[:, begin : begin + count]]
        cells = "".join(f"{low if low == high else f'{low}-{high}':<10}" for low, high in spans)
        print(f"  {('text', 'image', 'video')[kind]:6}{count:>6}  {cells}".rstrip())
        begin += count


def rotation_speed_up(ids: torch.Tensor) -> str:
    """One layer's work on these positions, against transformers' own functions, uncompiled."""
    config = qwen3_vl.Qwen3VLTextConfig(rope_parameters={"rope_type": "default", "rope_theta": 5e6})
    q, k = (torch.randn(1, ids.shape[2], heads, 128, device=ids.device) for heads in (32, 8))
    norm = qwen3_vl.Qwen3VLTextRMSNorm(128).to(ids.device)
    cos, sin = qwen3_vl.Qwen3VLTextRotaryEmbedding(config).to(ids.device)(q, ids)
    rope = mrope.Rope(mrope.load(config).text)
    table, fused = rope.table(ids), mrope.QKNorm(norm.weight, norm.weight)
    return speed_up(
        lambda: qwen3_vl.apply_rotary_pos_emb(norm(q), norm(k), cos, sin, unsqueeze_dim=2),
        lambda: rope(q, k, table, fused),
    )


def speed_up(stock: Callable[[], Any], ours: Callable[[], Any]) -> str:
    def to_completion(work: Callable[[], Any]) -> Callable[[], Any]:
        return (lambda: (work(), torch.cuda.synchronize())) if torch.cuda.is_available() else work

    times = race({"stock": to_completion(stock), "ours": to_completion(ours)}, seconds=1)
    return (
        f"{times['stock'] / times['ours']:.2f}x ({times['stock'] * 1e3:.2f} to {times['ours'] * 1e3:.2f} ms)"
    )


if __name__ == "__main__":
    common.run(main)
