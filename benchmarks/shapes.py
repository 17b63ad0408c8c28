"""Less common inputs for the CPU kernel, beside PyTorch and a copy: `python -m benchmarks.shapes`."""

import argparse
import statistics
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch

from benchmarks.timing import equalize_memory, markdown_table, race
from mrope import QKNorm, Rope, Spec
from mrope.analysis.workload import Workload, work_name

QWEN3_VL = Spec.interleaved(128, (24, 20, 20))


class Shape(NamedTuple):
    spec: Spec = QWEN3_VL
    heads: tuple[int, int] = (12, 4)
    tokens: int = 777
    dtype: torch.dtype = torch.bfloat16
    normed: bool = True
    form: str = "plain"
    backward: bool = False


SHAPES = {
    "7 tokens": Shape(tokens=7),
    "93 tokens": Shape(tokens=93),
    "777 tokens": Shape(),
    "9,001 tokens": Shape(tokens=9001),
    "777 rows of one token": Shape(form="rows"),
    "1 + 1 heads": Shape(heads=(1, 1)),
    "64 + 64 heads": Shape(heads=(64, 64)),
    "width 40": Shape(Spec.chunked(40, (4, 8, 8))),
    "width 96, fp32, no norm": Shape(Spec.cyclic(96), dtype=torch.float32, normed=False),
    "width 256": Shape(Spec.interleaved(256, (48, 40, 40))),
    "fp16": Shape(dtype=torch.float16),
    "adjacent pairs": Shape(Spec.chunked(128, (16, 24, 24), pairing="adjacent")),
    "Qwen3.5 shape: 64 of 256 channels rotate": Shape(
        Spec.interleaved(256, (11, 11, 10), rotary_dim=64), form="gated"
    ),
    "heads first": Shape(form="heads first"),
    "views of a packed qkv, no norm": Shape(form="packed", normed=False),
}


@dataclass
class Arranged(Workload):
    form: str = "plain"

    def project(self):
        if self.form == "packed":
            heads = [*self.heads, self.heads[1]]
            return self.random(1, self.tokens, sum(heads), self.spec.head_dim).split(heads, 2)[:2]
        if self.form == "rows":
            self.ids = self.ids.view(3, self.tokens, 1)
            return [x.view(self.tokens, 1, *x.shape[2:]) for x in super().project()]
        if self.form == "heads first":
            return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in super().project()]
        return super().project()


def measure(shape):
    case = Arranged(
        *shape[:4], "cpu", shape.normed, shape.backward, gated=shape.form == "gated", form=shape.form
    )
    works = {name: case.work(getattr(case, name)()) for name in ("mrope", "eager", "compiled")}
    if shape.form == "heads first":
        rope, norm = Rope(shape.spec), QKNorm(*case.weights)
        inputs = *(x.transpose(1, 2) for x in case.inputs[0]), rope.table(case.ids)
        works["mrope"] = lambda: rope(*inputs, norm, heads_first=True)
    target, source = case.random(2, case.nbytes // shape.dtype.itemsize)
    times = race(works | {"copy": lambda: target.copy_(source)})
    return min(times["eager"], times["compiled"]) / times["mrope"], times["mrope"] / times["copy"]


def draw(random):
    """A name and a shape that nobody chose, and so nobody tuned to."""
    width, keys, tokens = 8 * random.randint(5, 32), random.randint(1, 8), round(4000 ** random.random())
    heads, dtype = (keys * random.randint(1, 8), keys), random.choice(("float32", "bfloat16", "float16"))
    normed, backward = random.random() < 0.5, random.random() < 0.5
    name = f"{tokens:,} x ({heads[0]} + {keys}) x {width}, {dtype}, {work_name(normed, backward)}"
    return name, Shape(
        Spec.pattern(width, "tthw"), heads, tokens, getattr(torch, dtype), normed, backward=backward
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="draw 16 shapes at random instead")
    seed = parser.parse_args().seed
    equalize_memory()
    shapes = SHAPES if seed is None else dict(map(draw, [Random(seed)] * 16))
    results = {name: measure(shape) for name, shape in shapes.items()}
    rows = [[name, f"{ratio:.1f}x", f"{copies:.1f}"] for name, (ratio, copies) in results.items()]
    print(f"{torch.get_num_threads()} threads. Target: 2x the faster of eager and compiled PyTorch.\n")
    print(markdown_table(["Input", "Speed-up", "Time / copy_"], rows))
    print(f"\nGeometric mean {statistics.geometric_mean(ratio for ratio, _ in results.values()):.1f}x.")


if __name__ == "__main__":
    main()
