"""Where a conversation stands, kept on its cache and not on the model that other conversations share.

A ledger is int64 `[batch, tokens + 1]`: column `n` holds the first free position after `n` cached tokens.
With a column for each token, it stays right when the cache is cropped, reset or copied.
"""

from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "_mrope_ledger"


def exists(cache: object) -> bool:
    return hasattr(cache, _ATTRIBUTE)


def store(cache: object, ledger: Tensor) -> None:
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
            f"the cache was filled with {len(getattr(cache, _ATTRIBUTE))} rows; got {rows}. "
            "Pass position_ids after selecting rows"
        )
    ledger: Tensor = getattr(cache, _ATTRIBUTE)[:, : length + 1]
    if ledger.shape[1] <= length:  # Steps that went unrecorded were text.
        steps = torch.arange(1, length + 2 - ledger.shape[1], device=ledger.device)
        ledger = torch.cat([ledger, ledger[:, -1:] + steps], dim=1)
    return ledger if len(ledger) == rows else ledger.repeat_interleave(rows // len(ledger), dim=0)


def extend(cache: Any, length: int, rows: int, position_ids: Tensor, mask: Tensor | None) -> None:
    """Enter the tokens that followed the first `length`. `position_ids` has any form that the models take."""
    reach = (position_ids if position_ids.dim() == 2 else position_ids[-3:].amax(0)).expand(rows, -1) + 1
    if mask is not None:
        reach = reach * (mask.to(reach.device) != 0)
    if length and _fits(cache, rows):
        earlier = read(cache, length, rows).to(reach.device)
    else:
        earlier = reach.new_zeros(rows, length + 1)
    reach = torch.maximum(reach.cummax(1).values, earlier[:, -1:])
    store(cache, torch.cat([earlier, reach], dim=1))


def _fits(cache: object, rows: int) -> bool:
    """Rows may have been repeated since, as beams are."""
    return exists(cache) and rows % getattr(cache, _ATTRIBUTE).shape[0] == 0
