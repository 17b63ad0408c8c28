"""`Rope`, its `Table` and `QKNorm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mrope.rotary import dispatch, kernels
from mrope.rotary.checks import check_ids
from mrope.rotary.kernels import angles
from mrope.rotary.kernels.contract import NormRotate, Options, Rotate
from mrope.spec import Spec


class QKNorm(NamedTuple):
    """An RMS norm over each head, fused in before the rotation. Its gain is `offset + weight`."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float = 1e-6
    offset: float = 0.0


class Table:
    """cos and sin for each token, from `Rope.table`. Make it once per forward pass for all layers.

    It is neither a tensor nor a tuple, so mixed-precision wrappers cannot cast it on its way into a layer.
    """

    __slots__ = ("angles", "values")

    def __init__(self, values: Tensor, angles: str) -> None:
        self.values = values
        self.angles = angles

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Table":
        """The same table on another device."""
        return Table(self.values.to(device=device, non_blocking=non_blocking), self.angles)

    def __repr__(self) -> str:
        return f"Table(tokens={tuple(self.values.shape[:-2])}, device={self.values.device})"


class Rope(nn.Module):
    """Rotate queries and keys as `spec` says. It has no buffers, so no cast can round its frequencies.

    >>> rope = Rope(Spec.interleaved(128, (24, 20, 20), base=5e6))
    >>> table = rope.table(torch.randint(100, (3, 1, 10)))
    >>> q, k = rope(torch.randn(1, 10, 32, 128), torch.randn(1, 10, 8, 128), table)
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        if not isinstance(spec, Spec):
            raise ValueError(f"spec must be a Spec, such as scheme.text; got {type(spec).__name__}")
        self._spec = spec
        self._derive()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._derive()

    def _derive(self) -> None:
        """Work out from the spec, once, what every call needs."""
        spec = self._spec
        head = spec.head_dim, spec.pairing == "adjacent", spec.head_axes
        self._options, self._heads_first_options = Options(*head, False), Options(*head, True)
        self._axes_read = spec.axes_read
        self._angles = angles.encode(spec, spec.amplitude)
        self._shift_angles = angles.encode(spec, 1.0)

    @property
    def spec(self) -> Spec:
        return self._spec

    def extra_repr(self) -> str:
        return repr(self._spec)

    def table(self, ids: Tensor) -> Table:
        """Compute cos and sin for `ids`: `[axes, batch, seq]`, or `[axes, tokens]` for the flat forms.

        `ids` has the three rows t, h and w, or only the rows that the spec reads.
        """
        return Table(self._tabulate("ids", ids, self._angles, None), self._angles)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        table: Table | Tensor,
        norm: QKNorm | None = None,
        heads_first: bool = False,
        inplace: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Rotate `q` and `k` by `table`, or by ids in its place.

        They are `[batch, seq, heads, dim]`, or `[batch, heads, seq, dim]` with `heads_first`. With flat ids
        they have no batch axis, and `[tokens, heads * dim]` works too.
        """
        if type(table) is not Table:
            values = self._tabulate("table (or ids)", table, self._angles, q)
        elif table.angles == self._angles:
            values = table.values
        else:
            raise ValueError("table was made for another spec; make it with this Rope's table(ids)")
        options = self._heads_first_options if heads_first else self._options
        if norm is None:
            return dispatch.rotate(Rotate, (q, k, values), options, inplace)  # type: ignore[return-value]
        if not isinstance(norm, QKNorm):
            raise ValueError(f"norm must be a QKNorm or None; got {type(norm).__name__}")
        tensors = q, k, values, norm.q_weight, norm.k_weight
        options = options.with_norm(norm.eps, norm.offset)
        return dispatch.rotate(NormRotate, tensors, options, inplace)  # type: ignore[return-value]

    def shift(self, k: Tensor, offset: Tensor, heads_first: bool = False) -> Tensor:
        """Move rotated keys by `offset` steps, given like ids. The amplitude is not applied again."""
        if self._spec.stretch:
            raise ValueError("shift needs fixed frequencies, and these depend on length; see Spec.at_length")
        values = self._tabulate("offset", offset, self._shift_angles, k)
        return dispatch.rotate_keys(k, values, self._heads_first_options if heads_first else self._options)

    def kernel(self, x: Tensor) -> str:
        """What rotates tensors like `x`: "numba", "triton" or "reference"."""
        backend = kernels.select(x.device, x.dtype)
        return backend.NAME if backend else "reference"

    def _tabulate(self, name: str, ids: object, encoded: str, target: object) -> Tensor:
        double = isinstance(target, Tensor) and target.dtype == torch.float64
        return dispatch.tabulate(check_ids(name, ids, self._axes_read), encoded, double)
