"""Vectors for Numba, written in LLVM's terms. `channels.py` moves them to and from memory.

Numba's own vectoriser gives up on a loop whose output may alias its input, as it does in place. Here a whole
head is one value, held as chunks of 16 float32 lanes that LLVM maps to the processor's registers. Its pairs'
first channels, their second channels and the rest each start a new chunk, padded with zeros, so that the
rotation needs no shuffle at any width.

Addresses are plain integers. Sizes, such as `dim` and `pairs`, must be compile-time constants.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
LANES = 16
CHUNK = ir.VectorType(F32, LANES)
_POINTER = ir.IntType(8).as_pointer()


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, chunks: int) -> None:
        self.chunks = chunks
        super().__init__(f"mrope.Vector{chunks}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(CHUNK, vector.chunks))


def instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels; `result` gives its type from the arguments'.

    Both get a Python value for each compile-time constant.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def resolve(kinds: Iterable[Any], values: Iterable[Any]) -> list[Any]:
            return [getattr(kind, "literal_value", value) for kind, value in zip(kinds, values, strict=True)]

        def typer(context: Any, *kinds: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                return emit(builder, *resolve(kinds, unpack(builder, values[0])))

            return result(*resolve(kinds, kinds))(types.StarArgTuple.from_types(kinds)), lower

        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return register


def unpack(builder: Any, aggregate: Any) -> list[Any]:
    return [builder.extract_value(aggregate, index) for index in range(len(aggregate.type.elements))]


def pack(builder: Any, values: list[Any]) -> Any:
    array = ir.ArrayType(values[0].type, len(values))(ir.Undefined)
    for index, value in enumerate(values):
        array = builder.insert_value(array, value, index)
    return array


def declare(module: Any, signature: Any, name: str) -> Any:
    return module.globals.get(name) or ir.Function(module, signature, name)


def pick(builder: Any, indices: Iterable[int], first: Any, second: Any = None) -> Any:
    mask = [I32(index) for index in indices]
    return builder.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(I32, len(mask)), mask))


def count_chunks(channels: int) -> int:
    return -(-channels // LANES)


def head_type(dim: int, pairs: int) -> Vector:
    return Vector(2 * count_chunks(pairs) + count_chunks(dim - 2 * pairs))


def add_up(builder: Any, chunks: list[Any]) -> Any:
    while len(chunks) > 1:
        chunks = [*chunks[2:], builder.fadd(*chunks[:2], flags=("contract",))]
    return chunks[0]


def split_head(builder: Any, head: Any, size: int) -> tuple[list[Any], list[Any], list[Any]]:
    chunks = unpack(builder, head)
    return chunks[:size], chunks[size : 2 * size], chunks[2 * size :]


@instruction(head_type)
def zeros(builder: Any, dim: int, pairs: int) -> Any:
    return ir.ArrayType(CHUNK, head_type(dim, pairs).chunks)(None)


@instruction(lambda vector: types.float32)
def total(builder: Any, vector: Any) -> Any:
    signature = ir.FunctionType(F32, [F32, CHUNK])
    reduce = declare(builder.module, signature, f"llvm.vector.reduce.fadd.v{LANES}f32")
    return builder.call(reduce, [F32(-0.0), add_up(builder, unpack(builder, vector))], fastmath=("reassoc",))


@instruction(lambda head, pairs: types.UniTuple(Vector(count_chunks(pairs)), 2))
def split_pairs(builder: Any, head: Any, pairs: int) -> Any:
    """The first and the second channel of each pair."""
    parts = split_head(builder, head, count_chunks(pairs))[:2]
    return pack(builder, [pack(builder, part) for part in parts])


@instruction(lambda head, first, second: head)
def join_pairs(builder: Any, head: Any, first: Any, second: Any) -> Any:
    """`head` with its pairs replaced."""
    paired = [chunk for part in (first, second) for chunk in unpack(builder, part)]
    return pack(builder, paired + split_head(builder, head, first.type.count)[2])


@instruction(lambda address: types.void)
def prefetch(builder: Any, address: Any) -> None:
    """Start reading a cache line. No address makes this fault."""
    signature = ir.FunctionType(ir.VoidType(), [_POINTER, I32, I32, I32])
    hint = declare(builder.module, signature, "llvm.prefetch.p0")
    builder.call(hint, [builder.inttoptr(address, _POINTER), I32(0), I32(3), I32(1)])


@instruction(lambda nbytes: types.intp)
def scratch(builder: Any, nbytes: int) -> Any:
    """The address of memory on the stack."""
    with builder.goto_entry_block():
        memory = builder.alloca(CHUNK, -(-nbytes // 64))
        memory.align = 64
    return builder.ptrtoint(memory, I64)


@instruction(lambda address: types.int32)
def call(builder: Any, address: Any) -> Any:
    """Call the C function `int f(void)` at an address."""
    return builder.call(builder.inttoptr(address, ir.FunctionType(I32, []).as_pointer()), [])


@instruction(lambda address: types.voidptr)
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _POINTER)


def _define_operator(symbol: Callable[..., Any], name: str) -> None:
    """`vector <symbol> vector`, and `vector <symbol> float32`."""

    @type_callable(symbol)
    def type_it(context: Any) -> Any:
        return lambda left, right: (
            left if isinstance(left, Vector) and right in (left, types.float32) else None
        )

    @lower_builtin(symbol, Vector, Vector)
    @lower_builtin(symbol, Vector, types.float32)
    def lower_it(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = unpack(builder, values[0]), values[1]
        if right.type == F32:
            single = builder.insert_element(CHUNK(ir.Undefined), right, I32(0))
            rights = [pick(builder, [0] * LANES, single)] * len(left)
        else:
            rights = unpack(builder, right)
        apply = getattr(builder, name)
        return pack(builder, [apply(a, b, flags=("contract",)) for a, b in zip(left, rights, strict=True)])


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
