"""What every backend is given, and what it must offer."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


class Rotate(NamedTuple):
    """The inputs of a bare rotation, which gives q and k.

    The table is float32 `[..., tokens, 2, runs * pairs]`: a token's cosines, then its sines. There is one run
    of heads, unless the spec gives whole heads to an axis.
    """

    q: Tensor
    k: Tensor
    table: Tensor


class NormRotate(NamedTuple):
    """The inputs of an RMS norm and a rotation, which give q and k."""

    q: Tensor
    k: Tensor
    table: Tensor
    q_weight: Tensor
    k_weight: Tensor


class NormBackward(NamedTuple):
    """The inputs of `NormRotate`'s backward pass, which gives the gradients of q, k and the two weights."""

    q: Tensor
    k: Tensor
    table: Tensor
    q_weight: Tensor
    k_weight: Tensor
    q_grad: Tensor
    k_grad: Tensor


Forward = Rotate | NormRotate
Inputs = Rotate | NormRotate | NormBackward
# launch(inputs, outputs), with the inputs in the order of their operation's fields.
Launch = Callable[[Tensors, Tensors], None]


class Options(NamedTuple):
    """`inverse` negates the sine, which gives the backward pass of a bare rotation."""

    head_dim: int
    adjacent: bool
    head_axes: str
    heads_first: bool
    inverse: bool = False
    eps: float = 0.0
    offset: float = 0.0

    def inverted(self) -> "Options":
        return Options(self.head_dim, self.adjacent, self.head_axes, self.heads_first, not self.inverse)

    def with_norm(self, eps: float, offset: float) -> "Options":
        return Options(self.head_dim, self.adjacent, self.head_axes, self.heads_first, False, eps, offset)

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
    """A checked call with at least one element and a contiguous table, less its addresses."""

    operation: type[Inputs]
    options: Options
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype  # `dtype` without a norm
    inplace: bool
    batch: int
    seq: int
    heads: tuple[int, int]  # of q and k
    pairs: int
    table_rows: int  # from one batch row to the next: seq, or 0 when all share one
    strides: tuple[Strides, ...]  # of q, k, their outputs and their incoming gradients, or zeros for those

    @property
    def norm(self) -> bool:
        return self.operation is not Rotate

    @property
    def backward(self) -> bool:
        return self.operation is NormBackward

    @property
    def width(self) -> int:
        """How many leading channels of a head must be visited."""
        return 2 * self.pairs if self.inplace and not self.norm else self.options.head_dim


class Backend(Protocol):
    NAME: str

    def prepare(self, job: Job) -> Launch: ...

    def tabulate(self, ids: Tensor, rows: Tensor, rates: Tensor, amplitude: float, table: Tensor) -> None:
        """Fill `table` from `[rows, batch, seq]` ids, given each pair's row and its cycles per step."""
