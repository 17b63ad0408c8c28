"""Pictures that come as a thumbnail and slices, as in MiniCPM-V 4.7.

The slices tile one canvas, row by row, and the thumbnail is stretched over it. The markers around each of
these crops sit at its corners. All tokens of a picture share one time, and each frame is a picture.
"""

from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from mrope.positions.arrays import Array
from mrope.positions.blocks import GRID, Block, text_block
from mrope.positions.cursor import HostPositions, follow_cursor
from mrope.positions.grids import merged_sides, read_grids
from mrope.positions.kinds import IMAGE, TEXT, VIDEO
from mrope.positions.rule import Rule, canvas_merge_size

SIZE_KEYS = {IMAGE: "target_sizes", VIDEO: "target_sizes_videos"}  # Each crop's height and width in patches.


class _Crop(NamedTuple):
    """A thumbnail or a slice: its tokens without the two markers, and its sides in tokens."""

    begin: int
    end: int
    height: int
    width: int


def place_on_canvases(
    batch: Mapping[str, object],
    input_ids: Array,
    kinds: Array,
    indices: list[Array],
    rule: Rule,
    start: object,
    unit: str,
) -> HostPositions:
    """`indices` has the places of each sample's real tokens in the flattened `input_ids` and `kinds`."""
    assert rule.canvas_markers is not None
    mode = batch.get("downsample_mode")
    merge_size = rule.merge_size if mode is None else canvas_merge_size(mode)
    sides = {
        kind: deque(merged_sides(1, *size, merge_size)[1:] for size in read_grids(key, batch[key], sides=2))
        for kind, key in SIZE_KEYS.items()
        if batch.get(key) is not None
    }
    samples = []
    for number, own in enumerate(indices):
        try:
            pictures = _find_pictures(input_ids[own], kinds[own], sides, rule.canvas_markers)
            samples.append(_blocks(input_ids[own], pictures, rule.canvas_markers))
        except ValueError as error:
            raise ValueError(f"{unit} {number}: {error}") from None
    for kind, left in sides.items():
        if left:
            raise ValueError(f"{SIZE_KEYS[kind]} must have a size for each crop; got {len(left)} too many")

    placed = follow_cursor(samples, start, 3, None)
    ids = np.zeros((3, len(input_ids)), np.int64)
    if indices:  # The marker before a picture at position 0 has nowhere to step back to.
        ids[:, np.concatenate(indices)] = placed.ids.clip(min=0)
    return placed._replace(ids=ids)


def _find_pictures(
    tokens: Array, kinds: Array, sides: dict[int, deque[tuple[int, int]]], markers: tuple[int, ...]
) -> list[list[_Crop]]:
    """The crops of each picture, its thumbnail first. It takes their sizes off `sides`."""
    pictures: list[list[_Crop]] = []
    edges = np.flatnonzero(np.diff(kinds.astype(np.int64), prepend=TEXT, append=TEXT)).tolist()
    for begin, end in pairwise(edges):
        if (kind := int(kinds[begin])) == TEXT:
            continue
        if kind not in SIZE_KEYS:
            raise ValueError(f"mm_token_type_ids must hold 0 (text), 1 (image) or 2 (video); got {kind}")
        if not sides.get(kind):
            raise ValueError(f"{SIZE_KEYS[kind]} must have a size for each crop; got none for token {begin}")
        crop = _Crop(begin, end, *sides[kind].popleft())
        if end - begin != crop.height * crop.width:
            raise ValueError(
                f"the crop at token {begin} must have {crop.height * crop.width} tokens, by its size and "
                f"the downsample_mode; got {end - begin}"
            )
        around = (tokens[begin - 1], tokens[end]) if begin and end < len(tokens) else None
        if around == markers[:2]:
            pictures.append([crop])
        elif (
            around == markers[2:4]
            and pictures
            and np.isin(tokens[pictures[-1][-1].end : begin], markers).all()
        ):
            pictures[-1].append(crop)
        else:
            raise ValueError(
                f"the crop at token {begin} must stand between the markers of an image, or follow another "
                "between those of a slice"
            )
    return pictures


def _blocks(tokens: Array, pictures: list[list[_Crop]], markers: tuple[int, ...]) -> list[Block]:
    # A picture takes the markers and line breaks that follow it, up to where the next one opens.
    non_markers = np.append(np.flatnonzero(~np.isin(tokens, markers)), len(tokens))
    openings = [*(crops[0].begin - 1 for crops in pictures), len(tokens)]
    blocks, done = [], 0
    for crops, (first, next_opening) in zip(pictures, pairwise(openings), strict=True):
        end = min(int(non_markers[non_markers.searchsorted(crops[-1].end)]), next_opening)
        blocks += [text_block(first - done), _canvas(crops, first, end)]
        done = end
    return [*blocks, text_block(len(tokens) - done)]


def _canvas(crops: list[_Crop], first: int, end: int) -> Block:
    """The tokens from `first` up to `end`. Those that no crop accounts for stay at the canvas's origin."""
    thumbnail, *slices = crops
    coordinates = np.zeros((3, end - first), np.int64)
    plane = coordinates[1:]
    height, width = thumbnail.height, thumbnail.width
    if slices:
        # More than a closing and an opening marker between two slices is a line break.
        breaks = [number for number, (a, b) in enumerate(pairwise(slices), 1) if b.begin - a.end > 2]
        columns = breaks[0] if breaks else len(slices)
        if len(slices) % columns or breaks != list(range(columns, len(slices), columns)):
            raise ValueError(f"the slices after token {first} must form rows of one length")
        step = np.array([[slices[0].height], [slices[0].width]])
        height, width = len(slices) // columns * slices[0].height, columns * slices[0].width
        for number, crop in enumerate(slices):
            corner = step * np.array(divmod(number, columns))[:, None]
            grid = corner + np.indices((crop.height, crop.width)).reshape(2, -1)
            plane[:, crop.begin - first - 1 : crop.end - first + 1] = np.hstack([corner, grid, grid[:, -1:]])
        for row, number in enumerate(breaks, 1):
            line_break = slice(slices[number - 1].end - first + 1, slices[number].begin - first - 1)
            plane[:, line_break] = [[row * slices[0].height - 1], [width]]

    stretched = np.meshgrid(_spread(thumbnail.height, height), _spread(thumbnail.width, width), indexing="ij")
    plane[:, : thumbnail.end - first + 1] = np.hstack(
        [[[-1], [-1]], np.reshape(stretched, (2, -1)), [[height], [width]]]
    )
    return Block(coordinates, end - first, max(height, width) + 1, GRID)


def _spread(count: int, side: int) -> Array:
    """In torch and float32, as in the model, since other arithmetic rounds some halves the other way."""
    return torch.linspace(0, side - 1, count, dtype=torch.float32, device="cpu").round().long().numpy()
