"""Loading a head's channels into float32 lanes, and rounding them on the way back to memory.

`kind`, `dim`, `pairs`, `order` and `alignment` must be compile-time constants.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types

from mrope.rotary import internals
from mrope.rotary.kernels.cpu import simd
from mrope.rotary.kernels.cpu.simd import CHUNK, I32, I64, LANES, declare, instruction, pack, pick

# Kinds of value in memory. The last is bfloat16 as AVX512-BF16 rounds it, and is used only in this module.
FLOAT32, BFLOAT16, FLOAT16, _NATIVE_BFLOAT16 = range(4)
ITEM_BYTES = {FLOAT32: 4, BFLOAT16: 2, FLOAT16: 2}
# Orders of channels in lanes. PLAIN is that of memory. EVEN_ODD holds each 32 channels as a chunk of the even
# ones and a chunk of the odd ones, into which bfloat16 comes apart without a shuffle. ADJACENT is for pairs
# that lie side by side.
PLAIN, EVEN_ODD, ADJACENT = range(3)


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has no class for it."""

    def __str__(self) -> str:
        return "bfloat"


_STORED_AS = {FLOAT32: simd.F32, BFLOAT16: ir.IntType(16), FLOAT16: ir.HalfType()}
_WORDS = ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)
_BFLOATS = ir.VectorType(_BFloatType(), 2 * LANES)
_TOP_HALF = _WORDS(-(1 << 16))


def has_bfloat16_instructions() -> bool:
    return "+avx512bf16" in internals.numba_target()[2]


@instruction(lambda address, kind, dim, pairs, order: simd.head_type(dim, pairs))
def load(builder: Any, address: Any, kind: int, dim: int, pairs: int, order: int) -> Any:
    """`dim` channels that start with `pairs` pairs."""
    chunks = []
    if order == ADJACENT:
        both = _load_even_and_odd(builder, address, kind, 0, 2 * pairs)
        chunks += both[::2] + both[1::2]
    for start, middle, end in _ranges(dim, pairs, order):
        chunks += _load_even_and_odd(builder, address, kind, start, middle)
        chunks += _load_in_order(builder, address, kind, middle, end)
    return pack(builder, chunks)


@instruction(lambda address, kind, dim: simd.Vector(1))
def load_squares(builder: Any, address: Any, kind: int, dim: int) -> Any:
    """One chunk whose lanes add up to the sum of the squares of `dim` channels."""
    if kind == BFLOAT16 and has_bfloat16_instructions():
        signature = ir.FunctionType(CHUNK, [CHUNK, _BFLOATS, _BFLOATS])
        dot = declare(builder.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
        sums = CHUNK(None)
        for first in range(0, dim, 2 * LANES):
            values = builder.bitcast(_read(builder, address, kind, first, dim, 2 * LANES), _BFLOATS)
            sums = builder.call(dot, [sums, values, values])
        return pack(builder, [sums])
    # A sum needs no order, so it takes the one that widens in the fewest steps.
    chunks = (_load_even_and_odd if kind == BFLOAT16 else _load_in_order)(builder, address, kind, 0, dim)
    return pack(builder, [simd.add_up(builder, [builder.fmul(x, x, flags=("contract",)) for x in chunks])])


@instruction(lambda *arguments: types.void)
def store(
    builder: Any, address: Any, head: Any, kind: int, dim: int, pairs: int, order: int, alignment: int = 0
) -> None:
    """Round to the nearest value of `kind`, ties to even.

    With an `alignment`, of which `address` must be a multiple, the stores bypass the caches.
    """

    def write(pieces: dict[int, Any]) -> None:
        for first, vector in pieces.items():
            at = _pointer_to(builder, address, kind, first, vector.type.count)
            written = builder.store(vector, at, align=math.gcd(alignment or 1, first * ITEM_BYTES[kind]))
            if alignment:
                written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    if kind != BFLOAT16 or not has_bfloat16_instructions():
        write(_narrow_head(builder, head, kind, dim, pairs, order))
        return
    # The processor's own rounding makes zeros of subnormal values, so a head with a zero is rounded again.
    pieces = _narrow_head(builder, head, _NATIVE_BFLOAT16, dim, pairs, order)
    with builder.if_else(_any_zero(builder, list(pieces.values())), likely=False) as (doubtful, exact):
        with doubtful:
            write(_narrow_head(builder, head, kind, dim, pairs, order))
        with exact:
            write(pieces)


@instruction(lambda: types.void)
def finish_stores(builder: Any) -> None:
    """Stores that bypass the caches reach other threads only after a fence."""
    builder.fence("seq_cst")


def _ranges(dim: int, pairs: int, order: int) -> list[tuple[int, int, int]]:
    """The ranges of channels that each start a chunk: even and odd up to a middle, and plain from there."""
    bounds = [(2 * pairs, dim)] if order == ADJACENT else [(0, pairs), (pairs, 2 * pairs), (2 * pairs, dim)]
    if order == PLAIN:
        return [(start, start, end) for start, end in bounds]
    return [(start, end - (end - start) % (2 * LANES), end) for start, end in bounds]


def _pointer_to(builder: Any, address: Any, kind: int, first: int, count: int) -> Any:
    start = builder.add(address, I64(first * ITEM_BYTES[kind]))
    return builder.inttoptr(start, ir.VectorType(_STORED_AS[kind], count).as_pointer())


def _read(builder: Any, address: Any, kind: int, first: int, end: int, lanes: int) -> Any:
    """`lanes` channels as they are stored, with zeros for those from `end` on."""
    stored = builder.load(_pointer_to(builder, address, kind, first, min(lanes, end - first)), align=1)
    return _resize(builder, stored, lanes)


def _resize(builder: Any, vector: Any, count: int) -> Any:
    """Cut short, or padded with zeros."""
    size = vector.type.count
    return pick(builder, (min(lane, size) for lane in range(count)), vector, vector.type(None))


def _load_in_order(builder: Any, address: Any, kind: int, start: int, end: int) -> list[Any]:
    chunks = []
    for first in range(start, end, LANES):
        stored = _read(builder, address, kind, first, end, LANES)
        if kind == BFLOAT16:
            stored = builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _WORDS(16)), CHUNK)
        chunks.append(builder.fpext(stored, CHUNK) if kind == FLOAT16 else stored)
    return chunks


