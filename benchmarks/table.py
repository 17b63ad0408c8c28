"""The cos/sin table beside transformers' rotary module: `python -m benchmarks.table`."""

import torch
from torch.profiler import profile
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

import mrope
from benchmarks.timing import markdown_table, race

FRAMES = (1024, 10_240)


def peak_bytes(work):
    with profile(profile_memory=True) as recording:
        work()
    changes = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def compare(ids):
    config = qwen3_vl.Qwen3VLTextConfig(rope_parameters={"rope_type": "default", "rope_theta": 5e6})
    stock, rope = qwen3_vl.Qwen3VLTextRotaryEmbedding(config), mrope.Rope(mrope.load(config).text)
    like = torch.empty(0, dtype=torch.bfloat16)
    first = ids[..., :1000]
    cos_and_sin = torch.stack(stock(like.float(), first), dim=-2)[..., :64]
    torch.testing.assert_close(rope.table(first).values, cos_and_sin, rtol=0, atol=1e-4)

    works = {"stock": lambda: stock(like, ids), "ours": lambda: rope.table(ids)}
    times, peaks = race(works, 3), {name: peak_bytes(work) for name, work in works.items()}
    return [
        f"{ids.shape[2]:,}",
        *(f"{times[name] * 1e3:,.{3 if times[name] < 1e-3 else 1}f} ms" for name in works),
        f"{times['stock'] / times['ours']:.1f}x",
        f"{peaks['ours'] / 1e6:,.1f} MB",
        f"{peaks['ours'] / peaks['stock']:.2f}",
    ]


def main():
    prompts = [[mrope.Text(1)], [mrope.Text(48), mrope.Image(14, 18)]]
    prompts += [[mrope.Text(8), mrope.Image(16, 16)] * frames for frames in FRAMES]
    rows = [compare(mrope.place(prompt).ids) for prompt in prompts]
    print("Qwen3-VL's table for a bf16 model. Target at 270K tokens: 10x, with half the peak memory.\n")
    header = ["Tokens", "transformers", "mrope", "Speed-up", "Our peak memory", "Share of theirs"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
