"""A batch's images or videos, handed out in order to the tokens that stand for them."""

from typing import Any

import numpy as np
import torch

from mrope.positions.arrays import to_array
from mrope.positions.blocks import Block, cut_grid_block, grid_block
from mrope.positions.grids import merged_sides, read_grids
from mrope.positions.limits import duration
from mrope.positions.rule import Rule

_ONE_STEP: "np.floating[Any]" = np.float32(1)


class MediaQueue:
    """The grids of one kind, "image" or "video". Its errors leave it to the caller to name the place."""

    def __init__(self, kind: str, grids: object, rule: Rule, seconds: object = None) -> None:
        self.kind = kind
        self.grids = [] if grids is None else read_grids(f"{kind}_grid_thw", grids)
        self.merge_size = rule.merge_size
        self.by_frame = kind == "video" and rule.video_time == "timestamps"
        self.rate = rule.tokens_per_second if kind == "video" else None
        self.seconds = seconds
        if self.rate is not None and seconds is not None:
            self.timing = to_array("second_per_grid_ts", seconds, "iuf").reshape(-1)
        self.index = -1
        self.frames_left = 0

    def fill(self, blocks: list[Block], found: int, at_end: bool, may_cut: bool) -> None:
        """Add the blocks for a run of `found` tokens; `at_end` if no token of its sample follows it."""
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

    def end_sample(self, may_cut: bool) -> None:
        """Refuse a video whose remaining frames would go to the next sample."""
        if not may_cut:
            frames = self.grids[self.index][0]
            raise ValueError(
                f"{frames} frames expected, {frames - self.frames_left} found; "
                "pass truncated=True if the sample was cut short on purpose"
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
        given = 0 if self.seconds is None else len(self.timing)
        if given != len(self.grids):
            raise ValueError(
                "second_per_grid_ts must hold temporal_patch_size / fps for each video: "
                f"{len(self.grids)} values expected, {given} found"
            )
        seconds = self.timing[self.index]
        duration("second_per_grid_ts", seconds.item())
        # As in transformers, the step is rounded in the timing's own precision, and frame times are then
        # fp32 products unless the timing is a float64 tensor.
        step = seconds * rate
        wide = isinstance(self.seconds, torch.Tensor) and self.seconds.dtype == torch.float64
        return np.float64(step) if wide else np.float32(step)

    def _mismatch(self, found: int, room: int, at_end: bool) -> ValueError:
        message = f"{self.tokens} tokens expected, {room} found"
        if self.by_frame:
            message += f" for frame {self.grids[self.index][0] - self.frames_left - 1}"
        if room < found:
            message += f" (the run has {found} tokens, and the grids before this one take {found - room})"
        if at_end:
            message += "; pass truncated=True if the sample was cut short on purpose"
        return ValueError(message)