def _load_even_and_odd(builder: Any, address: Any, kind: int, start: int, end: int) -> list[Any]:
    chunks = []
    for first in range(start, end, 2 * LANES):
        if kind == BFLOAT16:
            words = builder.bitcast(_read(builder, address, kind, first, end, 2 * LANES), _WORDS)
            both = builder.shl(words, _WORDS(16)), builder.and_(words, _TOP_HALF)
            chunks += [builder.bitcast(each, CHUNK) for each in both]
        else:
            two = [*_load_in_order(builder, address, kind, first, min(first + 2 * LANES, end)), CHUNK(None)]
            chunks += [pick(builder, range(odd, 2 * LANES, 2), *two[:2]) for odd in (0, 1)]
    return chunks


def _narrow_head(builder: Any, head: Any, kind: int, dim: int, pairs: int, order: int) -> dict[int, Any]:
    """Vectors as they go to memory, by their first channel."""
    pieces = {}

    def add(vectors: list[Any], first: int, end: int) -> None:
        for vector in vectors:
            if (count := min(vector.type.count, end - first)) > 0:
                pieces[first] = _resize(builder, vector, count)
            first += count

    chunks = simd.unpack(builder, head)
    if order == ADJACENT:
        evens, odds, chunks = simd.split_head(builder, head, simd.count_chunks(pairs))
        twos = zip(evens, odds, strict=True)
        add([each for two in twos for each in _narrow_even_and_odd(builder, *two, kind)], 0, 2 * pairs)
    for start, middle, end in _ranges(dim, pairs, order):
        for first in range(start, middle, 2 * LANES):
            add(_narrow_even_and_odd(builder, chunks.pop(0), chunks.pop(0), kind), first, middle)
        add([_narrow(builder, chunks.pop(0), kind) for _ in range(middle, end, LANES)], middle, end)
    return pieces


def _narrow(builder: Any, chunk: Any, kind: int) -> Any:
    if kind == _NATIVE_BFLOAT16:
        return _resize(builder, _round_natively(builder, chunk, chunk), LANES)
    if kind == BFLOAT16:
        halves = builder.bitcast(chunk, _HALVES)
        return _round_halves(builder, *(pick(builder, range(odd, 2 * LANES, 2), halves) for odd in (1, 0)))
    return builder.fptrunc(chunk, ir.VectorType(ir.HalfType(), LANES)) if kind == FLOAT16 else chunk


def _narrow_even_and_odd(builder: Any, even: Any, odd: Any, kind: int) -> list[Any]:
    """32 channels in the order of memory."""
    order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    if kind == _NATIVE_BFLOAT16:
        return [pick(builder, order, _round_natively(builder, even, odd))]
    if kind == BFLOAT16:
        even, odd = builder.bitcast(even, _WORDS), builder.bitcast(odd, _WORDS)
        high = builder.or_(builder.lshr(even, _WORDS(16)), builder.and_(odd, _TOP_HALF))
        low = builder.or_(builder.and_(even, _WORDS(0xFFFF)), builder.shl(odd, _WORDS(16)))
        return [_round_halves(builder, builder.bitcast(high, _HALVES), builder.bitcast(low, _HALVES))]
    return [_narrow(builder, pick(builder, half, even, odd), kind) for half in (order[:LANES], order[LANES:])]


def _round_halves(builder: Any, high: Any, low: Any) -> Any:
    """The nearest bfloat16 to float32 values, given as their two 16-bit halves."""
    halves = high.type
    signature = ir.FunctionType(halves, [halves, halves])
    subtract = declare(builder.module, signature, f"llvm.ssub.sat.v{halves.count}i16")
    maximum = declare(builder.module, signature, f"llvm.umax.v{halves.count}i16")
    # An odd value counts as just past a tie.
    up = builder.icmp_unsigned(">", builder.or_(low, builder.and_(high, halves(1))), halves(-(1 << 15)))
    # A carry could make a number of a NaN. Saturation stops that of a positive one, the maximum the other's.
    return builder.call(maximum, [builder.call(subtract, [high, builder.sext(up, halves)]), high])


def _round_natively(builder: Any, first: Any, second: Any) -> Any:
    signature = ir.FunctionType(_BFLOATS, [CHUNK, CHUNK])
    convert = declare(builder.module, signature, "llvm.x86.avx512bf16.cvtne2ps2bf16.512")
    return builder.bitcast(builder.call(convert, [second, first]), _HALVES)


def _any_zero(builder: Any, vectors: list[Any]) -> Any:
    """Whether any bfloat16 in `vectors` is a zero, of either sign."""
    by_length: dict[int, Any] = {}
    for vector in vectors:
        zero = builder.icmp_unsigned("==", builder.and_(vector, vector.type(0x7FFF)), vector.type(0))
        length = vector.type.count
        by_length[length] = builder.or_(by_length[length], zero) if length in by_length else zero
    found = ir.IntType(1)(0)
    for length, lanes in by_length.items():
        bits = builder.bitcast(lanes, ir.IntType(length))
        found = builder.or_(found, builder.icmp_unsigned("!=", bits, bits.type(0)))
    return found
