"""A processor's (t, h, w) patch grids: their checks, and the vision tower's ids."""

from functools import lru_cache

import numpy as np
import torch

from mrope.positions.arrays import device_of, to_array, to_tensor
from mrope.positions.limits import MAX_SIDE, check_total
from mrope.positions.rule import Rule


def read_grids(name: str, value: object, sides: int = 3) -> list[list[int]]:
    grids = to_array(name, value)
    if not grids.size:
        return []
    if grids.shape[1:] != (sides,):
        raise ValueError(f"{name} must have shape [items, {sides}]; got {list(grids.shape)}")
    rows: list[list[int]] = grids.tolist()
    return rows


@lru_cache(maxsize=4096)
def merged_sides(
    frames: int, height: int, width: int, merge_size: int, temporal_merge_size: int = 1
) -> tuple[int, int, int]:
    """A grid's sides in tokens."""
    grid = (frames, height, width)
    if min(grid) < 1 or max(grid) > MAX_SIDE:
        raise ValueError(f"each side of a grid must be from 1 to {MAX_SIDE}; got {grid}")
    if height % merge_size or width % merge_size:
        raise ValueError(f"a grid's height and width must divide by the merge size, {merge_size}; got {grid}")
    if frames % temporal_merge_size:
        raise ValueError(
            f"a video's frames must divide by the temporal merge size, {temporal_merge_size}; got {grid}"
        )
    frames //= temporal_merge_size
    check_total(f"grid {grid}", frames * height * width // merge_size**2)
    return frames, height // merge_size, width // merge_size


def vision_ids(grid_thw: object, rule: Rule) -> torch.Tensor:
    """Each patch's row and column, `[2, patches]`, in the order that the tower takes them."""
    merge_size = rule.merge_size if rule.patch_order == "blocks" else 1
    grids = []
    for index, grid in enumerate(read_grids("grid_thw", grid_thw)):
        try:
            grids.append(merged_sides(*grid, merge_size))
        except ValueError as error:
            raise ValueError(f"grid_thw[{index}]: {error}") from None
    counts = [frames * height * width * merge_size**2 for frames, height, width in grids]
    check_total("grid_thw", sum(counts))

    ids = np.empty((2, sum(counts)), np.int64)
    begin = 0
    for (frames, height, width), count in zip(grids, counts, strict=True):
        frame = np.empty((2, height, width, merge_size, merge_size), np.int64)
        frame[0] = np.arange(height * merge_size).reshape(height, 1, merge_size, 1)
        frame[1] = np.arange(width * merge_size).reshape(1, width, 1, merge_size)
        ids[:, begin : begin + count].reshape(2, frames, -1)[:] = frame.reshape(2, 1, -1)
        begin += count
    return to_tensor(ids, device_of(grid_thw))
