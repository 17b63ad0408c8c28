"""What must hold of a tensor's memory before a kernel gets its address."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from mrope.rotary.checks import name_of
from mrope.rotary.kernels.contract import Inputs, Tensors

# Shape, strides in bytes, and bytes per element.
Footprint = tuple[tuple[int, ...], tuple[int, ...], int]
# A tensor's place among the inputs, its bytes per element, its span and its name.
Extent = tuple[int, int, int, str]
_PLAIN_TYPES = (Tensor, nn.Parameter)
_OVERLAP_SEARCH_STEPS: Any = 100_000  # Some of NumPy's stubs allow only -1 and 0.


def span(x: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if x.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize


def is_plain(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor over memory of its own.

    Autograd's zero tensors, batched and functional tensors and meta tensors all have the ordinary class.
    """
    if type(x) not in _PLAIN_TYPES or x.is_meta:
        return False
    try:
        storage = x.untyped_storage()
        return storage.nbytes() == 0 or storage.data_ptr() != 0
    except RuntimeError:
        return False


def extents_of(tensors: Tensors, names: list[str]) -> list[Extent]:
    return [(at, x.itemsize, span(x), names[at]) for at, x in enumerate(tensors) if x.numel()]


def check_backed(tensors: Tensors, extents: list[Extent]) -> None:
    """Refuse a tensor whose storage was freed or shrunk under it, as sharded training does to weights."""
    for index, itemsize, nbytes, name in extents:
        x = tensors[index]
        if x.untyped_storage().nbytes() < x.storage_offset() * itemsize + nbytes:
            raise ValueError(f"{name} reaches past the end of its storage; was that freed or resized?")


class WriteGuard:
    """Refuses an in-place call in which q or k shares memory with itself or with another input."""

    def __init__(self, inputs: Inputs) -> None:
        for name, x in (("q", inputs.q), ("k", inputs.k)):
            if _may_repeat_elements(x):
                raise ValueError(
                    f"inplace=True needs each element of {name} at its own address; "
                    f"got shape {tuple(x.shape)} with strides {x.stride()}"
                )
        self._fields = inputs._fields
        self._spans = [span(x) for x in inputs]
        self._footprints = [
            (tuple(x.shape), tuple(s * x.itemsize for s in x.stride()), x.itemsize) for x in inputs
        ]
        filled = [index for index, size in enumerate(self._spans) if size]
        self._pairs = [(a, b) for a in filled for b in filled if a < min(b, 2)]

    def check(self, inputs: Tensors) -> None:
        starts = [x.data_ptr() for x in inputs]
        for a, b in self._pairs:
            gap = starts[b] - starts[a]
            if -self._spans[b] < gap < self._spans[a] and _overlap(
                self._footprints[a], self._footprints[b], gap
            ):
                first, second = name_of(self._fields[a]), name_of(self._fields[b])
                raise ValueError(f"inplace=True needs {first} and {second} not to overlap in memory")


def _may_repeat_elements(x: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return x.numel() > 0
        reach += (size - 1) * stride
    return False


@lru_cache(maxsize=256)
def _overlap(first: Footprint, second: Footprint, gap: int) -> bool:
    """Exact, because views of one packed qkv tensor interleave without touching."""

    def fake_array(footprint: Footprint, address: int) -> NDArray[Any]:
        shape, strides, itemsize = footprint
        interface = {"shape": shape, "strides": strides, "typestr": f"V{itemsize}", "data": (address, True)}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    # NumPy reasons about the made-up addresses and never reads them.
    origin = 1 << 60
    try:
        arrays = fake_array(first, origin), fake_array(second, origin + gap)
        return np.shares_memory(*arrays, max_work=_OVERLAP_SEARCH_STEPS)
    except np.exceptions.TooHardError:
        return True
