"""Where the new tokens of a call go: by the caller's own positions, or after those that the cache holds."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mrope.integrations.hf import media, position_cache
from mrope.integrations.hf.inputs import Inputs, by_axis, is_padding_mask, tokens_in
from mrope.integrations.hf.media import TYPES, Medium
from mrope.integrations.hf.media_positions import Margins, place_media
from mrope.integrations.hf.position_cache import PADDING, UNKNOWN_ID, Tokens
from mrope.integrations.hf.state import Patch
from mrope.positions.arrays import device_for
from mrope.positions.kinds import TEXT
from mrope.positions.result import Positions


class Request(NamedTuple):
    """A call's inputs, and how they lie against the cache."""

    patch: Patch
    decoder: Any
    inputs: Inputs
    rows: int
    new: int  # The last so many of the given tokens are not cached.
    device: torch.device
    cached: Tokens | None
    mask: Tensor | None  # bool `[batch, cached + new]`

    @property
    def length(self) -> int:
        return 0 if self.cached is None else self.cached.next.shape[1]

    @property
    def real(self) -> Tensor | None:
        return None if self.mask is None else self.mask[:, self.length :]

    @property
    def visible(self) -> Tensor | None:
        mask = None if self.mask is None else self.mask[:, : self.length]
        return None if self.cached is None else self.cached.visible(mask)

    def all_tokens(self, new: Tokens) -> Tokens:
        tokens = new if self.cached is None else self.cached.followed_by(new)
        shown = tokens.shown if self.mask is None else self.mask.to(tokens.next.device)
        # Made anew, since torch.compile in 2.11 can't return a tuple that `_replace` made.
        return Tokens(*tokens._replace(shown=shown))


class Placed(NamedTuple):
    ids: Tensor  # `[axes, batch, new]`
    tokens: Tokens
    margins: Margins | None = None
    deltas: Tensor | None = None  # After a prefill with media.
    items: dict[Medium, list[range]] | None = None


def make_request(patch: Patch, decoder: Any, inputs: Inputs, cached: Tokens | None, new: int) -> Request:
    tokens = tokens_in(inputs)
    rows, length = len(tokens), 0 if cached is None else cached.next.shape[1]
    if cached is not None and len(cached.next) != rows:
        raise ValueError(f"the batch must have the cache's {len(cached.next)} rows; got {rows}")
    mask = inputs.get("attention_mask")
    if not is_padding_mask(mask):
        mask = None
    elif mask.shape[1] < length + new:
        raise ValueError(
            f"attention_mask must cover the {length} cached tokens and the {new} new ones; "
            f"got {mask.shape[1]} columns"
        )
    else:
        mask = mask[:, : length + new].to(tokens.device) != 0
    request = Request(patch, decoder, inputs, rows, new, tokens.device, cached, mask)
    if cached is not None and (patch.recurrent or (patch.window and length + new > patch.window)):
        _check_no_gaps(request, cached)
    return request


def place(
    request: Request, given: Positions | None, *, may_cut: bool = False, counts_padding: bool = False
) -> Placed:
    """`counts_padding` is how the stock `forward` of a model for text alone numbers tokens."""
    if given is not None:
        return _place_given(request, given)
    if request.patch.scheme.rule is None or not media.has_media(request.inputs):
        return _place_text(request, counts_padding)
    if request.patch.has_grids:
        return place_with_media(request, may_cut)  # type: ignore[no-any-return]
    return _count_with_tiles(request, may_cut, counts_padding)


