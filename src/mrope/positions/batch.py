"""Positions for the batch that a processor returns."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from mrope.positions.arrays import Array, check_mask, device_of, to_array, to_indices, to_tensor
from mrope.positions.blocks import Block, padding_block, text_block
from mrope.positions.canvas import place_on_canvases
from mrope.positions.cursor import follow_cursor
from mrope.positions.kinds import AUDIO, IMAGE, TEXT, VIDEO, kinds_of_tokens
from mrope.positions.layout import Layout
from mrope.positions.limits import check_total
from mrope.positions.media import MediaQueue, TileQueue, VideoAudioQueue
from mrope.positions.omni import follow_omni_cursor
from mrope.positions.result import Positions
from mrope.positions.rule import Rule
from mrope.positions.targets import plan_targets, split_grids


def batch_positions(
    batch: Mapping[str, object],
    rule: Rule | None,
    layout: Layout | None,
    axes: int,
    start: object,
    cu_seqlens: object,
    truncated: bool,
) -> Positions:
    if not isinstance(batch, Mapping):
        raise ValueError(f"batch must be a mapping, such as a processor returns; got {type(batch).__name__}")
    has_ids = batch.get("input_ids") is not None
    if rule is not None and rule.reads_markers and not has_ids:
        raise ValueError(
            f"batch must hold input_ids, in which this model's markers are; got the keys {list(batch)}"
        )
    if rule is not None and has_ids and (rule.tile_side or rule.image_markers):
        # These processors type a tile's markers as image, or a generated image's own ids as text.
        batch = {**batch, "mm_token_type_ids": None}
    tokens, are_kinds, device = _read_tokens(batch)
    rows, columns = tokens.shape
    mask = _read_mask(batch.get("attention_mask"), tokens)
    packing = _read_packing(batch.get("cu_seq_lens_q") if cu_seqlens is None else cu_seqlens, rows, columns)
    bounds = [row * columns for row in range(rows + 1)] if packing is None else packing.tolist()
    unit = "row" if packing is None else "sample"

    kinds = (tokens if are_kinds else kinds_of_tokens(tokens, rule, bounds)).ravel()
    real = None if mask is None or np.count_nonzero(mask) == mask.size else mask != 0
    targets = None
    if rule is not None and rule.reads_markers:
        input_ids, indices = _read_rows("input_ids", batch["input_ids"]).ravel(), _real_indices(mask, bounds)
        if rule.canvas_markers:
            placed = place_on_canvases(batch, input_ids, kinds, indices, rule, start, unit)
            return placed.to_positions(rows, columns, device, real, packing)
        sources, targets = split_grids(batch, [input_ids[own] for own in indices], rule, unit)
        batch = {"image_grid_thw": sources}
    kinds, queues = _read_media(batch, kinds, rule, layout, truncated)
    samples = _split_into_blocks(kinds, None if mask is None else mask.ravel(), bounds, queues, unit)
    for queue in queues.values():
        queue.check_used_up(f"{unit} {len(samples) - 1}")
    if rule is not None and rule.audio_token_id is not None and layout is None:
        placed = follow_omni_cursor(samples, start, rule, real)
    else:
        placed = follow_cursor(samples, start, axes, layout, rule is not None and rule.fractional)
    positions = placed.to_positions(rows, columns, device, real, packing)
    if rule is None or targets is None or not any(targets) or packing is not None:
        return positions
    planned = plan_targets(targets, placed.nexts, rule, layout)
    return replace(positions, planned=to_tensor(planned, positions.ids.device))


def _real_indices(mask: Array | None, bounds: list[int]) -> list[Array]:
    """Where each sample's tokens are in the flattened batch, without its padding."""
    if mask is None:
        return [np.arange(begin, end) for begin, end in pairwise(bounds)]
    check_mask("attention_mask", mask)
    return [begin + np.flatnonzero(mask.ravel()[begin:end]) for begin, end in pairwise(bounds)]


def _split_into_blocks(
    kinds: Array, mask: Array | None, bounds: list[int], queues: dict[int, MediaQueue], unit: str
) -> list[list[Block]]:
    """Turn each sample's runs of like tokens into blocks."""
    runs = _find_runs(kinds, mask, bounds)
    videos = queues.get(VIDEO)
    samples: list[list[Block]] = []
    for begin, end in pairwise(bounds):
        blocks: list[Block] = []
        index = begin
        while index < end:
            stop, kind, attended = next(runs)
            if attended != 1:
                if attended != 0:
                    raise ValueError(
                        f"attention_mask must hold 0 or 1; got {attended} in {unit} {len(samples)} at index "
                        f"{index - begin}. Packed samples are told apart by cu_seqlens"
                    )
                blocks.append(padding_block(stop - index))
            elif kind == TEXT:
                blocks.append(text_block(stop - index))
            elif kind in queues:
                queue = queues[kind]
                try:
                    queue.fill(blocks, index, stop, stop == end or _is_padding(mask, stop, end))
                except ValueError as error:
                    place = f"{unit} {len(samples)}, {queue.kind} {queue.index} at index {index - begin}"
                    raise ValueError(f"{place}: {error}") from None
            else:
                raise ValueError(
                    f"mm_token_type_ids must hold {_known_kinds(queues)}; got {kind} in "
                    f"{unit} {len(samples)} at index {index - begin}"
                )
            index = stop
        if videos and videos.frames_left:
            videos.drop_frames_left(f"{unit} {len(samples)}")
        samples.append(blocks)
    return samples


