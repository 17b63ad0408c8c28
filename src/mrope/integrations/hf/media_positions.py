"""Placing the new tokens of a call that brings images or video.

The call may repeat media that the cache holds, and may begin or end inside an image or a video.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mrope.integrations.hf import media, position_cache
from mrope.integrations.hf.inputs import Inputs, cache_in
from mrope.integrations.hf.media import AUDIO_KEYS, IMAGES, MEDIA, TYPES, Medium
from mrope.integrations.hf.position_cache import PADDING, Tokens
from mrope.integrations.hf.state import Patch
from mrope.integrations.hf.streaming import StreamingCache
from mrope.positions.arrays import Array
from mrope.positions.kinds import AUDIO, TEXT, VIDEO
from mrope.positions.media import TRUNCATION_HINT
from mrope.positions.result import Positions
from mrope.positions.rule import Rule
from mrope.schemes import Scheme

_MARKERS = 2  # On each side of a video with audio in it.
_ADVICE = "; to feed a prompt in pieces, give the model a cache from the first piece on"


class Margins(NamedTuple):
    """Placeholders that stand for the parts of cut items outside the call, `[batch, n]`; -1 is filler.

    The stock model merges only whole items, so it gets them, and the decoder takes them off again.
    """

    before: Tensor
    after: Tensor


class PlacedMedia(NamedTuple):
    positions: Positions
    taken: Tensor  # As in `Tokens`.
    unsettled: Tensor  # Tokens after which nothing may follow but the rest of their item.
    margins: Margins | None
    items: dict[Medium, list[range]]  # The numbers of the items of each row that has some.


class _Window(NamedTuple):
    """The columns to place: the new ones, after the cached part of each row's unfinished item."""

    kinds: Array
    real: Array
    start: Tensor | None
    reopened: int  # How many of the columns are cached.


def positions_of(scheme: Scheme, batch: Mapping[str, Any], advice: str, **options: Any) -> Positions:
    """`scheme.positions`, for callers whose users can't pass `truncated`."""
    try:
        return scheme.positions(batch, **options)
    except ValueError as error:
        raise ValueError(str(error).replace(TRUNCATION_HINT, advice)) from None


def place_media(
    patch: Patch,
    inputs: Inputs,
    kinds: Array,
    real: Array,
    cached: Tokens | None,
    visible: Tensor | None,
    may_cut: bool,
    cu_seqlens: Tensor | None,
) -> PlacedMedia:
    """Place the last columns of `kinds`, as many as `real` has, and take cached media out of `inputs`.

    `visible` marks the cached tokens that count. With `may_cut`, a row may end inside an item.
    """
    rule, new = patch.scheme.rule, real.shape[1]
    assert rule is not None
    window = _Window(kinds[:, -new:], real, None, 0)
    if cached is not None and visible is not None:
        cached, visible = cached.map(Tensor.cpu), visible.cpu()
        window = _reopen(window, cached, visible, inputs, rule, patch.scheme.axes)
        _drop_cached(inputs, window, kinds[:, :-new], cached, patch)

    batch = {**inputs, "input_ids": None, "cu_seq_lens_q": None}
    taken, unsettled = np.zeros_like(window.kinds), np.zeros_like(window.real)
    before: list[list[int]] = [[] for _ in real]
    after: list[list[int]] = [[] for _ in real]
    items: dict[Medium, list[range]] = {}
    for medium in MEDIA:
        if not len(sizes := medium.sizes(inputs, rule)):
            continue
        is_placeholder = _drop_hidden(batch, medium, window, sizes)
        sizes = medium.sizes(batch, rule)
        by_frame = medium.kind == VIDEO and rule.video_time == "timestamps"
        runs = sizes // medium.read_grids(batch)[:, 0] if by_frame else sizes
        for row, counts, own in _count_taken(is_placeholder, sizes):
            items.setdefault(medium, []).append(own)
            last = own[-1]
            taken[row] += counts
            unsettled[row, is_placeholder[row].nonzero()[0][-1]] = counts[-1] % runs[last] != 0
            if medium.has_features(inputs):
                filler = [medium.placeholder(rule)]
                before[row] += filler * int(is_placeholder[row, : window.reopened].sum())
                after[row] += filler * int(-counts[-1] % sizes[last])

    is_cut = may_cut and bool(taken[:, -1].any())
    if rule.tile_side and not is_cut:
        _check_tiles(inputs, window, rule)
    if rule.audio_token_id is not None:
        unsettled |= _find_soundtracks(patch, inputs, window, is_cut)
        batch["use_audio_in_video"] = False  # It is read only for a cut video, which has no soundtrack here.
    batch |= {TYPES: window.kinds, "attention_mask": window.real}
    # Qwen3-Omni counts in float32, as it was trained. An endless stream would outgrow that.
    is_endless = (
        rule.fractional and patch.scheme.layout is None and isinstance(cache_in(inputs), StreamingCache)
    )
    options = {"start": None if is_endless else window.start, "cu_seqlens": cu_seqlens, "truncated": is_cut}
    positions = positions_of(patch.scheme, batch, _ADVICE, **options)
    ids, end = positions.ids[..., -new:], positions.next
    if is_endless and window.start is not None:
        ids, end = ids.double() + window.start, end.double() + window.start
    return PlacedMedia(
        Positions(ids, end, positions.deltas),
        torch.from_numpy(taken[:, -new:]),
        torch.from_numpy(unsettled[:, -new:]),
        Margins(_padded(before), _padded(after)) if any(before) or any(after) else None,
        items,
    )


