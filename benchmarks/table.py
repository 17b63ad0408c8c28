"""The cos/sin table beside transformers' rotary module, on Linux: `python -m benchmarks.table`."""

import re
from functools import partial
from pathlib import Path

import torch
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

import mrope
from benchmarks.timing import markdown_table, race
from mrope.rotary import allocator

FRAMES = (1024, 10_240)


def on_fresh_memory(work):
    allocator._pool.clear()
    work()


def peak_megabytes(work):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    allocator._pool.clear()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    held = work()
    grown = peak() - before
    del held
    return grown


def compare(ids):
    config = qwen3_vl.Qwen3VLTextConfig(rope_parameters={"rope_type": "default", "rope_theta": 5e6})
    stock, rope = qwen3_vl.Qwen3VLTextRotaryEmbedding(config), mrope.Rope(mrope.load(config).text)
    like = torch.empty(0, dtype=torch.bfloat16)
    first = ids[..., :1000]
    cos_and_sin = torch.stack(stock(like.float(), first), dim=-2)[..., :64]
    torch.testing.assert_close(rope.table(first).values, cos_and_sin, rtol=0, atol=1e-4)

    ours, theirs = partial(rope.table, ids), partial(stock, like, ids)
    times = race({"theirs": theirs, "fresh": partial(on_fresh_memory, ours), "ours": ours}, 3)
    long = ids.shape[2] > 10_000
    return [
        f"{ids.shape[2]:,}",
        *(f"{times[name] * 1e3:,.{0 if long else 3}f}" for name in ("theirs", "ours")),
        *(f"{times['theirs'] / times[name]:.1f}x" for name in ("ours", "fresh")),
        f"{peak_megabytes(theirs):,.0f} / {peak_megabytes(ours):,.0f}" if long else "",
    ]


def main():
    prompts = [[mrope.Text(1)], [mrope.Text(48), mrope.Image(14, 18)]]
    prompts += [[mrope.Text(8), mrope.Image(16, 16)] * frames for frames in FRAMES]
    rows = [compare(mrope.place(prompt).ids) for prompt in prompts]
    print("Qwen3-VL's table for a bf16 model. Target at 270K tokens: 10x, with half the peak memory.\n")
    header = ["Tokens", "transformers, ms", "mrope, ms", "Speed-up", "On fresh memory", "Peak, MB"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
