"""Vectors for Numba: the one module that speaks LLVM.

Numba's own vectoriser gives up on a loop whose output may alias its input, as it does in place. Here a whole
head is one value, held as chunks of 16 float32 lanes that LLVM maps to the processor's registers. Its pairs'
first channels, their second channels and the rest each start a new chunk, padded with zeros, so that the
rotation needs no shuffle at any width.

Addresses are plain integers. `kind`, `dim`, `pairs` and `adjacent` must be compile-time constants.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FLOAT32, BFLOAT16, FLOAT16 = range(3)
_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED_AS = {FLOAT32: _F32, BFLOAT16: _I16, FLOAT16: ir.HalfType()}
_POINTER = ir.IntType(8).as_pointer()
_LANES = 16
_CHUNK, _WORDS = ir.VectorType(_F32, _LANES), ir.VectorType(_I32, _LANES)
_TOP_HALF = _WORDS(-(1 << 16))


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, chunks: int) -> None:
        self.chunks = chunks
        super().__init__(f"mrope.Vector{chunks}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(_CHUNK, vector.chunks))


def _instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels; `result` gives its type from the arguments'.

    Both get a Python value for each compile-time constant.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def resolve(kinds: Iterable[Any], values: Iterable[Any]) -> list[Any]:
            return [getattr(kind, "literal_value", value) for kind, value in zip(kinds, values, strict=True)]

        def typer(context: Any, *kinds: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                return emit(builder, *resolve(kinds, _unpack(builder, values[0])))

            return result(*resolve(kinds, kinds))(types.StarArgTuple.from_types(kinds)), lower

        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return register


def _unpack(builder: Any, aggregate: Any) -> list[Any]:
    return [builder.extract_value(aggregate, index) for index in range(len(aggregate.type.elements))]


def _pack(builder: Any, values: list[Any]) -> Any:
    array = ir.ArrayType(values[0].type, len(values))(ir.Undefined)
    for index, value in enumerate(values):
        array = builder.insert_value(array, value, index)
    return array


def _declare(module: Any, signature: Any, name: str) -> Any:
    return module.globals.get(name) or ir.Function(module, signature, name)


def _pick(builder: Any, indices: Iterable[int], first: Any, second: Any = None) -> Any:
    mask = [_I32(index) for index in indices]
    return builder.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(_I32, len(mask)), mask))


def _chunks(channels: int) -> int:
    return -(-channels // _LANES)


def _head_type(dim: int, pairs: int) -> Vector:
    return Vector(2 * _chunks(pairs) + _chunks(dim - 2 * pairs))


def _pieces(builder: Any, address: Any, kind: int, start: int, end: int) -> list[tuple[Any, int]]:
    """A pointer to each chunk of a range of channels, and how many lanes it fills."""
    base = builder.inttoptr(address, _STORED_AS[kind].as_pointer())
    sizes = {first: min(_LANES, end - first) for first in range(start, end, _LANES)}
    return [
        (
            builder.bitcast(
                builder.gep(base, [_I64(first)]), ir.VectorType(_STORED_AS[kind], size).as_pointer()
            ),
            size,
        )
        for first, size in sizes.items()
    ]


def _load_range(builder: Any, address: Any, kind: int, start: int, end: int) -> list[Any]:
    chunks = []
    for at, size in _pieces(builder, address, kind, start, end):
        stored = builder.load(at, align=1)
        stored = _pick(builder, (min(lane, size) for lane in range(_LANES)), stored, stored.type(None))
        if kind == BFLOAT16:
            stored = builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _WORDS(16)), _CHUNK)
        chunks.append(builder.fpext(stored, _CHUNK) if kind == FLOAT16 else stored)
    return chunks


def _round_to_top_half(builder: Any, chunk: Any) -> Any:
    """Words whose top half is the nearest bfloat16."""
    bits = builder.bitcast(chunk, _WORDS)
    odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
    rounded = builder.add(builder.add(bits, _WORDS(0x7FFF)), odd)
    # The carry could turn a NaN into a number. Arithmetic leaves it quiet, so its top half will do.
    return builder.select(builder.fcmp_unordered("uno", chunk, chunk), bits, rounded)


def _store_range(builder: Any, address: Any, kind: int, start: int, end: int, chunks: list[Any]) -> None:
    """Round to the nearest value of `kind`, ties to even."""
    while kind == BFLOAT16 and end - start >= 2 * _LANES:  # One shuffle narrows two chunks.
        halves = ir.VectorType(_I16, 2 * _LANES)
        two = [builder.bitcast(_round_to_top_half(builder, chunk), halves) for chunk in chunks[:2]]
        at = builder.inttoptr(builder.add(address, _I64(2 * start)), halves.as_pointer())
        builder.store(_pick(builder, range(1, 4 * _LANES, 2), *two), at, align=1)
        start, chunks = start + 2 * _LANES, chunks[2:]
    for (at, size), chunk in zip(_pieces(builder, address, kind, start, end), chunks, strict=False):
        if kind == BFLOAT16:
            top = builder.lshr(_round_to_top_half(builder, chunk), _WORDS(16))
            chunk = builder.trunc(top, ir.VectorType(_I16, _LANES))
        elif kind == FLOAT16:
            chunk = builder.fptrunc(chunk, ir.VectorType(ir.HalfType(), _LANES))
        builder.store(_pick(builder, range(size), chunk), at, align=1)


@_instruction(lambda address, kind, dim, pairs, adjacent: _head_type(dim, pairs))
def load(builder: Any, address: Any, kind: int, dim: int, pairs: int, adjacent: bool) -> Any:
    """`dim` channels that start with `pairs` pairs."""
    if adjacent and kind == BFLOAT16:  # A pair fills one word, so it splits without a shuffle.
        words = [builder.bitcast(chunk, _WORDS) for chunk in _load_range(builder, address, FLOAT32, 0, pairs)]
        paired = [builder.bitcast(builder.shl(word, _WORDS(16)), _CHUNK) for word in words]
        paired += [builder.bitcast(builder.and_(word, _TOP_HALF), _CHUNK) for word in words]
    elif adjacent:
        mixed = [*_load_range(builder, address, kind, 0, 2 * pairs), _CHUNK(None)]
        twos = list(zip(mixed[::2], mixed[1::2], strict=False))
        paired = [_pick(builder, range(second, 2 * _LANES, 2), *two) for second in (0, 1) for two in twos]
    else:
        paired = _load_range(builder, address, kind, 0, pairs) + _load_range(
            builder, address, kind, pairs, 2 * pairs
        )
    return _pack(builder, paired + _load_range(builder, address, kind, 2 * pairs, dim))


@_instruction(lambda *arguments: types.void)
def store(builder: Any, address: Any, head: Any, kind: int, dim: int, pairs: int, adjacent: bool) -> None:
    first, second, rest = _parts(builder, head, _chunks(pairs))
    if adjacent and kind == BFLOAT16:
        lows = [builder.lshr(_round_to_top_half(builder, chunk), _WORDS(16)) for chunk in first]
        tops = [builder.and_(_round_to_top_half(builder, chunk), _TOP_HALF) for chunk in second]
        words = [builder.bitcast(builder.or_(*two), _CHUNK) for two in zip(lows, tops, strict=True)]
        _store_range(builder, address, FLOAT32, 0, pairs, words)
    elif adjacent:
        order = [lane // 2 + lane % 2 * _LANES for lane in range(2 * _LANES)]
        halves = (order[:_LANES], order[_LANES:])
        mixed = [_pick(builder, half, *two) for two in zip(first, second, strict=True) for half in halves]
        _store_range(builder, address, kind, 0, 2 * pairs, mixed)
    else:
        _store_range(builder, address, kind, 0, pairs, first)
        _store_range(builder, address, kind, pairs, 2 * pairs, second)
    _store_range(builder, address, kind, 2 * pairs, dim, rest)


def _parts(builder: Any, head: Any, size: int) -> tuple[list[Any], list[Any], list[Any]]:
    chunks = _unpack(builder, head)
    return chunks[:size], chunks[size : 2 * size], chunks[2 * size :]


@_instruction(_head_type)
def zeros(builder: Any, dim: int, pairs: int) -> Any:
    return ir.ArrayType(_CHUNK, _head_type(dim, pairs).chunks)(None)


@_instruction(lambda vector: types.float32)
def total(builder: Any, vector: Any) -> Any:
    sums = _unpack(builder, vector)
    while len(sums) > 1:
        sums = [*sums[2:], builder.fadd(*sums[:2], flags=("contract",))]
    signature = ir.FunctionType(_F32, [_F32, _CHUNK])
    reduce = _declare(builder.module, signature, f"llvm.vector.reduce.fadd.v{_LANES}f32")
    return builder.call(reduce, [_F32(-0.0), sums[0]], fastmath=("reassoc",))


@_instruction(lambda head, pairs: types.UniTuple(Vector(_chunks(pairs)), 2))
def split_pairs(builder: Any, head: Any, pairs: int) -> Any:
    """The first and the second channel of each pair."""
    parts = _parts(builder, head, _chunks(pairs))[:2]
    return _pack(builder, [_pack(builder, part) for part in parts])


@_instruction(lambda head, first, second: head)
def join_pairs(builder: Any, head: Any, first: Any, second: Any) -> Any:
    """`head` with its pairs replaced."""
    paired = [chunk for part in (first, second) for chunk in _unpack(builder, part)]
    return _pack(builder, paired + _parts(builder, head, first.type.count)[2])


@_instruction(lambda address: types.void)
def prefetch(builder: Any, address: Any) -> None:
    """Start reading a cache line. No address makes this fault."""
    signature = ir.FunctionType(ir.VoidType(), [_POINTER, _I32, _I32, _I32])
    hint = _declare(builder.module, signature, "llvm.prefetch.p0")
    builder.call(hint, [builder.inttoptr(address, _POINTER), _I32(0), _I32(3), _I32(1)])


@_instruction(lambda address: types.int32)
def call(builder: Any, address: Any) -> Any:
    """Call the C function `int f(void)` at an address."""
    return builder.call(builder.inttoptr(address, ir.FunctionType(_I32, []).as_pointer()), [])


@_instruction(lambda address: types.voidptr)
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _POINTER)


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    """`vector <symbol> vector`, and `vector <symbol> float32`."""

    @type_callable(symbol)
    def type_it(context: Any) -> Any:
        return lambda left, right: (
            left if isinstance(left, Vector) and right in (left, types.float32) else None
        )

    @lower_builtin(symbol, Vector, Vector)
    @lower_builtin(symbol, Vector, types.float32)
    def lower_it(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = _unpack(builder, values[0]), values[1]
        if right.type == _F32:
            single = builder.insert_element(_CHUNK(ir.Undefined), right, _I32(0))
            rights = [_pick(builder, [0] * _LANES, single)] * len(left)
        else:
            rights = _unpack(builder, right)
        apply = getattr(builder, instruction)
        return _pack(builder, [apply(a, b, flags=("contract",)) for a, b in zip(left, rights, strict=True)])


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