def _reopen(
    window: _Window, cached: Tokens, visible: Tensor, inputs: Inputs, rule: Rule, axes: int
) -> _Window:
    """Put the cached part of an item that the new tokens continue before them, to place it as a whole."""
    cursor = cached.cursor_after(visible)
    columns = torch.arange(visible.shape[1])
    unfinished = torch.zeros_like(visible)
    for row in range(len(visible)):
        held, coming = cached.kinds[row, visible[row]], window.kinds[row, window.real[row]]
        if len(held) and len(coming) and held[-1] == coming[0] == AUDIO:
            raise ValueError(f"a call must not begin inside a sound; got one that does in row {row}")
        if not cursor.taken[row]:
            continue
        last_finished = torch.where(visible[row] & (cached.taken[row] == 0), columns, -1).max()
        part = visible[row] & (columns > last_finished)
        medium = next(medium for medium in MEDIA if medium.kind == cached.kinds[row, part][0])
        # After a whole frame, a video whose grid the new tokens fill is a new one.
        is_new = cursor.known[row] and medium.sizes(inputs, rule).sum() == (window.kinds == medium.kind).sum()
        if medium.kind in coming and not is_new:
            unfinished[row] = part

    cursor = cached.cursor_after(visible & ~unfinished)
    if axes == 3:  # With one axis, the tokens are counted and this start is not used.
        position_cache.check_known(cursor.known)
    start, first = cursor.next[:, 0], int(torch.where(unfinished, columns, len(columns)).min())
    kinds = np.concatenate([torch.where(unfinished, cached.kinds, TEXT)[:, first:].numpy(), window.kinds], 1)
    real = np.concatenate([unfinished[:, first:].numpy(), window.real], 1)
    return _Window(kinds, real, start, len(columns) - first)


def _drop_cached(inputs: Inputs, window: _Window, repeated: Array, cached: Tokens, patch: Patch) -> None:
    """A later turn may come with the whole conversation's media, or with its own alone.

    `repeated` has the kinds of the cached tokens if the caller passed those again.
    """
    rule, is_repeated = patch.scheme.rule, repeated.size > 0
    assert rule is not None
    earlier = repeated if is_repeated else cached.kinds.numpy()
    for medium in MEDIA:
        is_placeholder = window.kinds == medium.kind
        wanted = is_placeholder.sum(1)
        finished = (earlier == medium.kind).sum(1) - is_placeholder[:, : window.reopened].sum(1)
        # Pixels beside new tokens alone are meant for those.
        may_be_cached = finished.any() and (is_repeated or inputs.get(medium.pixels) is None)
        if not wanted.any():
            is_between_frames = finished.any() and cached.taken[:, -1].any()
            if may_be_cached or is_between_frames or not medium.has_features(inputs):
                media.drop_items(inputs, medium)
            continue
        counts, ends = np.stack([finished, wanted], 1).ravel(), medium.sizes(inputs, rule).cumsum()
        if may_be_cached and np.isin(counts.cumsum(), [0, *ends]).all() and counts.sum() == ends[-1]:
            is_wanted = np.tile([False, True], len(wanted)).repeat(counts)
            media.select_items(inputs, medium, np.flatnonzero(is_wanted[ends - 1]), rule)

    keys = [key for key in AUDIO_KEYS if inputs.get(key) is not None]
    if keys and inputs.get("input_ids") is not None and (repeated == AUDIO).any():
        # Only the tower knows a sound's length in tokens, so sounds are counted by their start markers.
        kept = (inputs["input_ids"] == patch.audio_start).nonzero()[:, 1].cpu() + 1 >= repeated.shape[1]
        if len(kept) == len(inputs[keys[0]]):
            for key in keys:
                inputs[key] = inputs[key][kept]
                if not kept.any():
                    del inputs[key]