def _known_kinds(queues: dict[int, MediaQueue]) -> str:
    if (videos := queues.get(VIDEO)) is None:
        return "0 (text) or 1 (tile)" if queues else "0 under a scheme for text alone"
    if isinstance(videos, VideoAudioQueue):
        return "0 (text), 1 (image), 2 (video) or 3 (audio)"
    return "0 (text), 1 (image) or 2 (video)"


def _is_padding(mask: Array | None, begin: int, end: int) -> bool:
    return mask is not None and not mask[begin] and not mask[begin:end].any()


def _find_runs(kinds: Array, mask: Array | None, bounds: list[int]) -> Iterator[tuple[int, int, float]]:
    """The end, kind and mask value of each run of like tokens. No run crosses from one sample to the next."""
    is_edge = np.empty(len(kinds) + 1, bool)
    inner = np.not_equal(kinds[1:], kinds[:-1], out=is_edge[1:-1])
    if mask is not None:
        inner |= mask[1:] != mask[:-1]
    is_edge[bounds] = True
    edges = is_edge.nonzero()[0]
    firsts = edges[:-1]
    attended = [1] * len(firsts) if mask is None else mask[firsts].tolist()
    return zip(edges[1:].tolist(), kinds[firsts].tolist(), attended, strict=True)


def _read_tokens(batch: Mapping[str, object]) -> tuple[Array, bool, torch.device]:
    """The tokens' kinds or else their ids, whether they are the kinds, and their device."""
    tokens, types = batch.get("input_ids"), batch.get("mm_token_type_ids")
    if tokens is None and types is None:
        raise ValueError(f"batch must hold input_ids or mm_token_type_ids; got the keys {list(batch)}")
    device = device_of(types if tokens is None else tokens)
    if types is not None:
        kinds = _read_rows("mm_token_type_ids", types)
        # Only the shape of input_ids is needed here, and a tensor tells that without a transfer.
        if tokens is not None and getattr(tokens, "shape", None) != kinds.shape:
            _check_same_shape("mm_token_type_ids", kinds, _read_rows("input_ids", tokens))
        return kinds, True, device
    return _read_rows("input_ids", tokens), False, device


def _read_mask(value: object, kinds: Array) -> Array | None:
    if value is None:
        return None
    mask = _read_rows("attention_mask", value, "biuf")
    _check_same_shape("attention_mask", mask, kinds)
    return mask


def _read_rows(name: str, value: object, dtype_kinds: str = "iu") -> Array:
    array = to_array(name, value, dtype_kinds)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape [batch, seq] or [seq]; got {list(array.shape)}")
    check_total(name, array.size)
    return array if array.ndim == 2 else array[None]


def _check_same_shape(name: str, array: Array, tokens: Array) -> None:
    if array.shape != tokens.shape:
        raise ValueError(f"{name} must have the tokens' shape, {list(tokens.shape)}; got {list(array.shape)}")


def _read_packing(value: object, rows: int, columns: int) -> Array | None:
    if value is None:
        return None
    if rows != 1:
        raise ValueError(f"cu_seqlens needs all samples in one row; got {rows} rows")
    bounds = to_indices("cu_seqlens", value, columns)
    rising = bounds.ndim == 1 and bounds.size and (np.diff(bounds) >= 0).all()
    if not rising or bounds[0] != 0 or bounds[-1] != columns:
        raise ValueError(f"cu_seqlens must rise from 0 to the row's length, {columns}; got {bounds}")
    return bounds


def _read_media(
    batch: Mapping[str, object], kinds: Array, rule: Rule | None, layout: Layout | None, truncated: bool
) -> tuple[Array, dict[int, MediaQueue]]:
    """The queue for each kind, and `kinds` with audio counted as video, whose queue takes both."""
    if rule is None or rule.tile_side:
        for name in ("image_grid_thw", "video_grid_thw"):
            if batch.get(name) is not None and to_array(name, batch[name]).size:
                places = "tiles of one size" if rule else "text alone"
                raise ValueError(f"this scheme places {places}, but the batch has {name}")
    if rule is None:
        return kinds, {}
    if rule.tile_side:
        return kinds, {IMAGE: TileQueue(rule.tile_side, rule, layout, truncated)}
    images = MediaQueue("image", batch, rule, layout, truncated)
    if rule.audio_token_id is None:
        return kinds, {IMAGE: images, VIDEO: MediaQueue("video", batch, rule, layout, truncated)}
    is_audio = kinds == AUDIO
    videos = VideoAudioQueue(is_audio, batch, rule, layout, truncated)
    return np.where(is_audio, VIDEO, kinds), {IMAGE: images, VIDEO: videos}
