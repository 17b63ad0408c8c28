"""Where a conversation stands, kept on its cache and not on the model that other conversations share.

A ledger is `[batch, tokens + 1]`: column `n` holds the first free position after `n` cached tokens. With a
column for each token, it stays right when the cache is cropped, reset or copied. It is int64 until it meets a
position with a fraction.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "_mrope_ledger"


class _MovesRows:
    """Stands on a cache in place of a method that picks rows, and picks the ledger's too.

    A subclass would be plainer, but a compiled call can't change the class of the cache that it fills.
    """

    def __init__(self, cache: Any, method: str) -> None:
        self.cache = weakref.ref(cache)  # A cycle would keep a dropped cache's memory.
        self.method = method

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        cache: Any = self.cache()
        if cache is None:
            return
        ledger: Tensor = getattr(cache, _ATTRIBUTE)
        rows = _count_rows(cache, len(ledger))
        getattr(type(cache), self.method)(cache, *args, **kwargs)
        if cache.get_seq_length() and _fits(cache, rows):
            (picked,) = (*args, *kwargs.values())
            picked = picked.to(ledger.device) if isinstance(picked, Tensor) else picked
            store(cache, _repeated(ledger, rows)[picked])

    def __reduce__(self) -> tuple[Any, ...]:
        return _MovesRows, (self.cache(), self.method)


def exists(cache: object) -> bool:
    return hasattr(cache, _ATTRIBUTE)


def store(cache: object, ledger: Tensor) -> None:
    if not exists(cache):
        for method in ("reorder_cache", "batch_select_indices"):
            setattr(cache, method, _MovesRows(cache, method))
    setattr(cache, _ATTRIBUTE, ledger)


def read(cache: object, length: int, rows: int) -> Tensor:
    """The ledger of a cache that holds `length` tokens in each of `rows` rows."""
    if not exists(cache):
        raise ValueError(
            f"the cache must have been filled by a patched model, or come with position_ids; got {length} "
            "cached tokens whose positions are unknown"
        )
    if not _fits(cache, rows):
        raise ValueError(
            f"the batch must have the cache's {len(getattr(cache, _ATTRIBUTE))} rows; got {rows}"
        )
    ledger: Tensor = getattr(cache, _ATTRIBUTE)[:, : length + 1]
    if ledger.shape[1] <= length:  # Steps that went unrecorded were text.
        steps = torch.arange(1, length + 2 - ledger.shape[1], device=ledger.device)
        ledger = torch.cat([ledger, ledger[:, -1:] + steps], dim=1)
    return _repeated(ledger, rows)


def extend(
    cache: Any, length: int, rows: int, position_ids: Tensor, mask: Tensor | None, end: Tensor | None
) -> None:
    """Enter the tokens that followed the first `length`. `position_ids` has any form that the models take.

    `end`, `[batch]`, is the rule's next position. After an image it need not follow the largest coordinate.
    """
    reach = (position_ids if position_ids.dim() == 2 else position_ids[-3:].amax(0)).expand(rows, -1) + 1
    if length and _fits(cache, rows):
        earlier = read(cache, length, rows).to(reach.device)
    else:
        earlier = reach.new_zeros(rows, length + 1)
    if mask is not None:  # Padding repeats the column of the last real token.
        is_real = mask.to(reach.device).bool()
        if reach.shape[1] == 1:  # A decoding step must cost little.
            reach = torch.where(is_real, reach, earlier[:, -1:])
        else:
            columns = torch.arange(1, reach.shape[1] + 1, device=reach.device) * is_real
            reach = torch.cat([earlier[:, -1:], reach], dim=1).gather(1, columns.cummax(1).values)
    ledger = torch.cat([earlier, reach], dim=1)
    if end is not None:
        ledger[:, -1] = end
    store(cache, ledger)


def _fits(cache: object, rows: int) -> bool:
    """Rows may have been repeated since, as beams are."""
    return exists(cache) and rows % getattr(cache, _ATTRIBUTE).shape[0] == 0


def _repeated(ledger: Tensor, rows: int) -> Tensor:
    return ledger if len(ledger) == rows else ledger.repeat_interleave(rows // len(ledger), dim=0)


def _count_rows(cache: Any, default: int) -> int:
    held = (getattr(layer, "keys", None) for layer in cache.layers)
    return next((len(keys) for keys in held if keys is not None and keys.numel()), default)