def from_position_ids(request: Request, position_ids: Tensor) -> Tokens:
    return _tokens_at(request, by_axis(position_ids).expand(-1, request.rows, -1), _given_kinds(request))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def place_with_media(request: Request, may_cut: bool, cu_seqlens: Tensor | None = None) -> Placed:
    patch, rule = request.patch, request.patch.scheme.rule
    assert rule is not None
    kinds = media.token_kinds(request.inputs, rule, request.decoder.embed_tokens)
    real = np.ones((request.rows, request.new), bool) if request.real is None else request.real.cpu().numpy()
    found = place_media(
        patch, request.inputs, kinds, real, request.cached, request.visible, may_cut, cu_seqlens
    )
    if request.cached is not None and not kinds[:, -request.new :].any():
        return _place_text(request, counts_padding=False)  # A video that was cut between frames stays open.

    positions = found.positions.to(request.device)
    device = positions.ids.device
    tokens = _tokens_at(request, positions.ids, torch.from_numpy(kinds[:, -request.new :]))
    if cu_seqlens is None:
        tokens = _ending_at(tokens, positions.next)
    tokens = tokens._replace(known=tokens.known & ~found.unsettled.to(device), taken=found.taken.to(device))
    deltas = positions.deltas if request.cached is None else None
    return Placed(positions.ids, tokens, found.margins, deltas, found.items)


def _count_with_tiles(request: Request, may_cut: bool, counts_padding: bool) -> Placed:
    """Tiles count like text here. They are found only so that cached and cut ones can be passed."""
    counted = _place_text(request, counts_padding)
    try:
        placed = place_with_media(request, may_cut)
    except ValueError:  # The stock model takes tiles of any size, and refuses those that do not match.
        return counted
    tokens = placed.tokens._replace(next=counted.tokens.next, known=counted.tokens.known)
    return Placed(counted.ids, tokens, placed.margins, None, placed.items)


def _place_given(request: Request, given: Positions) -> Placed:
    axes, rows, length = given.ids.shape
    needed = request.patch.scheme.axes
    if (axes, rows) != (needed, request.rows) or length not in (request.new, request.length + request.new):
        raise ValueError(
            f"positions.ids must have the shape {[needed, request.rows, request.new]} of the new tokens; "
            f"got {[axes, rows, length]}"
        )
    if given.mask is not None:
        padding = ~given.mask[:, -request.new :].to(request.device)
        if (padding if request.real is None else padding & request.real).any():
            raise ValueError("attention_mask must hide the padding of positions; got one that shows some")
    given = given.to(request.device)
    ids = given.ids[..., -request.new :]
    tokens = _tokens_at(request, ids, _given_kinds(request))
    if given.cu_seqlens is None:
        tokens = _ending_at(tokens, given.next)
    return Placed(ids, tokens)


def _place_text(request: Request, counts_padding: bool) -> Placed:
    """With tensor operations alone, so that it compiles whole."""
    cached, visible, real, length = request.cached, request.visible, request.real, request.length
    has_grids = request.patch.has_grids
    is_float64 = cached is not None and cached.next.dtype == torch.float64
    device = device_for(request.device, is_float64)
    ids = columns = torch.arange(length, length + request.new, device=device)
    real = None if real is None else real.to(device)
    cursor = None
    if cached is not None and visible is not None:
        cursor = cached.cursor_after(visible)
        start = cursor.next.to(device)
        if has_grids:
            position_cache.check_known(cursor.known)
        else:  # Without grids, stock's count is right for a cache that a stock model filled.
            count = length if counts_padding else visible.sum(1, keepdim=True).to(device)
            start = torch.where(cursor.known.to(device), start, count)
        ids = start + (columns - length if real is None else real.cumsum(1) - 1)
    elif real is not None and (has_grids or not counts_padding):
        ids = real.cumsum(1) - 1
    if real is not None:
        ids = torch.where(real, ids, columns)
    ids = ids.expand(request.rows, -1)

    tokens = _with_inputs(request, position_cache.text(ids + 1))
    if cursor is not None:
        known, taken = (field.to(device).expand_as(ids) for field in (cursor.known, cursor.taken))
        tokens = tokens._replace(known=known, taken=taken)
    return Placed(ids.expand(3 if has_grids else 1, -1, -1), tokens)


