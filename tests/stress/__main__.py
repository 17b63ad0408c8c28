"""Many generated cases, and inputs too large for CI: `python -m tests.stress`. It needs Linux and 10 GiB.

`python -m tests.stress call_sequences --sequences 2000 --seed 1` runs one check, at another size and seed.
"""

import argparse
import multiprocessing
import os
import re
import resource
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import torch
import transformers

import mrope
from examples import tiny
from tests.rotary.oracle import QWEN3_VL, assert_rounded_once, exact_pair, make, make_norm
from tests.stress import cases, evictions, sequences

CASES_OF_EACH_KIND = 40_000
GIB = 2**30


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def generated_cases():
    counts = {kind.__name__: Counter() for kind in cases.KINDS}
    for kind in cases.KINDS:
        for seed in range(CASES_OF_EACH_KIND):
            try:
                counts[kind.__name__][kind(Random(seed))] += 1
            except Exception as error:
                error.add_note(f"in cases.{kind.__name__}(Random({seed}))")
                raise
    return {name: dict(count) for name, count in counts.items()}


def call_sequences(count, seed, families):
    """Every core takes one family after another."""
    transformers.logging.set_verbosity_error()  # Each family would repeat the same advice.
    check = partial(sequences.run, count=-(-count // len(families)), seed=seed)
    cores, total = len(os.sched_getaffinity(0)), Counter()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), torch.set_num_threads, (1,)) as pool:
        for family, counts in zip(families, pool.map(check, families), strict=True):
            print(f"  {family}: {counts['sequences']} sequences", flush=True)
            total += counts
    return dict(total)


def a_query_of_over_4_gib():
    q, k, _ = make(QWEN3_VL, dtype=torch.bfloat16, tokens=(1, 1), heads=(32, 1))
    tokens = 4 * GIB // q.nbytes + 3
    ids, norm = torch.randint(2**24, (3, 1, tokens)), make_norm(QWEN3_VL, dtype=torch.bfloat16)
    sample = [0, tokens // 2, tokens - 1]
    expected = exact_pair(QWEN3_VL, q.expand(1, 3, -1, -1), k.expand(1, 3, -1, -1), ids[..., sample], norm)
    q, k = q.repeat(1, tokens, 1, 1), k.repeat(1, tokens, 1, 1)
    for inplace in (False, True):
        assert_rounded_once(
            [x[:, sample] for x in mrope.Rope(QWEN3_VL)(q, k, ids, norm, inplace=inplace)], expected
        )
    return f"{q.numel():,} elements"


def ten_million_tokens_under_a_memory_cap():
    scheme, frames = mrope.load("qwen3-vl"), 40_000
    types = torch.tensor([0] * 8 + [2] * 256).repeat(1, frames)
    cap = memory("VmSize") + GIB
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    positions = scheme.positions({"mm_token_type_ids": types, "video_grid_thw": [[frames, 32, 32]]})
    end = frames * (8 + 16)
    assert positions.next == end
    assert positions.ids[:, 0, -1].tolist() == [end - 16, end - 1, end - 1]
    return f"{types.numel():,} tokens within 1 GiB"


def many_calls_with_flat_memory():
    rope, norm, resident = mrope.Rope(QWEN3_VL), make_norm(QWEN3_VL), []
    q, k, ids = make(QWEN3_VL, tokens=(40, 40), heads=(2, 1))
    leaves = [x.requires_grad_() for x in norm[:2]]
    for call in range(110_001):
        # More shapes than the plans that are kept.
        rows, length = slice(1 + call % 39), slice(1 + call % 40)
        results = rope(q[rows, length], k[rows, length], ids[:, rows, length], norm)
        if call % 10 == 0:
            torch.autograd.grad(results, leaves, results)
        if call in (10_000, 110_000):
            resident.append(memory("VmRSS"))
    growth = (resident[1] - resident[0]) / 2**20
    assert growth < 8, growth
    return f"{growth:+.1f} MiB over 100,000 calls"


def ten_thousand_evictions():
    before, after = evictions.run(10_000)
    return f"the error in bfloat16 went from {before:.4f} to {after:.4f}"


def main():
    checks = {
        check.__name__: check
        for check in (
            generated_cases,
            call_sequences,
            a_query_of_over_4_gib,
            ten_million_tokens_under_a_memory_cap,
            many_calls_with_flat_memory,
            ten_thousand_evictions,
        )
    }
    parser = argparse.ArgumentParser("python -m tests.stress")
    parser.add_argument("check", nargs="?", choices=checks, help="run only this one")
    parser.add_argument("--sequences", type=int, default=20_000, help="how many, over all families")
    parser.add_argument("--seed", type=int, default=0, help="of the sequences")
    parser.add_argument("--families", nargs="+", choices=tiny.FAMILIES, default=tiny.FAMILIES, metavar="NAME")
    options = parser.parse_args()
    checks["call_sequences"] = partial(call_sequences, options.sequences, options.seed, options.families)
    for name in [options.check] if options.check else checks:
        # A process for each, so that a cap or a peak stays its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            print(f"{name}: {pool.submit(checks[name]).result()}", flush=True)


if __name__ == "__main__":
    main()
