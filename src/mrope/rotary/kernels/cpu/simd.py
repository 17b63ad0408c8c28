"""Vectors for Numba: the one module that speaks LLVM.

A vector is as long as a head, and LLVM cuts it into whatever registers the processor has. Numba's own
vectoriser will not do: it gives up on a loop whose output may alias its input, as it does in place.
Addresses are plain integers. Arguments named `kind`, `lanes` and `adjacent` must be compile-time constants.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FLOAT32, BFLOAT16, FLOAT16 = range(3)
_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED_AS = {FLOAT32: _F32, BFLOAT16: _I16, FLOAT16: ir.HalfType()}


class Vector(types.Type):  # type: ignore[misc]
    """`lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"mrope.Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.lanes))


def _instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels; `result` gives its type from the arguments'.

    Both get a Python value for each compile-time constant.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def resolve(kinds: Iterable[Any], values: Iterable[Any]) -> list[Any]:
            return [getattr(kind, "literal_value", value) for kind, value in zip(kinds, values, strict=True)]

        def typer(context: Any, *kinds: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                return emit(builder, *resolve(kinds, cgutils.unpack_tuple(builder, values[0])))

            return result(*resolve(kinds, kinds))(types.StarArgTuple.from_types(kinds)), lower

        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return register


def _pick(builder: Any, indices: Iterable[int], first: Any, second: Any = None) -> Any:
    mask = [_I32(index) for index in indices]
    return builder.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(_I32, len(mask)), mask))


def _spread(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, _I32(0))
    return _pick(builder, [0] * lanes, single)


def _pointer(builder: Any, address: Any, kind: int, lanes: int) -> Any:
    return builder.inttoptr(address, ir.VectorType(_STORED_AS[kind], lanes).as_pointer())


def _pair_channels(pairs: int, adjacent: bool) -> tuple[range, range]:
    return (
        (range(0, 2 * pairs, 2), range(1, 2 * pairs, 2))
        if adjacent
        else (range(pairs), range(pairs, 2 * pairs))
    )


@_instruction(lambda address, kind, lanes: Vector(lanes))
def load(builder: Any, address: Any, kind: int, lanes: int) -> Any:
    stored = builder.load(_pointer(builder, address, kind, lanes), align=1)
    floats, words = ir.VectorType(_F32, lanes), ir.VectorType(_I32, lanes)
    if kind == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)
    return builder.fpext(stored, floats) if kind == FLOAT16 else stored


@_instruction(lambda address, kind, vector: types.void)
def store(builder: Any, address: Any, kind: int, vector: Any) -> None:
    """Round to the nearest value of `kind`, ties to even."""
    lanes = vector.type.count
    if kind == BFLOAT16:
        words = ir.VectorType(_I32, lanes)
        bits = builder.bitcast(vector, words)
        odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        rounded = builder.add(builder.add(bits, words(0x7FFF)), odd)
        # The carry could turn a NaN into a number. Arithmetic leaves NaNs quiet, so their top half will do.
        rounded = builder.select(builder.fcmp_unordered("uno", vector, vector), bits, rounded)
        vector = builder.trunc(builder.lshr(rounded, words(16)), ir.VectorType(_I16, lanes))
    elif kind == FLOAT16:
        vector = builder.fptrunc(vector, ir.VectorType(ir.HalfType(), lanes))
    builder.store(vector, _pointer(builder, address, kind, lanes), align=1)


@_instruction(Vector)
def zeros(builder: Any, lanes: int) -> Any:
    return ir.VectorType(_F32, lanes)(None)


@_instruction(lambda vector: types.float32)
def total(builder: Any, vector: Any) -> Any:
    signature = ir.FunctionType(_F32, [_F32, vector.type])
    name = f"llvm.vector.reduce.fadd.v{vector.type.count}f32"
    reduce = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(reduce, [_F32(-0.0), vector], fastmath=("reassoc",))


@_instruction(lambda head, lanes, adjacent: types.UniTuple(Vector(lanes), 2))
def split_pairs(builder: Any, head: Any, lanes: int, adjacent: bool) -> Any:
    """The first and the second channel of a head's leading `lanes` pairs."""
    return cgutils.pack_array(
        builder, [_pick(builder, each, head) for each in _pair_channels(lanes, adjacent)]
    )


@_instruction(lambda head, first, second, adjacent: head)
def join_pairs(builder: Any, head: Any, first: Any, second: Any, adjacent: bool) -> Any:
    """`head` with its leading pairs replaced."""
    lanes, pairs = head.type.count, first.type.count
    channels = [channel for each in _pair_channels(pairs, adjacent) for channel in each]
    order = sorted(range(2 * pairs), key=channels.__getitem__)
    joined = _pick(builder, order + [0] * (lanes - 2 * pairs), first, second)
    return _pick(builder, [lane + lanes * (lane >= 2 * pairs) for lane in range(lanes)], joined, head)


@_instruction(lambda address: types.int32)
def call(builder: Any, address: Any) -> Any:
    """Call the C function `int f(void)` at an address."""
    return builder.call(builder.inttoptr(address, ir.FunctionType(_I32, []).as_pointer()), [])


@_instruction(lambda address: types.voidptr)
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)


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
        left, right = values
        if right.type == _F32:
            right = _spread(builder, right, left.type.count)
        return getattr(builder, instruction)(left, right, flags=("contract",))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
