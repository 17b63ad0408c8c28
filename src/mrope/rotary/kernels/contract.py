"""What every backend is given, and what it must offer."""

import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]

# launch(inputs, outputs) does one of three jobs:
#   rotate          (q, k, table)                                     -> (q, k)
#   norm + rotate   (q, k, table, q_weight, k_weight)                 -> (q, k)
#   its backward    (q, k, table, q_weight, k_weight, q_grad, k_grad) -> gradients of (q, k, q_weight, k_weight)
# The table is contiguous float32 [..., tokens, 2, pairs]: a token's cosines, then its sines.
Launch = Callable[[Tensors, Tensors], object]


class Rotation(NamedTuple):
    """A call's options. `inverse` negates the sine, which gives the backward pass of a bare rotation."""

    head_dim: int
    adjacent: bool
    heads_first: bool
    inverse: bool = False
    eps: float = 0.0
    offset: float = 0.0

    def inverted(self) -> "Rotation":
        return Rotation(self.head_dim, self.adjacent, self.heads_first, not self.inverse)


class Strides(NamedTuple):
    """In elements. Channels are always contiguous."""

    batch: int
    seq: int
    head: int


class Job(NamedTuple):
    """A checked call with at least one element, less its addresses."""

    how: Rotation
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype | None  # None without a norm
    backward: bool
    inplace: bool
    batch: int
    seq: int
    heads: tuple[int, int]  # of q and k
    pairs: int
    table_rows: int  # from one batch row to the next: seq, or 0 when all share one
    strides: tuple[Strides, ...]  # of q, k, their outputs and, going backward, their incoming gradients


class Backend(Protocol):
    NAME: str

    def prepare(self, job: Job) -> Launch: ...

    def tabulate(self, ids: Tensor, rates: Tensor, amplitude: float, table: Tensor) -> None:
        """Fill `table` from `[rows, batch, seq]` ids. `rates` holds each pair's turns per step, then its row."""


def encode_angles(axes: Sequence[int], frequencies: Sequence[float], amplitude: float) -> str:
    """All that a table depends on but the ids. As a string it passes through compilers as one constant."""
    return json.dumps([axes, [frequency / math.tau for frequency in frequencies], amplitude])


def decode_angles(angles: str, id_rows: int) -> tuple[list[int], list[float], float]:
    """Each pair's row in ids of `id_rows` rows, its turns per step, and the amplitude."""
    axes, turns, amplitude = json.loads(angles)
    present = [0, 1, 2] if id_rows == 3 else sorted(set(axes))
    return [present.index(axis) for axis in axes], turns, amplitude


# What torch.compiler.assume_constant_result does, without its second of imports.
decode_angles._dynamo_marked_constant = True  # type: ignore[attr-defined]