def _check_tiles(inputs: Inputs, window: _Window, rule: Rule) -> None:
    """No grid says how large a tile is, so four small ones would pass for one of the usual size."""
    sizes, found = IMAGES.sizes(inputs, rule), int((window.kinds == IMAGES.kind).sum())
    if len(sizes) and sizes.sum() != found:
        raise ValueError(
            f"each tile must have {sizes[0]} tokens, as the model's config says; "
            f"got {found} tokens for {len(sizes)} tiles"
        )


def _find_soundtracks(patch: Patch, inputs: Inputs, window: _Window, is_cut: bool) -> Array:
    """The tokens of videos with audio in them, which must come in one call, and all markers but the last."""
    kinds, input_ids = np.where(window.real, window.kinds, TEXT), inputs.get("input_ids")
    runs = (~np.isin(kinds, (VIDEO, AUDIO))).cumsum(1) + np.arange(len(kinds))[:, None] * (kinds.shape[1] + 1)
    inside = np.isin(runs, np.intersect1d(runs[kinds == VIDEO], runs[kinds == AUDIO])) & (kinds >= VIDEO)
    if is_cut and input_ids is not None:  # The audio may not have begun yet.
        new = kinds.shape[1] - window.reopened
        follows_marker = (input_ids[:, -new:-1] == patch.audio_start).cpu().numpy()
        inside[:, window.reopened + 1 :] |= follows_marker & (kinds[:, window.reopened + 1 :] == VIDEO)
    has_sound = inside.any() or inputs.get("use_audio_in_video")
    lacks_markers = window.start is not None and (inside & (window.real.cumsum(1) <= _MARKERS)).any()
    if lacks_markers or (has_sound and (is_cut or window.reopened)):
        raise ValueError(
            "a video with audio in it must come in one call, with its markers; got a part of one"
        )
    padded = np.pad(inside, ((0, 0), (1, _MARKERS)))
    return np.asarray(np.lib.stride_tricks.sliding_window_view(padded, _MARKERS + 2, axis=1).any(-1))


def _drop_hidden(batch: Inputs, medium: Medium, window: _Window, sizes: Array) -> Array:
    """Take the items that the mask hides, such as a dummy image, out of `batch`. Mark the others' tokens."""
    is_placeholder = window.kinds == medium.kind
    is_real = window.real[is_placeholder]
    if not is_real.all() and len(is_real) == sizes.sum():
        is_shown = np.logical_or.reduceat(is_real, sizes.cumsum() - sizes)
        media.select_grids(batch, medium, is_shown.nonzero()[0])
    marked: Array = is_placeholder & window.real
    return marked


def _count_taken(is_placeholder: Array, sizes: Array) -> list[tuple[int, Array, range]]:
    """For each row with placeholders: its number, `taken` for each column, and its items."""
    bounds, first, rows = np.concatenate([[0], sizes.cumsum()]), 0, []
    for row in np.flatnonzero(is_placeholder.any(1)):
        counts = bounds[first] + is_placeholder[row].cumsum()
        if counts[-1] > bounds[-1]:  # Too few grids; the rule names the place.
            break
        end = int(bounds.searchsorted(counts[-1]))
        rows.append((int(row), counts - bounds[bounds.searchsorted(counts, "right") - 1], range(first, end)))
        first = end
    return rows


def _padded(rows: list[list[int]]) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [PADDING] * (width - len(row)) for row in rows], dtype=torch.long)
