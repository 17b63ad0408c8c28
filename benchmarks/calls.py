"""`shift`, `load` and the collator, each beside its usual stand-in: `python -m benchmarks.calls`."""

from tempfile import TemporaryDirectory

import torch
import transformers
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding, rotate_half

import mrope
from benchmarks.timing import markdown_table, race
from examples import tiny


def shift(tokens):
    config = transformers.Qwen3VLTextConfig()
    tables, rope = Qwen3VLTextRotaryEmbedding(config), mrope.Rope(mrope.load(config).text)
    k, offset = torch.randn(1, 8, tokens, 128).bfloat16(), torch.randint(99, (3, 1, tokens))

    def rotate(k, cos, sin):
        return k * cos[:, None] + rotate_half(k) * sin[:, None]

    def theirs(k, offset):
        return rotate(k, *tables(k, offset))

    whole, part = (torch.compile(each, dynamic=False) for each in (theirs, rotate))
    works = {
        "mrope": lambda: rope.shift(k, offset, heads_first=True),
        "eager": lambda: theirs(k, offset),
        "compiled": lambda: whole(k, offset),
        "eager table, compiled rotation": lambda: part(k, *tables(k, offset)),
    }
    for work in works.values():
        torch.testing.assert_close(work(), works["mrope"](), rtol=0, atol=0.1)  # They round three times.
    return race(works)


def load():
    with TemporaryDirectory() as folder:
        transformers.Qwen3VLConfig().save_pretrained(folder)
        theirs = transformers.AutoConfig.from_pretrained
        assert mrope.load(theirs(folder)) == mrope.load(folder)
        return race({"mrope": lambda: mrope.load(folder), "AutoConfig": lambda: theirs(folder)})


def collate(count):
    model = tiny.model("qwen3_vl")
    samples = [tiny.sample(model, 9 + n, (1, 16, 10 + 2 * (n % 9)), 40 + 7 * n) for n in range(count)]
    collator, keys = mrope.PackingCollator(model.config), ("input_ids", "mm_token_type_ids", "image_grid_thw")

    def theirs():
        ids = [model.model.get_rope_index(**{key: one[key] for key in keys})[0] for one in samples]
        joined = {
            key: torch.cat([one[key] for one in samples], int(key in keys[:2]))
            for key in (*keys, "pixel_values")
        }
        return joined | {"position_ids": torch.cat(ids, 2)}

    assert torch.equal(theirs()["position_ids"], collator(samples)["position_ids"][1:])
    return race({"mrope": lambda: collator(samples), "get_rope_index and cat": theirs})


def main():
    results = {f"`shift` of {tokens:,} keys, 8 heads, bf16": shift(tokens) for tokens in (33, 5003)}
    results["`load` of a folder"] = load()
    results |= {f"the collator, {count} samples with an image": collate(count) for count in (3, 32)}
    rows = []
    for work, times in results.items():
        ours = times.pop("mrope")
        peer = min(times, key=times.get)
        rows.append([work, f"{ours * 1e6:,.0f}", peer, f"{times[peer] / ours:.1f}x"])
    print(markdown_table(["Work", "mrope, µs", "Fastest peer", "Speed-up"], rows))


if __name__ == "__main__":
    main()
