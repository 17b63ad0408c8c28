"""Each research allocation's time per byte, beside Qwen3-VL's: `python -m benchmarks.layouts`."""

import itertools
from functools import partial

import torch

from benchmarks.timing import markdown_table, race
from mrope import QKNorm, Rope, Spec

SPECS = {
    "Qwen3-VL": Spec.interleaved(128, (24, 20, 20), base=5e6),
    "VideoRoPE": Spec.pattern(128, "hw" * 24 + "t" * 16),
    "HoPE": Spec.pattern(128, "hw" * 24 + "-" * 16),
    "MMRoPE": Spec.pattern(128, "tthwhwhw"),
    "MHRoPE": Spec.by_head(128, "tthhhwww"),
    "Wan": Spec.axial(128, sections=(22, 21, 21), pairing="adjacent"),
    "FLUX": Spec.axial(128, sections=(8, 28, 28), pairing="adjacent"),
}
CELLS = list(itertools.product((256, 4099), (False, True)))


def relative_times(tokens, normed):
    q, k = (torch.randn(1, tokens, heads, 128).bfloat16() for heads in (32, 8))
    ids = torch.rand(3, 1, tokens, dtype=torch.float64) * 4096
    norm = QKNorm(*torch.rand(2, 128).bfloat16()) if normed else None
    ropes = {name: Rope(spec) for name, spec in SPECS.items()}
    times = race({name: partial(rope, q, k, rope.table(ids), norm) for name, rope in ropes.items()}, 4)
    return [f"{seconds / times['Qwen3-VL']:.2f}" for seconds in times.values()]


def main():
    columns = [relative_times(*cell) for cell in CELLS]
    header = ["Allocation", *(f"{'norm + ' * normed}rotate, {tokens:,}" for tokens, normed in CELLS)]
    print("Time over that of Qwen3-VL's layout; 32 + 8 heads of 128, bf16. Target: at most 1.15.\n")
    print(markdown_table(header, list(zip(SPECS, *columns, strict=True))[1:]))


if __name__ == "__main__":
    main()
