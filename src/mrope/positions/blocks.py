"""Blocks: the coordinates of a stretch of tokens, counted from where the stretch begins."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mrope.positions.arrays import Array
from mrope.positions.limits import MAX_TIME, MAX_TOKENS

PADDING, WORDS, GRID, SOUND, SOUNDTRACK = range(5)  # A soundtrack belongs to the grid before it.

# Making a small block costs more than copying it, and prompts repeat a few shapes, so small ones are kept.
_SMALL = 2048
_RAMP = np.tile(np.arange(_SMALL), (3, 1))
_ZEROS = np.broadcast_to(np.int64(0), (3, MAX_TOKENS))


class Block(NamedTuple):
    coordinates: Array  # [3, tokens]; shared, so never written to.
    tokens: int
    span: float  # How far the block moves the cursor: 0 for padding.
    kind: int


class Pace(NamedTuple):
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


@lru_cache(maxsize=_SMALL)
def padding_block(tokens: int) -> Block:
    return Block(_ZEROS[:, :tokens], tokens, 0, PADDING)


def text_block(tokens: int) -> Block:
    if tokens <= _SMALL:
        return _small_text(tokens)
    return Block(np.broadcast_to(np.arange(tokens), (3, tokens)), tokens, tokens, WORDS)


@lru_cache(maxsize=_SMALL)
def _small_text(tokens: int) -> Block:
    return Block(_RAMP[:, :tokens], tokens, tokens, WORDS)


def grid_block(frames: int, height: int, width: int, pace: Pace) -> Block:
    if frames == 1:
        return (_small_frame if height * width <= _SMALL else _frame)(height, width)
    times = pace.times(frames)
    frame = grid_block(1, height, width, pace)
    coordinates = np.empty((3, frames, frame.tokens), times.dtype)
    coordinates[0] = times[:, None]
    coordinates[1:] = frame.coordinates[1:, None]
    return Block(
        coordinates.reshape(3, -1), frames * frame.tokens, max(frame.span, times[-1].item() + 1), GRID
    )


def cut_grid_block(tokens: int, height: int, width: int, pace: Pace) -> Block:
    """The first `tokens` of a grid, without making the rest."""
    frames, rows = -(-tokens // (height * width)), -(-tokens // width)
    coordinates = grid_block(frames, min(rows, height), min(tokens, width), pace).coordinates[:, :tokens]
    return Block(coordinates, tokens, coordinates.max().item() + 1, GRID)


def _frame(height: int, width: int) -> Block:
    coordinates = np.zeros((3, height, width), np.int64)
    coordinates[1] = np.arange(height)[:, None]
    coordinates[2] = np.arange(width)
    return Block(coordinates.reshape(3, -1), height * width, max(height, width), GRID)


_small_frame = lru_cache(maxsize=1024)(_frame)