def _given_kinds(request: Request) -> Tensor | None:
    types, rule = request.inputs.get(TYPES), request.patch.scheme.rule
    if rule is not None and rule.tile_side:  # These models get no types.
        input_ids = request.inputs.get("input_ids")
        types = None if input_ids is None else (input_ids == rule.image_token_id).long()
    if types is None or len(types) != request.rows or types.shape[1] < request.new:
        return None
    return types[:, -request.new :]  # type: ignore[no-any-return]


def _tokens_at(request: Request, ids: Tensor, kinds: Tensor | None) -> Tokens:
    """After text comes the next number. After media, only text that follows tells the next position."""
    tokens = position_cache.text(ids[0] + 1)
    if kinds is not None:
        tokens = tokens._replace(kinds=kinds.to(ids.device, torch.long))
    is_text = (ids == ids[0]).all(0) & (tokens.kinds == TEXT)
    tokens = _with_inputs(request, tokens)
    if request.new == 1:
        return tokens._replace(known=is_text)
    # For each column, the next one that is no padding, or else itself.
    columns = torch.arange(request.new, device=ids.device).expand_as(is_text)
    later = torch.where(tokens.visible(None), columns, request.new).roll(-1, 1)
    later[:, -1] = request.new
    later = later.flip(1).cummin(1).values.flip(1)
    later = torch.where(later < request.new, later, columns)
    following = torch.where(is_text, tokens.next, ids[0].gather(1, later))
    return tokens._replace(next=following, known=is_text | is_text.gather(1, later))


def _ending_at(tokens: Tokens, end: Tensor) -> Tokens:
    """Give each row's last real token the rule's next position."""
    real = tokens.visible(None)
    is_last = real & (real.cumsum(1) == real.sum(1, keepdim=True))
    return tokens._replace(next=torch.where(is_last, end[:, None], tokens.next), known=tokens.known | is_last)


def _with_inputs(request: Request, tokens: Tokens) -> Tokens:
    device, input_ids, real = tokens.next.device, request.inputs.get("input_ids"), request.real
    if input_ids is not None and request.inputs.get("inputs_embeds") is None:
        tokens = tokens._replace(input_ids=input_ids[:, -request.new :].to(device, torch.long, copy=True))
    # Stock recurrent layers ignore the mask of a lone token, so it is in their state like any other.
    if real is not None and not (request.patch.recurrent and request.new == 1):
        tokens = tokens._replace(kinds=torch.where(real.to(device), tokens.kinds, PADDING))
    return tokens


def check_repeats_cache(input_ids: Tensor, cached: Tokens, mask: Tensor) -> None:
    """Refuse tokens that are taken for the whole conversation, and so skipped, but are not those cached."""
    length = cached.input_ids.shape[1]
    compared = cached.visible(mask[:, :length]) & (cached.input_ids != UNKNOWN_ID)
    differs = compared & (cached.input_ids != input_ids[:, :length].to(compared.device))
    if differs.any():
        row, index = differs.nonzero()[0].tolist()
        raise ValueError(
            f"attention_mask must cover the {length} cached tokens and the new ones, or input_ids must begin "
            f"with the cached ones; got {mask.shape[1]} columns, and another token in row {row} at index "
            f"{index}"
        )


def _check_no_gaps(request: Request, cached: Tokens) -> None:
    """Whatever the mask says, padding between tokens enters a recurrent state and fills a window."""
    if request.mask is None or torch.compiler.is_compiling():
        return
    seen = request.mask.clone()
    if request.patch.recurrent:  # Its state has those that are hidden now in it.
        seen[:, : request.length] |= cached.visible(None).to(seen.device)
    after_first = seen.cumsum(1) > 0
    before_last = request.mask.flip(1).cumsum(1).flip(1) > 0
    if (gaps := after_first & before_last & ~request.mask).any():
        layers = "recurrent layers" if request.patch.recurrent else "a sliding window"
        row, index = gaps.nonzero()[0].tolist()
        raise ValueError(
            f"attention_mask must hide only padding at the start of a row, since {layers} can't skip tokens; "
            f"got a gap in row {row} at index {index}. Give each conversation a cache of its own, or prefill "
            "it again"
        )
