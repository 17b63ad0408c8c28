"""The CPU kernels. Each takes the address of a record of arguments, and does its own thread's share.

Each outer function returns the source of one variant; what it closes over is constant there. Lengths and
strides are not, so a new length compiles nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, float32
from numba.extending import register_jitable

from mrope.rotary.kernels.cpu.simd import (
    FLOAT32,
    call,
    join_pairs,
    load,
    pointer,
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
        *[("x", "i8", 2), ("table", "i8"), ("weight", "i8", 2), ("grad", "i8", 2)],
        *[("out", "i8", 2), ("weight_grad", "i8", 2), ("shares", "i8")],
        *[("x_strides", "i8", (2, 3)), ("out_strides", "i8", (2, 3)), ("grad_strides", "i8", (2, 3))],
        *[("heads", "i8", 2), ("tokens", "i8"), ("seq", "i8"), ("table_rows", "i8"), ("blocks", "i8")],
        *[("sine_sign", "f8"), ("eps", "f8"), ("offset", "f8")],
    ]
)
# Here strides are in elements, along (row, batch, seq).
TABULATE = np.dtype(
    [
        *_TEAM,
        *[("ids", "i8"), ("rates", "i8"), ("table", "i8"), ("strides", "i8", 3)],
        *[("rows", "i8"), ("batch", "i8"), ("seq", "i8"), ("pairs", "i8"), ("amplitude", "f8")],
    ]
)
# So many tokens' cos and sin stay in the first-level cache while q and then k use them.
_TILE = 16
_BATCH, _SEQ, _HEAD = range(3)


@register_jitable
def _my_share(job: Any, count: int) -> range:
    if job.thread_count == 0:
        return range(0, count)
    thread, threads = call(job.thread_number), call(job.thread_count)
    return range(count * thread // threads, count * (thread + 1) // threads)


def rotate(
    kind: int, weight_kind: int, dim: int, pairs: int, adjacent: bool, norm: bool, backward: bool
) -> Source:
    row_bytes = 8 * pairs

    def kernel(address: int) -> None:
        job = carray(pointer(address), 1, ROTATE)[0]
        sine_sign, eps, offset, per_channel = (
            float32(job.sine_sign),
            float32(job.eps),
            float32(job.offset),
            float32(1 / dim),
        )
        for block in _my_share(job, job.blocks):
            token, end = job.tokens * block // job.blocks, job.tokens * (block + 1) // job.blocks
            while token < end:
                batch, step = divmod(token, job.seq)
                count = min(_TILE, end - token, job.seq - step)
                token += count
                table = job.table + (batch * job.table_rows + step) * row_bytes
                for side in range(2):
                    xs, outs, grads = job.x_strides[side], job.out_strides[side], job.grad_strides[side]
                    # Walk memory in order, whether a token's heads or a head's tokens lie together.
                    if job.heads[side] > 1 and (xs[_HEAD] < xs[_SEQ] or count == 1):
                        outer, inner, runs, length, table_outer, table_inner = (
                            _SEQ,
                            _HEAD,
                            count,
                            job.heads[side],
                            row_bytes,
                            0,
                        )
                    else:
                        outer, inner, runs, length, table_outer, table_inner = (
                            _HEAD,
                            _SEQ,
                            job.heads[side],
                            count,
                            0,
                            row_bytes,
                        )
                    x_step, out_step, grad_step = xs[inner], outs[inner], grads[inner]
                    gain = load(job.weight[side], weight_kind, dim) + offset if norm else zeros(dim)
                    share = zeros(dim)
                    for run in range(runs):
                        x_at = job.x[side] + batch * xs[_BATCH] + step * xs[_SEQ] + run * xs[outer]
                        out_at = job.out[side] + batch * outs[_BATCH] + step * outs[_SEQ] + run * outs[outer]
                        grad_at = (
                            job.grad[side] + batch * grads[_BATCH] + step * grads[_SEQ] + run * grads[outer]
                        )
                        table_at = table + run * table_outer
                        for _ in range(length):
                            x = load(x_at, kind, dim)
                            cos = load(table_at, FLOAT32, pairs)
                            sin = load(table_at + row_bytes // 2, FLOAT32, pairs) * sine_sign
                            scale = (
                                float32(1) / np.sqrt(total(x * x) * per_channel + eps) if norm else float32(1)
                            )
                            if backward:
                                grad = load(grad_at, kind, dim)
                                a, b = split_pairs(grad, pairs, adjacent)
                                grad = join_pairs(grad, a * cos + b * sin, b * cos - a * sin, adjacent)
                                product = grad * x
                                share = share + product * scale
                                along = total(product * gain) * per_channel * scale
                                x = grad * gain * scale - x * (along * scale * scale)
                            else:
                                if norm:
                                    x = x * gain
                                a, b = split_pairs(x, pairs, adjacent)
                                x = join_pairs(x, a * cos - b * sin, b * cos + a * sin, adjacent)
                                if norm:
                                    x = x * scale
                            store(out_at, kind, x)
                            x_at, out_at, grad_at, table_at = (
                                x_at + x_step,
                                out_at + out_step,
                                grad_at + grad_step,
                                table_at + table_inner,
                            )
                    if backward:
                        share_at = job.shares + (2 * block + side) * 4 * dim
                        store(share_at, FLOAT32, load(share_at, FLOAT32, dim) + share)

    return kernel


def add_shares(weight_kind: int, dim: int) -> Source:
    """Sum each block's share of the weights' gradients, in an order that no thread count changes."""

    def kernel(address: int) -> None:
        job = carray(pointer(address), 1, ROTATE)[0]
        for side in range(2):
            gradient = zeros(dim)
            for block in range(job.blocks):
                gradient = gradient + load(job.shares + (2 * block + side) * 4 * dim, FLOAT32, dim)
            store(job.weight_grad[side], weight_kind, gradient)

    return kernel


def tabulate(floating: bool) -> Source:
    id_type = np.float64 if floating else np.int64

    def kernel(address: int) -> None:
        job = carray(pointer(address), 1, TABULATE)[0]
        pairs, amplitude = job.pairs, float32(job.amplitude)
        ids = carray(pointer(job.ids), 1 << 59, id_type)
        rates = carray(pointer(job.rates), (2, pairs), np.float64)
        table = carray(pointer(job.table), (job.batch * job.seq, 2, pairs), np.float32)
        second_row, third_row = min(1, job.rows - 1) * job.strides[0], (job.rows - 1) * job.strides[0]
        for token in _my_share(job, len(table)):
            batch, step = divmod(token, job.seq)
            at = batch * job.strides[1] + step * job.strides[2]
            first, second, third = float(ids[at]), float(ids[at + second_row]), float(ids[at + third_row])
            for pair in range(pairs):
                row = rates[1, pair]
                turns = (first if row == 0 else second if row == 1 else third) * rates[0, pair]
                # Dropping whole turns in float64 leaves an angle small enough for float32.
                cos, sin = _cos_sin(float32(4 * (turns - np.rint(turns))))
                table[token, 0, pair], table[token, 1, pair] = cos * amplitude, sin * amplitude

    return kernel


@register_jitable(fastmath={"contract"}, forceinline=True)
def _cos_sin(quarters: Any) -> tuple[Any, Any]:
    """Of -2 to 2 quarter turns. Taylor's series vectorises, where the C library's functions do not."""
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
