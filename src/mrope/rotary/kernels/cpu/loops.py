"""The CPU kernels. Each takes the address of a record of arguments, and does its own thread's part.

Each outer function returns the source of one variant; what it closes over is constant there. Lengths and
strides are not, so a new length compiles nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, float32
from numba.extending import register_jitable

from mrope.rotary.kernels.cpu.channels import (
    ADJACENT,
    BFLOAT16,
    EVEN_ODD,
    FLOAT32,
    ITEM_BYTES,
    PLAIN,
    finish_stores,
    load,
    load_squares,
    store,
)
from mrope.rotary.kernels.cpu.simd import (
    LANES,
    call,
    join_pairs,
    pointer,
    prefetch,
    scratch,
    split_pairs,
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
        *[("prefetches", "i8"), ("streams", "i8")],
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
# A tile is so many tokens, whose cos and sin stay in the first-level cache while q and then k use them.
_TILE, _MOST_STAGED_BYTES = 16, 8192
_CACHE_LINE, _BYTES_AHEAD = 64, 4096
# A norm's scale is found so many heads early, so that nothing waits for a sum and a square root.
_SCALES_AHEAD = 4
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
    order = ADJACENT if adjacent else EVEN_ODD if kind == BFLOAT16 else PLAIN
    table_order = PLAIN if adjacent else order
    run_count, kv_heads = len(runs) - 1, runs[-1]
    row_bytes, head_bytes = 8 * pairs * run_count, dim * ITEM_BYTES[kind]
    heads_ahead, alignment = max(1, _BYTES_AHEAD // head_bytes), math.gcd(_CACHE_LINE, head_bytes)
    lanes = -(-pairs // LANES) * LANES
    staged_row_bytes = 8 * lanes * run_count
    tile = max(1, min(_TILE, _MOST_STAGED_BYTES // staged_row_bytes))
    staged_bytes = tile * staged_row_bytes

    def kernel(address: int) -> None:
        job = carray(pointer(address), 1, ROTATE)[0]
        sine_sign, eps, offset = float32(job.sine_sign), float32(job.eps), float32(job.offset)
        prefetches, staged = job.prefetches != 0, scratch(staged_bytes)
        scales = carray(pointer(scratch(_CACHE_LINE)), _SCALES_AHEAD, np.float32)

        def load_head(at: int, kind: int) -> Any:
            return load(at, kind, dim, pairs, order)

        def prefetch_head(at: int) -> None:
            if prefetches:
                for line in range(0, head_bytes, _CACHE_LINE):
                    prefetch(at + line)

        def inverse_rms(at: int) -> Any:
            return float32(1) / np.sqrt(total(load_squares(at, kind, dim)) * float32(1 / dim) + eps)

        def stage_table(at: int, tokens: int) -> None:
            """Copy a tile's cos and sin to the stack: signed, in the lanes' order, padded to whole chunks."""
            for token in range(tokens):
                # The table is read in bursts, which the processor's own prefetcher misses.
                for line in range(0, row_bytes if prefetches else 0, _CACHE_LINE):
                    prefetch(at + (tile + token) * row_bytes + line)
                for run in range(run_count):
                    source = at + token * row_bytes + run * 4 * pairs
                    target = staged + token * staged_row_bytes + run * 8 * lanes
                    cos = load(source, FLOAT32, pairs, 0, table_order)
                    sin = load(source + row_bytes // 2, FLOAT32, pairs, 0, table_order) * sine_sign
                    store(target, cos, FLOAT32, lanes, 0, PLAIN)
                    store(target + 4 * lanes, sin, FLOAT32, lanes, 0, PLAIN)

        def rotate_head(x: Any, row_at: int, head: int, group: int) -> Any:
            run = 0
            for later in range(1, run_count):
                run += head >= runs[later] * group
            at = row_at + run * 8 * lanes
            cos, sin = load(at, FLOAT32, lanes, 0, PLAIN), load(at + 4 * lanes, FLOAT32, lanes, 0, PLAIN)
            a, b = split_pairs(x, pairs)
            return join_pairs(x, a * cos - b * sin, b * cos + a * sin)

        def do_tile(block: int, side: int, batch: int, step: int, tokens: int) -> None:
            """Do the heads of q or of k, in lines of evenly spaced ones."""
            heads = job.heads[side]
            x = _walk(job.x[side], job.x_strides[side], batch, step)
            out = _walk(job.out[side], job.out_strides[side], batch, step)
            grad = _walk(job.grad[side], job.grad_strides[side], batch, step)
            table = (staged, staged_row_bytes, 0)
            # Go through memory in order, whether a token's heads or a head's tokens lie together.
            by_token = heads > 1 and (x[_HEAD] < x[_SEQ] or tokens == 1)
            outer, inner, lines, length = (
                (_SEQ, _HEAD, tokens, heads) if by_token else (_HEAD, _SEQ, heads, tokens)
            )
            x_step, out_step, grad_step, table_step = x[inner], out[inner], grad[inner], table[inner]
            # Lines of x may have a gap between them, such as k and v of a packed tensor.
            gap = x[outer] - length * x_step
            lines_ahead, left_over = divmod(heads_ahead, length)
            prefetched = lines_ahead * x[outer] + left_over * x_step
            streams = job.streams != 0 and (out[0] | out[_SEQ] | out[_HEAD]) % alignment == 0
            gain = load_head(job.weight[side], weight_kind) + offset if norm else zeros(dim, pairs)
            partial, group = zeros(dim, pairs), heads // kv_heads

            ahead_at, left_in_line, done, count = x[0], length, 0, lines * length
            for first in range(min(_SCALES_AHEAD, count) if norm else 0):
                scales[first] = inverse_rms(ahead_at)
                ahead_at, left_in_line = _advance(ahead_at, left_in_line, length, x_step, gap)
            for line in range(lines):
                x_at, out_at = x[0] + line * x[outer], out[0] + line * out[outer]
                grad_at, table_at = grad[0] + line * grad[outer], table[0] + line * table[outer]
                for index in range(length):
                    prefetch_head(x_at + (prefetched if index < length - left_over else prefetched + gap))
                    slot, head = np.uint64(done % _SCALES_AHEAD), index if by_token else line
                    scale = scales[slot] if norm else float32(1)
                    if norm and done + _SCALES_AHEAD < count:
                        scales[slot] = inverse_rms(ahead_at)
                        ahead_at, left_in_line = _advance(ahead_at, left_in_line, length, x_step, gap)
                    value = load_head(x_at, kind)
                    if backward:
                        prefetch_head(grad_at + heads_ahead * grad_step)
                        rotated = rotate_head(load_head(grad_at, kind), table_at, head, group) * scale
                        partial, gained = partial + rotated * value, rotated * gain
                        value = gained - value * (total(gained * value) * scale * (float32(1 / dim) * scale))
                    else:
                        value = rotate_head(value * scale * gain if norm else value, table_at, head, group)
                    if streams:
                        store(out_at, value, kind, dim, pairs, order, alignment)
                    else:
                        store(out_at, value, kind, dim, pairs, order)
                    x_at, out_at = x_at + x_step, out_at + out_step
                    grad_at, table_at, done = grad_at + grad_step, table_at + table_step, done + 1
            if backward:
                partial_at = job.partials + (2 * block + side) * 4 * dim
                store(partial_at, load_head(partial_at, FLOAT32) + partial, FLOAT32, dim, pairs, order)

        # Going backward each block has its own partial sum. Otherwise a thread takes its blocks as one.
        mine = _my_range(job, job.blocks)
        at_once = 1 if backward else max(len(mine), 1)
        for block in range(mine.start, mine.stop, at_once):
            token, end = job.tokens * block // job.blocks, job.tokens * (block + at_once) // job.blocks
            while token < end:
                batch, step = divmod(token, job.seq)
                tokens = min(tile, end - token, job.seq - step)
                stage_table(job.table + (batch * job.table_rows + step) * row_bytes, tokens)
                for side in range(2):
                    do_tile(block, side, batch, step, tokens)
                token += tokens
        if job.streams:
            finish_stores()

    return kernel


@register_jitable(forceinline=True)
def _advance(address: int, left: int, length: int, step: int, gap: int) -> tuple[int, int]:
    """The next head's address, and how many heads are left in its line."""
    return (address + step + gap, length) if left == 1 else (address + step, left - 1)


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
                    job.partials + (2 * block + side) * 4 * dim, FLOAT32, dim, 0, PLAIN
                )
            store(job.weight_grad[side], gradient, weight_kind, dim, 0, PLAIN)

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
