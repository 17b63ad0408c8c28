"""`Positions`, and what training and serving derive from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mrope.positions.arrays import check_mask, device_for, to_array, to_indices, to_tensor
from mrope.positions.limits import MAX_POSITION, MAX_TOKENS, check_total
from mrope.spec.numbers import check_int


@dataclass(frozen=True, eq=False)
class Positions:
    """Where each token of a batch is. A sample is a row, or one stretch of a packed row."""

    ids: Tensor
    """`[axes, batch, seq]`: int64, or floating under a rule with fractions. Padding holds 0."""
    next: Tensor
    """`[samples]`: the first free position."""
    deltas: Tensor
    """`[samples, 1]`: `next` minus the unpadded length."""
    mask: Tensor | None = None
    """bool `[batch, seq]`, false at padding; None without padding."""
    cu_seqlens: Tensor | None = None
    """int32 `[samples + 1]`: the bounds of packed samples; None unless packed."""
    planned: Tensor | None = None
    """`[axes, batch, n]`: the ids of the first generated tokens, if they form images; None for text."""

    def to(self, device: torch.device | str) -> "Positions":
        """All parts on `device`. Float64 positions that are sent to MPS go to the host instead."""
        device = device_for(device, self.ids.dtype == torch.float64)
        parts = {name: part.to(device=device) for name, part in vars(self).items() if part is not None}
        return Positions(**parts)

    def for_transformers(self) -> Tensor:
        """`position_ids` for a transformers model: `[4, batch, seq]`, or `[batch, seq]` with one axis.

        The extra first row counts each sample's tokens from 0; transformers finds packed samples by it.
        """
        if len(self.ids) == 1:
            return self.ids[0]
        real = self._real()
        counts = real.cumsum(1) - 1
        if self.cu_seqlens is not None:
            earlier = _count_before(real, self.cu_seqlens)[:-1]
            counts -= earlier.repeat_interleave(self.cu_seqlens.diff(), output_size=real.shape[1])
        return torch.cat([(counts * real)[None], self.ids])

    def varlen(self) -> dict[str, Any]:
        """The arguments of variable-length attention on a packed row, under transformers' names."""
        if self.cu_seqlens is None:
            raise ValueError("varlen needs packed positions; build them with cu_seqlens")
        longest = max(self.cu_seqlens.diff().tolist(), default=0)
        return {
            "cu_seq_lens_q": self.cu_seqlens,
            "cu_seq_lens_k": self.cu_seqlens,
            "max_length_q": longest,
            "max_length_k": longest,
        }

    def window(self, begin: int, end: int) -> Tensor:
        """The ids of columns `begin` up to `end`. Columns past the prompt hold generated tokens."""
        begin = check_int("begin", begin, 0, MAX_POSITION)
        end = check_int("end", end, begin, begin + MAX_TOKENS // max(self.ids.shape[1], 1))
        axes, _, length = self.ids.shape
        if end <= length:
            return self.ids[:, :, begin:end].clone()
        steps = torch.arange(max(begin - length, 0), end - length, device=self.ids.device)
        return torch.cat([self.ids[:, :, begin:], self._generated(steps).expand(axes, -1, -1)], dim=2)

    def at(self, columns: object) -> Tensor:
        """Like `window` for any columns: `[n]` for all rows, or `[batch, n]` for each row its own."""
        axes, rows, length = self.ids.shape
        wanted = to_indices("columns", columns, MAX_POSITION)
        if not wanted.ndim or wanted.shape[:-1] not in ((), (rows,)):
            raise ValueError(f"columns must have shape [n] or [{rows}, n]; got {list(wanted.shape)}")
        index = to_tensor(wanted, self.ids.device).expand(axes, rows, -1)
        if wanted.max(initial=-1) < length:
            return self.ids.gather(2, index)
        generated = self._generated(index - length)
        if not length:
            return generated
        return torch.where(index < length, self.ids.gather(2, index.clamp(max=length - 1)), generated)

    def select(self, rows: object) -> "Positions":
        """The given rows, in that order. A row may come more than once."""
        self._refuse_packed("selecting rows")
        wanted = to_indices("rows", rows, self.ids.shape[1] - 1)
        if wanted.ndim != 1:
            raise ValueError(f"rows must be a list of row numbers; got shape {list(wanted.shape)}")
        check_total("the selected rows", len(wanted) * self.ids.shape[2])
        index = to_tensor(wanted, self.ids.device)
        mask = None if self.mask is None else self.mask[index]
        planned = None if self.planned is None else self.planned[:, index]
        return Positions(self.ids[:, index], self.next[index], self.deltas[index], mask, None, planned)

    def repeat(self, times: int) -> "Positions":
        """Each row repeated `times` times before the next, as in beam search."""
        _, rows, length = self.ids.shape
        times = check_int("times", times, 1, MAX_TOKENS // max(rows * length, 1))
        return self.select(np.arange(rows).repeat(times))

    def keep(self, kept: object) -> "Positions":
        """Only the tokens that `kept`, `[batch, seq]`, marks. They stay where they were, and so does `next`.

        Padding is never kept, and rows that end up shorter than the longest are padded on the left.
        """
        marks = to_array("kept", kept, "biuf")
        marks = marks[None] if marks.ndim == 1 else marks
        if marks.shape != self.ids.shape[1:]:
            raise ValueError(f"kept must have shape {list(self.ids.shape[1:])}; got {list(marks.shape)}")
        check_mask("kept", marks)
        chosen = to_tensor(marks != 0, self.ids.device) & self._real()
        lengths = chosen.sum(1)
        counts = lengths.tolist()
        width = max(counts, default=0)
        mask = torch.arange(width, device=self.ids.device) >= width - lengths[:, None]
        ids = self.ids.new_zeros(len(self.ids), *mask.shape)
        ids[:, mask] = self.ids[:, chosen]
        cu_seqlens = None
        if self.cu_seqlens is not None:
            cu_seqlens = _count_before(chosen, self.cu_seqlens).int()
            lengths = cu_seqlens.diff()
        padded = min(counts, default=0) < width
        deltas = (self.next - lengths)[:, None]
        return Positions(ids, self.next, deltas, mask if padded else None, cu_seqlens, self.planned)

    def shard(self, rank: int, ranks: int, *, zigzag: bool = False) -> tuple[Tensor, Tensor]:
        """One rank's ids for context parallelism, and the columns that they came from.

        Rows are cut into `ranks` equal parts. With `zigzag`, each row or packed sample is cut into twice as
        many, and a rank takes one part from each end.
        """
        ranks = check_int("ranks", ranks, 1, MAX_TOKENS)
        rank = check_int("rank", rank, 0, ranks - 1)
        parts, own = (2 * ranks, [rank, 2 * ranks - 1 - rank]) if zigzag else (ranks, [rank])
        packing = self.cu_seqlens if zigzag else None
        bounds = np.array([0, self.ids.shape[2]] if packing is None else packing.tolist())
        sizes, spare = np.divmod(np.diff(bounds), parts)
        if spare.any():
            sample = spare.nonzero()[0][0]
            raise ValueError(
                f"the length of {'a row' if packing is None else f'sample {sample}'} must divide by {parts} "
                f"for {ranks} ranks; got {np.diff(bounds)[sample]}. Pad it first"
            )
        firsts = (bounds[:-1, None] + sizes[:, None] * own).ravel()
        counts = sizes.repeat(len(own))
        columns = np.arange(counts.sum()) + (firsts - (counts.cumsum() - counts)).repeat(counts)
        index = to_tensor(columns, self.ids.device)
        return self.ids[:, :, index], index

    def _real(self) -> Tensor:
        return self.ids.new_ones(self.ids.shape[1:], dtype=torch.bool) if self.mask is None else self.mask

    def _generated(self, steps: Tensor) -> Tensor:
        self._refuse_packed("reading past the prompt")
        if self.planned is None:
            return self.next[:, None] + steps
        # Text counts on from the last planned token.
        index = steps.clamp(0, self.planned.shape[2] - 1).expand(*self.planned.shape[:2], -1)
        return self.planned.gather(2, index) + (steps - index)

    def _refuse_packed(self, action: str) -> None:
        if self.cu_seqlens is not None:
            raise ValueError(f"{action} needs one sample a row; got positions packed with cu_seqlens")


def _count_before(marks: Tensor, bounds: Tensor) -> Tensor:
    """How many columns of a packed row are marked before each bound."""
    return torch.nn.functional.pad(marks[0].cumsum(0), (1, 0))[bounds]
