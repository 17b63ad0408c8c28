"""The Triton kernels against transformers, `torch.compile` and Liger: `python -m benchmarks.gpu`."""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch
import torch._inductor.config

from benchmarks.contenders import SHAPES, Case, Cell
from benchmarks.timing import markdown_table, race

PEERS = ("eager", "compiled", "liger", "liger_strided")
WORK = [(shape, shape.startswith("Qwen3.5")) for shape in SHAPES]
WORK.insert(1, ("Qwen3-VL-8B", True))
CELLS = [
    Cell(shape, tokens, torch.bfloat16, normed, backward)
    for shape, normed in WORK
    for backward in (False, True)
    for tokens in (1, 64, 2048, 8192, 30_011)
    if tokens > 64 or not (backward or shape.startswith("vision"))
]
# Inputs go round at least four times an H100's L2 cache, but for decode, whose inputs were just written.
WORKING_SET = 200 * 2**20
STEPS_PER_GRAPH = 12

# The warm-up processes share the card, so what Inductor's autotuner measures there must not be kept.
torch._inductor.config.autotune_local_cache = False
torch._inductor.config.compile_threads = 1


def cuda_events(work, calls):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # so that the card is not idle when the clock starts
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def captured(work):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(STEPS_PER_GRAPH):
        work()
    graph.capture_end()
    return lambda: graph.replay()


def contenders(cell):
    spec, *heads = SHAPES[cell.shape]
    nbytes = cell.tokens * sum(heads) * spec.head_dim * cell.dtype.itemsize
    case = Case(cell, "cuda", copies=-(-WORKING_SET // nbytes) if cell.tokens > 64 else 1)
    works = {name: case.work(getattr(case, name)()) for name in ("mrope", *PEERS)}
    if not cell.backward:
        works |= {"inplace": case.work(case.mrope(inplace=True)), "copy": case.copy()}
        # In a graph, a large `copy_` is slower than a kernel that moves the same bytes.
        works["negate"] = case.copy(lambda out, x: torch.neg(x, out=out))
    return works


def fill_compile_caches(cell):
    contenders(cell)
    torch.cuda.empty_cache()


def measure(cell):
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        works = contenders(cell)
        calls = race(works, 0.5, cuda_events)
        graphs = race({name: captured(work) for name, work in works.items()}, 0.2, cuda_events)
    torch.cuda.empty_cache()
    return {
        "shape": cell.shape,
        "work": cell.work,
        "tokens": cell.tokens,
        "call_us": {name: round(seconds * 1e6, 2) for name, seconds in calls.items()},
        "graph_us": {name: round(seconds * 1e6 / STEPS_PER_GRAPH, 2) for name, seconds in graphs.items()},
    }


def row(result):
    columns = [result["shape"], result["work"], f"{result['tokens']:,}"]
    for times in (result["call_us"], result["graph_us"]):
        columns += [
            f"{times['mrope']:.1f}",
            " / ".join(f"{times[peer] / times['mrope']:.2f}" for peer in PEERS),
        ]
    if "copy" not in times or result["tokens"] <= 64:
        return [*columns, ""]
    return [*columns, f"{min(times['copy'], times['negate']) / times['mrope']:.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("build/gpu.json"), help="where the times go")
    target = parser.parse_args().json
    if not torch.cuda.is_available():
        parser.error("no CUDA device found")
    with ProcessPoolExecutor(min(14, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_compile_caches, CELLS))
    machine = {"gpu": torch.cuda.get_device_name()}
    machine |= {name: version(name) for name in ("torch", "triton", "transformers", "liger-kernel")}
    results = []
    for cell in CELLS:
        results.append(measure(cell))
        print(*row(results[-1]), sep=" | ", file=sys.stderr, flush=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps({"machine": machine, "results": results}, indent=1))
    ratios = "speed-up over eager / compiled / Liger / Liger's strided"
    header = ["Shape", "Work", "Tokens", "Call, µs", ratios, "Graph, µs", ratios, "Share of copy bandwidth"]
    table = f"{machine}\n\n{markdown_table(header, map(row, results))}\n"
    target.with_suffix(".md").write_text(table, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main()
