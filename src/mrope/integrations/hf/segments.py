"""A row of segments: packed samples, or the distinct tokens of a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# Stock recurrent layers ignore the bounds of samples. They pass this argument on beside their own of that
# name, so a model that would let the samples leak fails instead.
NEEDS_PATCH_IF_RECURRENT = {"initial_state": None}


class Shared(NamedTuple):
    """The keys of segments that continue a prefix: for each, those of the prefix and then its own."""

    key_lengths: tuple[int, ...]
    key_ids: Tensor  # Each key's segment.
    key_index: Tensor | None  # Each key's place in the row.


class Rows(NamedTuple):
    """The batch that a row of distinct tokens stands for."""

    places: Tensor  # `[batch, seq]`: each token's place in the row.
    real: Tensor
    prefix_ends: tuple[int, ...]  # For each segment, the place after its prefix's last token, or 0.
    ends: tuple[int, ...]  # The same for the last token of each row of the batch.


Index = tuple[int, slice] | tuple[Tensor, Tensor]  # Rows and columns of a cache.


class Span(NamedTuple):
    """The tokens of a piece that belong to one row."""

    length: int
    own: Index
    keys: Index  # All that they may see, in order. Their own come last.


class Piece(NamedTuple):
    """A part of a long prefill."""

    spans: list[Span]
    batch_shape: tuple[int, ...]  # Of the whole prefill.
    stores: dict[int, tuple[Tensor, Tensor]]  # By layer, the cache's keys and values with tokens first.


@dataclass(frozen=True)
class Segments:
    """The stretches of a batch whose rows are laid end to end. Each attends to its prefix and to itself."""

    lengths: tuple[int, ...]  # On the host, so that no layer waits for the device to learn them.
    sample_ids: Tensor  # The same for each token. Compiled code reads these, so one graph serves any count.
    placement: str | None = None  # The rule and layout by which a collator placed the tokens.
    unmasked: bool = False  # The decoder's mask does not keep the samples apart, so attention must.
    shared: Shared | None = None
    rows: Rows | None = None
    piece: Piece | None = None

    @classmethod
    def of(cls, lengths: Sequence[int], placement: str | None = None) -> "Segments":
        lengths = tuple(length for length in lengths if length)
        return cls(lengths, torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths)), placement)

    @classmethod
    def continuing(cls, queries: int, keys: int) -> "Segments":
        """One segment, for keys that are gathered already."""
        own, whole = cls.of([queries]), cls.of([keys])
        return cls(own.lengths, own.sample_ids, shared=Shared(whole.lengths, whole.sample_ids, None))

    def bounds(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)

    def counts(self) -> Tensor:
        """Each token's index in its sample."""
        columns = torch.arange(len(self.sample_ids), device=self.sample_ids.device)
        return columns - torch.searchsorted(self.sample_ids, self.sample_ids)

    def position_ids(self, ids: Tensor) -> Tensor:
        """`[axes, batch, seq]` ids in the form in which transformers finds the samples."""
        return ids[0] if len(ids) == 1 else torch.cat([self.counts().to(ids.device).view_as(ids[:1]), ids])

    def varlen(self, device: torch.device) -> dict[str, Any]:
        keys = self if self.shared is None else Segments(self.shared.key_lengths, self.shared.key_ids)
        bounds = self.bounds().to(device)
        key_bounds = bounds if keys is self else keys.bounds().to(device)
        return dict(zip(VARLEN, (bounds, key_bounds, max(self.lengths), max(keys.lengths)), strict=True))

    def restrict(self, mask: Tensor | None, like: Tensor, window: int | None) -> Tensor:
        """`mask`, or a causal one, without the pairs of tokens from two samples, as an additive mask."""
        assert self.rows is None
        assert self.piece is None
        ids = self.sample_ids.to(like.device).view(like.shape[:2])
        together = (ids[:, :, None] == ids[:, None])[:, None]
        if mask is None:
            together = together.tril() if window is None else together.tril().triu(1 - window)
        elif mask.dtype == torch.bool:
            together, mask = together & mask, None
        return torch.where(together, like.new_zeros(()) if mask is None else mask, -torch.inf)


def no_mask(device: torch.device) -> Tensor:
    """Given four dimensions, transformers builds no mask. Any attention but ours fails on this one."""
    return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)


def check_uncut(batch: Mapping[str, Any]) -> None:
    """accelerate cuts each tensor of a dispatched batch to one row. That loses bounds and pixels."""
    segments, bounds = batch.get("segments"), batch.get("cu_seq_lens_q")
    if segments is not None and isinstance(bounds, Tensor) and len(bounds) != len(segments.lengths) + 1:
        raise ValueError(
            f"cu_seq_lens_q must hold {len(segments.lengths) + 1} bounds for these samples; got "
            f"{len(bounds)}. With an IterableDataset, give the Trainer "
            "accelerator_config={'dispatch_batches': False}"
        )


def find_lengths(position_ids: Tensor) -> list[int]:
    """The samples of `[batch, seq]` ids. As for transformers, one begins wherever they do not rise by one."""
    is_first = torch.nn.functional.pad(position_ids.diff() != 1, (1, 0), value=True)
    firsts = is_first.flatten().nonzero().flatten()
    return firsts.diff(append=firsts.new_tensor([position_ids.numel()])).tolist()


def begins_again(position_ids: Tensor) -> bool:
    """Whether `[batch, seq]` ids are those of packed samples. Pruned ids jump too, but never back."""
    steps = position_ids.diff()
    return bool(((steps < 0) | ((steps == 0) & (position_ids[:, 1:] == 0))).any() and position_ids.any())
