"""What every backend is given, and what it must offer."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mrope.spec import AXIS_NAMES, UNROTATED, Spec

Tensors = tuple[Tensor, ...]

# launch(inputs, outputs) does one of three jobs:
#   rotate          (q, k, table)                                     -> (q, k)
#   norm + rotate   (q, k, table, q_weight, k_weight)                 -> (q, k)
#   its backward    (q, k, table, q_weight, k_weight, q_grad, k_grad) -> gradients of q, k and the weights
# The table is contiguous float32 [..., tokens, 2, runs * pairs]: a token's cosines, then its sines. There is
# one run of heads, unless the spec gives whole heads to an axis.
Launch = Callable[[Tensors, Tensors], object]


class Rotation(NamedTuple):
    """A call's options. `inverse` negates the sine, which gives the backward pass of a bare rotation."""

    head_dim: int
    adjacent: bool
    head_axes: str
    heads_first: bool
    inverse: bool = False
    eps: float = 0.0
    offset: float = 0.0

    def inverted(self) -> "Rotation":
        return Rotation(self.head_dim, self.adjacent, self.head_axes, self.heads_first, not self.inverse)

    def runs(self) -> tuple[int, ...]:
        """Where each run of KV heads starts, and where the last ends. (0, 1) takes all heads as one."""
        letters = self.head_axes or "t"
        return (
            *[at for at in range(len(letters)) if at == 0 or letters[at] != letters[at - 1]],
            len(letters),
        )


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

    @property
    def width(self) -> int:
        """How many leading channels of a head must be visited."""
        return 2 * self.pairs if self.inplace and self.weight_dtype is None else self.how.head_dim


class Backend(Protocol):
    NAME: str

    def prepare(self, job: Job) -> Launch: ...

    def tabulate(self, ids: Tensor, rates: Tensor, amplitude: float, table: Tensor) -> None:
        """Fill `table` from `[rows, batch, seq]` ids. `rates` has each pair's turns per step, then row."""


def encode_angles(spec: Spec, amplitude: float) -> str:
    """All that a table depends on but the ids. As a string it passes through compilers as one constant."""
    axes, turns = list(spec.axes), [frequency / math.tau for frequency in spec.frequencies]
    runs = list(dict.fromkeys(spec.head_axes))
    if runs:
        axes = [AXIS_NAMES.index(name.replace(UNROTATED, spec.axes_read[0])) for name in runs for _ in turns]
        turns = [each * (name != UNROTATED) for name in runs for each in turns]
    rule, copies = spec.stretch, len(runs) or 1
    stretch = rule and [rule.original_length, rule.factor, rule.jumps * copies, rule.powers * copies]
    return json.dumps([axes, turns, amplitude, stretch])


def count_rows(ids: Tensor) -> int:
    """Spelled as constants, because the size may be symbolic."""
    return 3 if ids.shape[0] == 3 else 2 if ids.shape[0] == 2 else 1


def decode_angles(angles: str, id_rows: int) -> tuple[list[int], list[float], float, list[Any] | None]:
    """Each pair's row in ids of `id_rows` rows, its turns per step, the amplitude and the scaling."""
    if torch.compiler.is_dynamo_compiling():
        from mrope.rotary import traced

        return traced.decode_angles(angles, id_rows)  # type: ignore[no-any-return]
    axes, turns, amplitude, stretch = json.loads(angles)
    present = [0, 1, 2] if id_rows == 3 else sorted(set(axes))
    return [present.index(axis) for axis in axes], turns, amplitude, stretch
