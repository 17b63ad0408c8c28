"""A new frame against prefilling the window again, and 10,000 frames: python -m benchmarks.streaming"""

import argparse
import resource
import statistics
import sys
from typing import Any

import torch

import mrope
from benchmarks.model import build, measure, parse_options
from benchmarks.timing import Work, markdown_table, wall_clock
from examples import tiny

WINDOW, PROMPT, TIMESTAMP = 32, 32, 6


def stream(model: Any, frame: tuple[int, int, int]) -> tuple[mrope.StreamingCache, Work]:
    """A full window, and the work of one more frame: eviction, tower and decoder."""
    cache, inputs = mrope.StreamingCache(model, WINDOW), tiny.sample(model, TIMESTAMP, frame)
    model(**tiny.sample(model, PROMPT), past_key_values=cache)

    def work() -> None:
        cache.start_frame()
        model(**inputs, past_key_values=cache, logits_to_keep=1).logits[0, 0, 0].item()

    for _ in range(WINDOW):
        work()
    return cache, work


def peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def endurance(options: argparse.Namespace) -> str:
    """On a tiny model, where any cost that grows has nothing to hide behind."""
    model = mrope.patch(tiny.model("qwen3_vl").to(options.device, getattr(torch, options.dtype)))
    (cache, work), rows = stream(model, (1, 4, 6)), []
    for done in range(1000, 10_001, 1000):
        milliseconds = 1e3 * statistics.median(wall_clock(work, 1) for _ in range(1000))
        if done in (1000, 5000, 10_000):
            memory = f"{peak_megabytes(options.device):.1f}"
            rows.append([f"{done:,}", f"{milliseconds:.2f}", cache.get_seq_length(), memory])
    return markdown_table(["Frames", "A frame, ms", "Cached tokens", "Peak memory, MB"], rows)


def against_prefill(options: argparse.Namespace) -> str:
    """The baseline keeps the tower's features, and prefills the window again. Both encode the new frame."""
    stock, patched = build(options)
    frame, kept = (1, 16 * options.scale, 16), {}
    window, new = (tiny.sample(stock, *parts) for parts in ([PROMPT, *[TIMESTAMP, frame] * WINDOW], [frame]))
    decoder = stock.get_decoder()
    with decoder.register_forward_pre_hook(lambda _, args, kwargs: kept.update(kwargs), with_kwargs=True):
        stock(**window, logits_to_keep=1)
    pixels = new["pixel_values"], new["image_grid_thw"]
    contenders = {
        "prefill": lambda: decoder(**kept),
        "stock tower": lambda: stock.model.get_image_features(*pixels),
        "frame": stream(patched, frame)[1],
        "our tower": lambda: patched.model.get_image_features(*pixels),
    }
    times = measure(contenders, options)
    pairs = {
        "decoder": (times["prefill"], times["frame"] - times["our tower"]),
        "with the tower": (times["prefill"] + times["stock tower"], times["frame"]),
    }
    rows = [
        [name, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}x"]
        for name, (theirs, ours) in pairs.items()
    ]
    header = [f"A window of {window['input_ids'].shape[1]:,} tokens", "Prefill, ms", "Stream, ms", "Speed-up"]
    return markdown_table(header, rows)


@torch.no_grad()
def main() -> None:
    options = parse_options(__doc__)
    print(endurance(options), end="\n\n")  # First, while the peak of memory is still its own.
    print(against_prefill(options))


if __name__ == "__main__":
    main()
