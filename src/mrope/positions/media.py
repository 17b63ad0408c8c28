"""A batch's images or videos, handed out in order to the tokens that stand for them."""

from typing import Any

import numpy as np
import torch

from mrope.positions.arrays import Array, to_array
from mrope.positions.blocks import Block, cut_grid_block, grid_block
from mrope.positions.grids import merged_sides, read_grids
from mrope.positions.limits import duration
from mrope.positions.rule import Rule

_ONE_STEP: "np.floating[Any]" = np.float32(1)
_NO_SECONDS = np.empty(0)
_TRUNCATION_HINT = "; pass truncated=True if the sample was cut short on purpose"


class MediaQueue:
    """The grids of one kind, "image" or "video"."""

    def __init__(self, kind: str, grids: object, rule: Rule, seconds: object = None) -> None:
        self.kind = kind
        self.grids = [] if grids is None else read_grids(f"{kind}_grid_thw", grids)
        self.merge_size = rule.merge_size
        self.by_frame = kind == "video" and rule.video_time == "timestamps"
        self.rate = rule.tokens_per_second if kind == "video" else None
        self.seconds, self.time_type = _read_timing(None if self.rate is None else seconds)
        self.index = -1
        self.frames_left = 0  # Of a video that is handed out frame by frame.

    def fill(self, blocks: list[Block], found: int, at_end: bool, may_cut: bool) -> None:
        """Add the blocks for a run of `found` tokens; `at_end` if no token of its sample follows it.

        Errors are about item `self.index`, and leave it to the caller to say where the run is.
        """
        room = found
        while room:
            if self.frames_left:
                self.frames_left -= 1
            else:
                self._open_next(found, room)
            if self.tokens > room:
                if not (at_end and may_cut):
                    raise self._mismatch(found, room, at_end)
                blocks.append(cut_grid_block(room, self.height, self.width, self.time_step))
                return
            blocks.append(grid_block(self.frames, self.height, self.width, self.time_step))
            room -= self.tokens

    def drop_frames_left(self, sample: str, may_cut: bool) -> None:
        """End a sample inside a video, whose remaining frames must not go to the next sample."""
        if not may_cut:
            frames = self.grids[self.index][0]
            raise ValueError(
                f"{sample}, video {self.index}: {frames} frames expected, "
                f"{frames - self.frames_left} found{_TRUNCATION_HINT}"
            )
        self.frames_left = 0

    def check_used_up(self, last_sample: str) -> None:
        if self.index + 1 < len(self.grids):
            raise ValueError(
                f"{self.kind} {self.index + 1} has no tokens up to the end of {last_sample}: "
                f"{len(self.grids)} grids given in {self.kind}_grid_thw, {self.index + 1} used"
            )

    def _open_next(self, found: int, room: int) -> None:
        if self.index + 1 == len(self.grids) and room < found:
            raise ValueError(f"{found - room} tokens expected, {found} found")
        self.index += 1
        if self.index == len(self.grids):
            raise ValueError(
                f"{found} tokens found, 0 expected, as {self.kind}_grid_thw holds {len(self.grids)} grids; "
                "pass the grid, or mm_token_type_ids with 0 for a placeholder that is only text"
            )
        frames, height, width = self.grids[self.index]
        frames, self.height, self.width = merged_sides(frames, height, width, self.merge_size)
        if self.by_frame:
            self.frames_left, frames = frames - 1, 1
        self.frames, self.tokens = frames, frames * self.height * self.width
        self.time_step = _ONE_STEP if self.rate is None else self._time_step(self.rate)

    def _time_step(self, rate: float) -> "np.floating[Any]":
        if len(self.seconds) != len(self.grids):
            raise ValueError(
                "second_per_grid_ts must hold temporal_patch_size / fps for each video: "
                f"{len(self.grids)} values expected, {len(self.seconds)} found"
            )
        seconds = self.seconds[self.index]
        duration("second_per_grid_ts", seconds.item())
        # As in transformers, this product is rounded in the precision that the seconds came in.
        return self.time_type(seconds * rate)

    def _mismatch(self, found: int, room: int, at_end: bool) -> ValueError:
        message = f"{self.tokens} tokens expected, {room} found"
        if self.by_frame:
            message += f" for frame {self.grids[self.index][0] - self.frames_left - 1}"
        if room < found:
            message += f" (the run has {found} tokens, and the grids before this one take {found - room})"
        if at_end:
            message += _TRUNCATION_HINT
        return ValueError(message)


def _read_timing(seconds: object) -> "tuple[Array, type[np.floating[Any]]]":
    """The seconds, and the type that transformers multiplies frame times in."""
    if seconds is None:
        return _NO_SECONDS, np.float32
    first = seconds[0] if isinstance(seconds, list | tuple) and seconds else seconds
    wide = isinstance(first, torch.Tensor) and first.dtype == torch.float64
    return to_array("second_per_grid_ts", seconds, "iuf").reshape(-1), np.float64 if wide else np.float32
