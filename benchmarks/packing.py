"""A training step on mixed lengths, packed against padded: python -m benchmarks.packing"""

from typing import Any

import mrope
from benchmarks.model import build, measure, parse_options
from benchmarks.timing import Work, markdown_table
from examples import tiny

# An image's side in patches, or 0 for none, and the text after it. Most samples are short, as in chat data.
SAMPLES = [(8, 24), (16, 40), (0, 60), (24, 170), (12, 30), (16, 110), (0, 130), (8, 50)]


def training_step(model: Any, batch: dict[str, Any]) -> Work:
    def work() -> None:
        model(**{"use_cache": False, **batch}).loss.backward()
        model.zero_grad()

    return work


def main() -> None:
    options = parse_options(__doc__)
    stock, patched = (model.train() for model in build(options))
    samples = []
    for side, text in SAMPLES:
        image = [(1, side * options.scale, side)] if side else []
        sample = tiny.sample(stock, 4, *image, text * options.scale)
        samples.append(
            sample | {"labels": sample["input_ids"].masked_fill(sample["mm_token_type_ids"] > 0, -100)}
        )
    padded, packed = tiny.batch(samples, "right"), mrope.PackingCollator(stock.config)(samples)
    runs = {
        "padded, stock": (stock, padded),
        "padded, patched": (patched, padded),
        "packed, stock": (stock, packed),
        "packed, patched": (patched, packed),
    }
    times = measure({name: training_step(*run) for name, run in runs.items()}, options)
    rows = []
    for name, (_, batch) in runs.items():
        tokens = batch["input_ids"].numel()
        padding = 1 - packed["input_ids"].numel() / tokens
        ratio = times["padded, stock"] / times[name]
        rows.append([name, tokens, f"{padding:.0%}", f"{times[name]:.0f}", f"{ratio:.2f}x"])
    print(
        markdown_table(["Batch and model", "Tokens", "Padding", "Forward + backward, ms", "Speed-up"], rows)
    )


if __name__ == "__main__":
    main()
