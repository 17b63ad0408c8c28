"""A cache that holds fewer keys than its conversation has tokens.

To its users it keeps the conversation's length, as a sliding window does, so that masks and later turns count
every token. Only the decoder sees it as it is stored.
"""

from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from mrope.integrations.hf.position_cache import first_attention_layer

FILLER = -1  # A slot that only makes a row as long as the others.


class Kept(NamedTuple):
    """The conversation's column for each of the first slots. The later slots follow without a gap."""

    columns: Tensor  # `[batch, slots]`
    dropped: int
    has_filler: bool

    @property
    def end(self) -> int:
        """The first column that `columns` does not cover."""
        return self.columns.shape[1] + self.dropped

    def up_to(self, length: int) -> Tensor:
        """The column of every slot, in a conversation of that length."""
        later = torch.arange(self.end, length, device=self.columns.device)
        return torch.cat([self.columns, later.expand(len(self.columns), -1)], dim=1)

    def select(self, mask: Tensor) -> Tensor:
        """A mask over the conversation's tokens as one over the slots."""
        columns = self.columns.to(mask.device)
        first = mask.gather(1, columns.clamp(min=0)).masked_fill(columns == FILLER, 0)
        return torch.cat([first, mask[:, self.end :]], dim=1)


class _Pruned(ABC):
    """A mixin for the layers that are asked for the whole cache's length."""

    stock_class: Any
    kept: Kept | None = None

    def get_seq_length(self) -> int:
        return super().get_seq_length() + (self.kept.dropped if self.kept else 0)  # type: ignore[misc, no-any-return]

    def crop(self, tokens_to_remove: int) -> None:
        if self.kept and not 0 <= -tokens_to_remove <= (most := self.get_seq_length() - self.kept.end):
            raise ValueError(
                f"crop must leave the pruned videos whole, so it takes {-most} to 0; got {tokens_to_remove}"
            )
        with _without_gaps([self]):
            super().crop(tokens_to_remove)  # type: ignore[misc]

    def reset(self) -> None:
        self.kept = None
        super().reset()  # type: ignore[misc]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)  # type: ignore[misc]
        self._select_rows(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)  # type: ignore[misc]
        self._select_rows(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)  # type: ignore[misc]
        if self.kept:
            self._select_rows(torch.arange(len(self.kept.columns)).repeat_interleave(repeats))

    def _select_rows(self, rows: Any) -> None:
        if self.kept:
            columns = self.kept.columns
            self.kept = self.kept._replace(columns=columns[torch.as_tensor(rows, device=columns.device)])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _blank, (self.stock_class,), vars(self)


def kept_in(cache: Any) -> Kept | None:
    """None for a cache that holds every token."""
    return getattr(first_attention_layer(cache), "kept", None) if hasattr(cache, "layers") else None


def write(cache: Any, columns: Tensor, length: int) -> None:
    """Note the column of every slot of a cache whose conversation has `length` tokens."""
    dropped = length - columns.shape[1]
    moved = (columns != torch.arange(dropped, length, device=columns.device)).any(0).nonzero()
    columns = columns[:, : int(moved[-1]) + 1 if len(moved) else 0]
    kept = Kept(columns, dropped, bool((columns == FILLER).any()))
    for layer in _counting_layers(cache):
        if not isinstance(layer, _Pruned):
            layer.__class__ = _pruned_class(stock_class(layer))
        layer.kept = kept


def stock_class(layer: Any) -> Any:
    return layer.stock_class if isinstance(layer, _Pruned) else type(layer)


def as_stored(cache: Any) -> Any:
    """A context in which the cache counts its slots."""
    return _without_gaps(_counting_layers(cache) if kept_in(cache) else [])


def _counting_layers(cache: Any) -> list[Any]:
    """Newer releases ask the first layer for the length even if it is recurrent."""
    first, attention = cache.layers[0], first_attention_layer(cache)
    return [attention] if first is attention or not hasattr(first, "get_seq_length") else [first, attention]


@contextmanager
def _without_gaps(layers: list[Any]) -> Iterator[None]:
    before = [layer.kept for layer in layers]
    try:
        for layer in layers:
            layer.kept = None
        yield
    finally:
        for layer, kept in zip(layers, before, strict=True):
            layer.kept = kept


@cache
def _pruned_class(stock: Any) -> Any:
    return type(f"Pruned{stock.__name__}", (_Pruned, stock), {"stock_class": stock})


def _blank(stock: Any) -> object:
    return object.__new__(_pruned_class(stock))
