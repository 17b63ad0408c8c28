"""Blocks: the coordinates of a stretch of tokens, counted from where the stretch begins."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mrope.positions.arrays import Array
from mrope.positions.layout import Layout
from mrope.positions.limits import MAX_TIME, MAX_TOKENS

# The kinds of block. A soundtrack is the audio inside the video whose grid comes before it.
PADDING, TEXT_RUN, GRID, AUDIO_RUN, SOUNDTRACK = range(5)

# Making a small block costs more than copying it, and prompts repeat a few shapes, so small ones are kept.
_SMALL = 2048
_RAMP = np.tile(np.arange(_SMALL), (3, 1))
_ZEROS = np.broadcast_to(np.int64(0), (3, MAX_TOKENS))
# Two orthonormal directions, as columns, in the plane at right angles to the text's line (1, 1, 1).
_RING_PLANE = np.array([[0, 2], [1, -1], [-1, -1]]) / np.sqrt([2, 6])


class Block(NamedTuple):
    coordinates: Array  # [3, tokens]; shared, so never written to.
    tokens: int
    span: float  # How far the block moves the cursor: 0 for padding.
    kind: int


class FrameTiming(NamedTuple):
    """Frame k is at time `k * step * rate`, multiplied in that order and in the precision of `step`."""

    step: "np.floating[Any]"
    rate: float = 1
    round_down: bool = True

    def times(self, frames: int) -> Array:
        last_time = (frames - 1) * float(self.step) * self.rate
        if last_time > MAX_TIME:
            raise ValueError(f"a video must end within {MAX_TIME} time steps; got {last_time:g}")
        times: Array = np.arange(frames, dtype=self.step.dtype) * self.step * self.rate
        return times.astype(np.int64) if self.round_down else times


BY_FRAME = FrameTiming(np.float32(1))


@lru_cache(maxsize=_SMALL)
def padding_block(tokens: int) -> Block:
    return Block(_ZEROS[:, :tokens], tokens, 0, PADDING)


def text_block(tokens: int) -> Block:
    if tokens <= _SMALL:
        return _small_text(tokens)
    return Block(np.broadcast_to(np.arange(tokens), (3, tokens)), tokens, tokens, TEXT_RUN)


@lru_cache(maxsize=_SMALL)
def _small_text(tokens: int) -> Block:
    return Block(_RAMP[:, :tokens], tokens, tokens, TEXT_RUN)


def grid_block(frames: int, height: int, width: int, timing: FrameTiming) -> Block:
    if frames == 1:
        return (_small_frame if height * width <= _SMALL else _frame)(height, width)
    times = timing.times(frames)
    frame = grid_block(1, height, width, timing)
    coordinates = np.empty((3, frames, frame.tokens), times.dtype)
    coordinates[0] = times[:, None]
    coordinates[1:] = frame.coordinates[1:, None]
    return Block(
        coordinates.reshape(3, -1), frames * frame.tokens, max(frame.span, times[-1].item() + 1), GRID
    )


def _truncated_grid_block(tokens: int, height: int, width: int, timing: FrameTiming) -> Block:
    """The first `tokens` of a grid, without making the rest."""
    frames, rows = -(-tokens // (height * width)), -(-tokens // width)
    coordinates = grid_block(frames, min(rows, height), min(tokens, width), timing).coordinates[:, :tokens]
    return Block(coordinates, tokens, coordinates.max().item() + 1, GRID)


def _frame(height: int, width: int) -> Block:
    coordinates = np.zeros((3, height, width), np.int64)
    coordinates[1] = np.arange(height)[:, None]
    coordinates[2] = np.arange(width)
    return Block(coordinates.reshape(3, -1), height * width, max(height, width), GRID)


_small_frame = lru_cache(maxsize=1024)(_frame)


def item_block(sides: tuple[int, int, int], tokens: int, timing: FrameTiming, layout: Layout | None) -> Block:
    """The first `tokens` of an image or a video with these (frames, height, width)."""
    frames, height, width = sides
    total = frames * height * width
    if layout is not None and layout.time_step is not None:
        timing = FrameTiming(np.float64(layout.time_step), round_down=not layout.time_step % 1)
    if tokens == total:
        block = grid_block(frames, height, width, timing)
    else:
        block = _truncated_grid_block(tokens, height, width, timing)
    if layout is None or layout.design in ("grid", "reset"):  # A reset differs in what the cursor adds.
        return block

    grid = block.coordinates
    if layout.design == "diagonal":
        centre = np.array([[(height - 1) // 2], [(width - 1) // 2]])
        coordinates = np.concatenate([grid[:1], grid[1:] - centre + grid[0]])
        return Block(coordinates, tokens, grid[0, -1].item() + 1, GRID)
    if layout.scales is not None:
        coordinates = grid * np.array(layout.scales)[:, None]
    elif layout.radius is not None and layout.alpha is not None:
        ring = layout.radius * _unit_ring(height, width, layout.alpha)
        coordinates = grid[0] + np.tile(ring, -(-tokens // (height * width)))[:, :tokens]
    else:
        counts = np.arange(1, tokens + 1)
        steps = counts * layout.span / total if layout.span else counts * (layout.step or 1)
        coordinates = np.broadcast_to(steps - 1, (3, tokens))
    last = coordinates.max().item()
    if last > MAX_TIME:
        raise ValueError(f"an image or a video must end within {MAX_TIME} steps; got {last:g} under {layout}")
    return Block(coordinates, tokens, (math.ceil(last) if layout.design == "v2pe" else last) + 1, GRID)


def _unit_ring(height: int, width: int, alpha: float) -> Array:
    rows, columns = np.ogrid[:height, :width]
    bearings = np.arctan2(rows - (height - 1) / 2, columns - (width - 1) / 2).ravel()
    if spread := np.ptp(bearings):
        bearings = (bearings - bearings.min()) / spread * math.tau
    angles = alpha * bearings + (1 - alpha) * np.linspace(0, math.tau, height * width, endpoint=False)
    ring: Array = _RING_PLANE[:, :1] * np.cos(angles) + _RING_PLANE[:, 1:] * np.sin(angles)
    return ring
