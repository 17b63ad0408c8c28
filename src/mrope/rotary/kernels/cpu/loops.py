"""The CPU kernels. Each takes the address of a record of arguments, and does its own thread's part.

Each outer function returns the source of one variant; what it closes over is constant there. Lengths and
strides are not, so a new length compiles nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, float32
from numba.extending import register_jitable

from mrope.rotary.kernels.cpu.simd import (
    BFLOAT16,
    FLOAT32,
    call,
    join_pairs,
    load,
    pointer,
    prefetch,
    split_pairs,
    store,
    total,
    zeros,
)

Source = Callable[[int], None]
_TEAM = [("thread_number", "i8"), ("thread_count", "i8")]
# Fields of two are for q and k. Strides are in bytes, along (batch, seq, head).
ROTATE = np.dtype(
    [
        *_TEAM,
        *[("out", "i8", 2), ("x", "i8", 2), ("table", "i8"), ("weight", "i8", 2), ("grad", "i8", 2)],
        *[("weight_grad", "i8", 2), ("partials", "i8")],
        *[("x_strides", "i8", (2, 3)), ("out_strides", "i8", (2, 3)), ("grad_strides", "i8", (2, 3))],
        *[("heads", "i8", 2), ("tokens", "i8"), ("seq", "i8"), ("table_rows", "i8"), ("blocks", "i8")],
        *[("sine_sign", "f8"), ("eps", "f8"), ("offset", "f8")],
    ]
)
# Here strides are in elements, along (row, batch, seq).
TABULATE = np.dtype(
    [
        *_TEAM,
        *[("ids", "i8"), ("pair_rows", "i8"), ("rates", "i8"), ("table", "i8"), ("strides", "i8", 3)],
        *[("rows", "i8"), ("batch", "i8"), ("seq", "i8"), ("pairs", "i8"), ("amplitude", "f8")],
    ]
)
# So many tokens' cos and sin stay in the first-level cache while q and then k use them.
_TILE = 16
_CACHE_LINE, _HEADS_AHEAD = 64, 5
_BATCH, _SEQ, _HEAD = range(3)


@register_jitable
def _my_range(job: Any, count: int) -> range:
    if job.thread_count == 0:
        return range(0, count)
    thread, threads = call(job.thread_number), call(job.thread_count)
    return range(count * thread // threads, count * (thread + 1) // threads)


def rotate(
    kind: int, weight_kind: int, dim: int, pairs: int, adjacent: bool, norm: bool, backward: bool, *runs: int
) -> Source:
    run_count, kv_heads = len(runs) - 1, runs[-1]
    row_bytes, head_bytes = 8 * pairs * run_count, dim * (4 if kind == FLOAT32 else 2)
    # A sum needs no order, and bfloat16 widens in the fewest steps as adjacent pairs.
    summed_as_pairs, summed_pairs = (True, dim // 2) if kind == BFLOAT16 else (False, 0)

    def kernel(address: int) -> None:
        job = carray(pointer(address), 1, ROTATE)[0]
        sine_sign, eps, offset = float32(job.sine_sign), float32(job.eps), float32(job.offset)

        def load_head(at: int, kind: int) -> Any:
            return load(at, kind, dim, pairs, adjacent)

        def inverse_rms(at: int) -> Any:
            x = load(at, kind, dim, summed_pairs, summed_as_pairs)
            return float32(1) / np.sqrt(total(x * x) * float32(1 / dim) + eps)

        def rotate_head(x: Any, at: int) -> Any:
            cos, sin = load(at, FLOAT32, pairs, 0, False), load(at + row_bytes // 2, FLOAT32, pairs, 0, False)
            if not norm:
                sin = sin * sine_sign
            a, b = split_pairs(x, pairs)
            if backward:
                return join_pairs(x, a * cos + b * sin, b * cos - a * sin)
            return join_pairs(x, a * cos - b * sin, b * cos + a * sin)

        def part_of_table(head: int, group: int) -> int:
            """How many bytes into a token's cosines this head's own begin."""
            run = 0
            for later in range(1, run_count):
                run += head >= runs[later] * group
            return run * 4 * pairs

        def do_line(length: int, starts: Any, steps: Any, group: int, gain: Any, partial: Any) -> Any:
            """Do evenly spaced heads, and return `partial` plus theirs of the weight's gradient."""
            x_at, out_at, grad_at, table_at, head = starts
            next_scale = inverse_rms(x_at) if norm else float32(1)
            for index in range(length):
                x, scale = load_head(x_at, kind), next_scale
                x_at += steps[0]
                for offset_in_head in range(0, head_bytes, _CACHE_LINE):
                    prefetch(x_at + _HEADS_AHEAD * steps[0] + offset_in_head)
                    prefetch(out_at + _HEADS_AHEAD * steps[1] + offset_in_head)
                # One head ahead, so that nothing waits for a sum and a square root.
                if norm and index + 1 < length:
                    next_scale = inverse_rms(x_at)
                angles_at = table_at + part_of_table(head + index * steps[4], group)
                if backward:
                    grad = rotate_head(load_head(grad_at, kind), angles_at) * scale
                    partial = partial + grad * x
                    grad = grad * gain
                    x = grad - x * (total(grad * x) * scale * float32(1 / dim) * scale)
                else:
                    x = rotate_head(x * scale * gain if norm else x, angles_at)
                store(out_at, x, kind, dim, pairs, adjacent)
                out_at, grad_at, table_at = out_at + steps[1], grad_at + steps[2], table_at + steps[3]
            return partial

        def do_tile(block: int, side: int, batch: int, step: int, tokens: int) -> None:
            heads = job.heads[side]
            x = _walk(job.x[side], job.x_strides[side], batch, step)
            out = _walk(job.out[side], job.out_strides[side], batch, step)
            grad = _walk(job.grad[side], job.grad_strides[side], batch, step)
            table = (job.table + (batch * job.table_rows + step) * row_bytes, row_bytes, 0)
            # Go through memory in order, whether a token's heads or a head's tokens lie together.
            by_token = heads > 1 and (x[_HEAD] < x[_SEQ] or tokens == 1)
            outer, inner, lines, length = (
                (_SEQ, _HEAD, tokens, heads) if by_token else (_HEAD, _SEQ, heads, tokens)
            )
            steps = x[inner], out[inner], grad[inner], table[inner], int(by_token)
            gain = load_head(job.weight[side], weight_kind) + offset if norm else zeros(dim, pairs)
            partial = zeros(dim, pairs)
            for line in range(lines):
                starts = (
                    x[0] + line * x[outer],
                    out[0] + line * out[outer],
                    grad[0] + line * grad[outer],
                    table[0] + line * table[outer],
                    0 if by_token else line,
                )
                if by_token:  # The table is read in bursts, which the processor's own prefetcher misses.
                    for ahead in range(row_bytes, 2 * row_bytes, _CACHE_LINE):
                        prefetch(starts[3] + ahead)
                partial = do_line(length, starts, steps, heads // kv_heads, gain, partial)
            if backward:
                partial_at = job.partials + (2 * block + side) * 4 * dim
                store(partial_at, load_head(partial_at, FLOAT32) + partial, FLOAT32, dim, pairs, adjacent)

        for block in _my_range(job, job.blocks):
            token, end = job.tokens * block // job.blocks, job.tokens * (block + 1) // job.blocks
            while token < end:
                batch, step = divmod(token, job.seq)
                tokens = min(_TILE, end - token, job.seq - step)
                for side in range(2):
                    do_tile(block, side, batch, step, tokens)
                token += tokens

    return kernel


@register_jitable(forceinline=True)
def _walk(address: int, strides: Any, batch: int, step: int) -> tuple[int, int, int]:
    """Where a tile starts, and its strides by token and by head."""
    return address + batch * strides[_BATCH] + step * strides[_SEQ], strides[_SEQ], strides[_HEAD]


def reduce_weight_grad(weight_kind: int, dim: int) -> Source:
    """Sum the blocks' partial sums of the weights' gradients, in an order that no thread count changes."""

    def kernel(address: int) -> None:
        job = carray(pointer(address), 1, ROTATE)[0]
        for side in range(2):
            gradient = zeros(dim, 0)
            for block in range(job.blocks):
                gradient = gradient + load(
                    job.partials + (2 * block + side) * 4 * dim, FLOAT32, dim, 0, False
                )
            store(job.weight_grad[side], gradient, weight_kind, dim, 0, False)

    return kernel


def tabulate(floating: bool) -> Source:
    id_type = np.float64 if floating else np.int64

    def kernel(address: int) -> None:
        job = carray(pointer(address), 1, TABULATE)[0]
        pairs, amplitude = job.pairs, float32(job.amplitude)
        ids = carray(pointer(job.ids), 1 << 59, id_type)
        rows = carray(pointer(job.pair_rows), pairs, np.int64)
        rates = carray(pointer(job.rates), pairs, np.float64)
        table = carray(pointer(job.table), (job.batch * job.seq, 2, pairs), np.float32)
        second_row, third_row = min(1, job.rows - 1) * job.strides[0], (job.rows - 1) * job.strides[0]
        for token in _my_range(job, len(table)):
            batch, step = divmod(token, job.seq)
            at = batch * job.strides[1] + step * job.strides[2]
            first, second, third = float(ids[at]), float(ids[at + second_row]), float(ids[at + third_row])
            for pair in range(pairs):
                row = rows[pair]
                cycles = (first if row == 0 else second if row == 1 else third) * rates[pair]
                # Dropping whole cycles in float64 leaves an angle small enough for float32.
                cos, sin = _cos_sin(float32(4 * (cycles - np.rint(cycles))))
                table[token, 0, pair], table[token, 1, pair] = cos * amplitude, sin * amplitude

    return kernel


@register_jitable(fastmath={"contract"}, forceinline=True)
def _cos_sin(quarters: Any) -> tuple[Any, Any]:
    """Of -2 to 2 quarter cycles. Taylor's series vectorises, where the C library's functions do not."""
    whole = np.rint(quarters)
    angle = (quarters - whole) * float32(np.pi / 2)
    square = angle * angle
    cos = sin = float32(1)
    for power in (8, 6, 4, 2):
        cos = float32(1) - cos * square * float32(1 / (power * (power - 1)))
        sin = float32(1) - sin * square * float32(1 / (power * (power + 1)))
    sin *= angle
    whole_cos, whole_sin = float32(1) - abs(whole), whole * (float32(2) - abs(whole))
    return cos * whole_cos - sin * whole_sin, sin * whole_cos + cos * whole_sin
