"""Making `generate` resume at the rule's next position after a prompt that ends inside media.

`generate` adds 1 to each row of the last column of `position_ids`, in several places and for several kinds of
decoding. So two more rows ride along: one that counts on from the right position, and one that is positive
for generated tokens.
"""

import torch
from torch import Tensor

_STOCK_ROWS = 4


def attach(position_ids: Tensor, end: Tensor | None) -> Tensor:
    """`position_ids` is `[4, batch, seq]`, and is returned as it is if counting on from it is right."""
    last = position_ids[1:, :, -1]
    end = last.amax(0) + 1 if end is None else end
    if (last + 1 == end).all():
        return position_ids
    latest = position_ids[1:].amax(0)
    latest[:, -1] = end - 1
    past_prompt = torch.arange(1 - latest.shape[1], 1, device=latest.device).expand_as(latest)
    return torch.cat([position_ids, latest[None], past_prompt[None]])


def detach(position_ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """The ids for the model, and the next position after them if `attach` added it."""
    if position_ids.dim() != 3 or position_ids.shape[0] != _STOCK_ROWS + 2:
        return position_ids, None
    latest, past_prompt = position_ids[_STOCK_ROWS:].unbind()
    ids = torch.where(past_prompt > 0, latest, position_ids[1:_STOCK_ROWS])
    return torch.cat([position_ids[:1], ids]), latest[:, -1] + 1
