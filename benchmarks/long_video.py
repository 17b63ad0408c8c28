"""Memory and time of a long video's prefill, whole and pruned: python -m benchmarks.long_video"""

import argparse
import statistics
from functools import partial
from typing import Any

import torch

import mrope
from benchmarks.meters import Meter, alternate, parse_options, prepare_heap
from benchmarks.subjects import Narrow, Qwen, Sample
from benchmarks.timing import markdown_table
from examples import tiny

HEADER = [
    "Tokens",
    "Model",
    "Time, s",
    "Speed-up",
    "Decoder's speed-up",
    "Peak, MB",
    "Share of stock's",
    "Features, MB",
    "Tower's work, MB",
    "Decoder's work, MB",
]


class Prefill:
    """One model's prefill, with meters on its tower and its decoder."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.tower, self.decoder = tiny.twin(model), Meter(device), Meter(device)
        for module, meter in (
            (self.model.model.visual, self.tower),
            (self.model.get_decoder(), self.decoder),
        ):
            module.register_forward_pre_hook(lambda *_, meter=meter: meter.start())
            module.register_forward_hook(lambda *_, meter=meter: meter.stop())

    def __call__(self, inputs: Sample) -> torch.Tensor:
        outputs = self.model(**inputs, use_cache=True, logits_to_keep=1)
        cache = outputs.get("cache") or outputs["past_key_values"]
        self.cache_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        return outputs.logits.float()


def compare(subject: Qwen, inputs: Sample, pruned: bool = True) -> list[list[object]]:
    """The peak is without inputs and cache. A part's work is its peak, less what it returns."""
    options, models = subject.options, {"stock": subject.stock, "patched": subject.ours}
    if pruned:
        models["pruned, 0.75"] = mrope.patch(tiny.twin(subject.stock), prune_video=0.75)
    runs = {name: Prefill(model, options.device) for name, model in models.items()}
    found = alternate(
        {name: partial(run, inputs) for name, run in runs.items()}, options.device, options.seconds
    )
    error = (found["patched"].result - found["stock"].result).norm() / found["stock"].result.norm()
    assert error < 0.1, f"the patched model computes something else: {error}"
    peaks = {name: found[name].peak - run.cache_bytes for name, run in runs.items()}
    decoder = {name: statistics.median(run.decoder.times) for name, run in runs.items()}
    return [
        [
            f"{inputs['input_ids'].shape[1]:,}",
            name,
            f"{found[name].seconds:.3f}",
            f"{found['stock'].seconds / found[name].seconds:.2f}x",
            f"{decoder['stock'] / decoder[name]:.2f}x",
            f"{peaks[name] / 1e6:,.0f}",
            f"{peaks[name] / peaks['stock']:.2f}",
            *(f"{size / 1e6:,.0f}" for size in (run.tower.kept, run.tower.working, run.decoder.working)),
        ]
        for name, run in runs.items()
    ]


def with_one_pad(inputs: Sample) -> Sample:
    return inputs | {
        key: torch.nn.functional.pad(inputs[key], (1, 0)) for key in tiny.BY_TOKEN if key in inputs
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, nargs="+", default=[48, 496], help="of 64 tokens")
    options = parse_options(parser)
    prepare_heap(options.device, share=0.4)
    subject = Qwen(options)
    compare(subject, subject.prompt(2))  # It loads the kernels.
    for frames in options.frames:
        print(markdown_table(HEADER, compare(subject, subject.prompt(frames))), end="\n\n", flush=True)
    narrow = Narrow(options)
    compare(narrow, narrow.prompt(2))
    rows = compare(narrow, with_one_pad(narrow.prompt(256)), pruned=False)
    print(f"With one pad token, on a narrow model\n\n{markdown_table(HEADER, rows)}")


if __name__ == "__main__":
    main()
