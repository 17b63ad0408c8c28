"""A batch's images or videos, handed out in order to the tokens that stand for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mrope.positions.arrays import Array, to_array
from mrope.positions.blocks import AUDIO_RUN, BY_FRAME, SOUNDTRACK, Block, FrameTiming, item_block, text_block
from mrope.positions.grids import merged_sides, read_grids
from mrope.positions.layout import Layout
from mrope.positions.limits import check_duration
from mrope.positions.rule import Rule

TRUNCATION_HINT = "; pass truncated=True if the sample was cut short on purpose"


class MediaQueue:
    """The grids of one kind, "image" or "video". With `truncated`, a sample may end inside one."""

    def __init__(
        self, kind: str, batch: Mapping[str, object], rule: Rule, layout: Layout | None, truncated: bool
    ) -> None:
        self.kind, self.rule, self.layout, self.truncated = kind, rule, layout, truncated
        key, is_video = f"{kind}_grid_thw", kind == "video"
        self.grids = [] if (grids := batch.get(key)) is None else read_grids(key, grids)
        self.temporal_merge_size = rule.temporal_merge_size if is_video else 1
        self.by_frame = is_video and rule.places_frames_alone
        self.rate = rule.tokens_per_second if is_video and (layout is None or layout.keeps_time) else None
        if self.rate is not None:
            self.seconds, self.time_type = _read_timing(rule.timing_key, batch.get(rule.timing_key))
        self.index = -1
        self.block: Block | None = None  # Of the whole item, or of one frame.
        self.frames_left = 0  # Of a video that is handed out frame by frame.

    def fill(self, blocks: list[Block], begin: int, end: int, at_end: bool) -> None:
        """Add the blocks for the tokens from `begin` up to `end`; `at_end` if no token of the sample follows.

        Errors are about item `self.index`, and leave it to the caller to say where the run is.
        """
        remaining = found = end - begin
        while remaining:
            if self.frames_left:
                self.frames_left -= 1
            else:
                self._open_next(found, remaining)
            if self.tokens > remaining:
                if not (at_end and self.truncated):
                    raise self._mismatch(found, remaining, at_end)
                blocks.append(item_block(self.sides, remaining, self.timing, self.layout))
                return
            if self.block is None:
                self.block = item_block(self.sides, self.tokens, self.timing, self.layout)
            blocks.append(self.block)
            remaining -= self.tokens

    def drop_frames_left(self, sample: str) -> None:
        """End a sample inside a video, whose remaining frames must not go to the next sample."""
        if not self.truncated:
            frames = self.frames
            raise ValueError(
                f"{sample}, video {self.index}: {frames} frames expected, "
                f"{frames - self.frames_left} found{TRUNCATION_HINT}"
            )
        self.frames_left = 0

    def check_used_up(self, last_sample: str) -> None:
        if self.index + 1 < len(self.grids):
            raise ValueError(
                f"{self.kind} {self.index + 1} has no tokens up to the end of {last_sample}: "
                f"{len(self.grids)} grids given in {self.kind}_grid_thw, {self.index + 1} used"
            )

    def _open_next(self, found: int, remaining: int) -> None:
        if self.index + 1 == len(self.grids) and remaining < found:
            raise ValueError(f"{found - remaining} tokens expected, {found} found")
        self.index += 1
        if self.index == len(self.grids):
            raise ValueError(
                f"{found} tokens found, 0 expected, as {self.kind}_grid_thw holds {len(self.grids)} grids; "
                "pass the grid, or mm_token_type_ids with 0 for a placeholder that is only text"
            )
        frames, height, width = self.grids[self.index]
        frames, height, width = merged_sides(
            frames, height, width, self.rule.merge_size, self.temporal_merge_size
        )
        if self.by_frame:
            self.frames, self.frames_left, frames = frames, frames - 1, 1
        width += self.rule.row_ends
        self.sides, self.tokens = (frames, height, width), frames * height * width
        self.timing = BY_FRAME if self.rate is None else self._frame_timing(self.rate)
        self.block = None

    def _frame_timing(self, rate: float) -> FrameTiming:
        if len(self.seconds) != len(self.grids):
            raise ValueError(
                f"{self.rule.timing_key} must hold temporal_patch_size / fps for each video: "
                f"{len(self.grids)} values expected, {len(self.seconds)} found"
            )
        seconds = self.seconds[self.index]
        check_duration(self.rule.timing_key, seconds.item())
        # The families multiply in different orders and precisions, and that moves frames by a whole step.
        if self.rule.audio_token_id is not None:
            return FrameTiming(np.float32(seconds), rate, round_down=not self.rule.fractional)
        return FrameTiming(self.time_type(seconds * rate))

    def _mismatch(self, found: int, remaining: int, at_end: bool) -> ValueError:
        message = f"{self.tokens} tokens expected, {remaining} found"
        if self.by_frame:
            message += f" for frame {self.frames - self.frames_left - 1}"
        if remaining < found:
            message += (
                f" (the run has {found} tokens, and the grids before this one take {found - remaining})"
            )
        if at_end:
            message += TRUNCATION_HINT
        return ValueError(message)


class TileQueue(MediaQueue):
    """Tiles of one size, as many as the tokens ask for."""

    def __init__(self, side: int, rule: Rule, layout: Layout | None, truncated: bool) -> None:
        super().__init__("tile", {}, rule, layout, truncated)
        self.sides, self.tokens, self.timing = (1, side, side), side**2, BY_FRAME

    def _open_next(self, found: int, remaining: int) -> None:
        self.index += 1


class VideoAudioQueue(MediaQueue):
    """Videos, in runs that may also hold audio or be audio alone. `is_audio` marks the audio tokens."""

    def __init__(
        self, is_audio: Array, batch: Mapping[str, object], rule: Rule, layout: Layout | None, truncated: bool
    ) -> None:
        super().__init__("video", batch, rule, layout, truncated)
        self.is_audio = is_audio
        self.audio_in_video = batch.get("use_audio_in_video")

    def fill(self, blocks: list[Block], begin: int, end: int, at_end: bool) -> None:
        audio_tokens = int(np.count_nonzero(self.is_audio[begin:end]))
        if audio_tokens == end - begin:
            blocks.append(text_block(audio_tokens)._replace(kind=AUDIO_RUN))
            return
        before = len(blocks)
        super().fill(blocks, begin, end - audio_tokens, at_end)
        if not audio_tokens and not (blocks[-1].tokens < self.tokens and self._lost_its_audio()):
            return
        if self.layout is not None:
            raise ValueError(f"audio inside a video needs the model's own layout; got {self.layout}")
        if len(blocks) > before + 1:
            raise ValueError(f"a run with audio must hold one video; got {len(blocks) - before}")
        blocks.append(text_block(audio_tokens)._replace(kind=SOUNDTRACK))

    def _lost_its_audio(self) -> bool:
        # Only then do the tokens leave it open, and only in chunks does a soundtrack move the video.
        if self.audio_in_video is None and self.rule.steps_per_chunk and self.layout is None:
            raise ValueError(
                "the video is cut before any audio, so the batch needs use_audio_in_video=True or False"
            )
        return bool(self.audio_in_video)


def _read_timing(name: str, seconds: object) -> "tuple[Array, type[np.floating[Any]]]":
    """The seconds, and the type that transformers multiplies frame times in."""
    if seconds is None:
        return np.empty(0), np.float32
    first = seconds[0] if isinstance(seconds, list | tuple) and seconds else seconds
    wide = isinstance(first, torch.Tensor) and first.dtype == torch.float64
    return to_array(name, seconds, "iuf").reshape(-1), np.float64 if wide else np.float32
