"""`trace`: where each part of a prompt lands, from text lengths, sizes or files."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from mrope.analysis.media import MediaSize, Processor, read_size
from mrope.analysis.prompts import MAX_TOKENS, Item, build_batch, check_size, spans, text
from mrope.analysis.specs import checkpoint_of
from mrope.positions.result import Positions
from mrope.positions.rule import Rule
from mrope.schemes.sources import Checkpoint
from mrope.spec import AXIS_NAMES
from mrope.spec.numbers import check_float, check_int

Part = int | str | os.PathLike[str]

MAX_PARTS, MAX_PIXELS_A_SIDE, MAX_SECONDS, MAX_FPS = 1024, 2**16, 86_400, 1000
_ASSUMED_FPS = 30  # Of a video that is given by its size.
_TEMPORAL_PATCH_SIZE = 2  # In every family, two sampled frames make one frame of tokens.
_COUNT = r"([0-9]{1,12})"
_GRID = re.compile(rf"grid:(?:{_COUNT}x)?{_COUNT}x{_COUNT}")
_IMAGE = re.compile(rf"image:{_COUNT}x{_COUNT}")
_VIDEO = re.compile(rf"video:{_COUNT}x{_COUNT}:([0-9]{{1,12}}(?:\.[0-9]+)?)s")
_FORMS = "a number of text tokens, a file, image:WxH, video:WxH:SECONDSs, grid:HxW or grid:TxHxW"


@dataclass(frozen=True)
class Segment:
    """One part of a prompt. `grid` is (frames, height, width) in tokens, and None for text.

    `tokens` and `ranges`, each axis's lowest and highest id, include the `text_between` a video's frames.
    """

    part: str
    kind: str
    grid: tuple[int, int, int] | None
    tokens: int
    text_between: int
    ranges: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Trace:
    segments: list[Segment]
    tokens: int
    next: float
    delta: float
    positions: Positions


def trace(model: object, parts: Sequence[Part], *, fps: float = 2.0, frame_gap: int | None = None) -> Trace:
    """Lay out a prompt by `model`'s rule. Files and pixel sizes are resized by its processor, and need `hf`.

    A part is a number of text tokens, an image or video file, "image:WxH" or "video:WxH:10s" in pixels, or
    "grid:HxW" or "grid:TxHxW" in tokens. Video is sampled at `fps`. In families that write a timestamp
    between frames, `frame_gap` is the number of text tokens there; for Qwen and Cosmos it is worked out.

    >>> trace("qwen3-vl", [2, "grid:2x3", 2]).delta
    -3
    """
    if isinstance(parts, str) or not isinstance(parts, Sequence) or not 0 < len(parts) <= MAX_PARTS:
        raise ValueError(f"parts must be a list of 1 to {MAX_PARTS:,} parts; got {parts!r:.80}")
    if not 1 / MAX_FPS <= check_float("fps", fps) <= MAX_FPS:
        raise ValueError(f"fps must be from {1 / MAX_FPS} to {MAX_FPS}; got {fps:g}")
    checkpoint = checkpoint_of(model)
    scheme, reader = checkpoint.scheme, _Reader(checkpoint, fps, frame_gap)
    items = []
    for part in parts:
        try:
            items.append(reader.read(part))
        except ValueError as error:
            raise ValueError(f"{str(part)!r:.200}: {error}") from error
    positions = scheme.positions(build_batch(scheme.rule, items))

    segments = []
    for part, item, span in zip(parts, items, spans(items), strict=True):
        lows, highs = (ends.tolist() for ends in positions.ids[:, 0, span].aminmax(dim=1))
        ranges = dict(zip(AXIS_NAMES, zip(lows, highs, strict=True), strict=False))
        grid = None if item.kind == "text" else (item.frames, item.height, item.width)
        segments.append(Segment(str(part), item.kind, grid, item.tokens, sum(item.gaps), ranges))
    return Trace(segments, positions.ids.shape[2], positions.next.item(), positions.deltas.item(), positions)


class _Reader:
    """Turns parts into sizes in tokens."""

    def __init__(self, checkpoint: Checkpoint, fps: float, frame_gap: int | None) -> None:
        rule = checkpoint.scheme.rule
        self.rule, self.fps, self.processor = rule, fps, Processor(checkpoint)
        self.frame_gap = None if frame_gap is None else check_int("frame_gap", frame_gap, 1, MAX_TOKENS)
        self.stamps_in_seconds = checkpoint.family is not None and checkpoint.family.stamps_in_seconds
        if frame_gap is not None and not (rule and rule.video_time == "timestamps"):
            raise ValueError("a frame gap is only for families that put a timestamp between frames")

    def read(self, part: Part) -> Item:
        if isinstance(part, str) and re.fullmatch(_COUNT, part):
            part = int(part)
        if not isinstance(part, str | os.PathLike):
            return text(check_int("a number of text tokens", part, 1, MAX_TOKENS))
        if self.rule is None:
            raise ValueError(
                "this model has no rule for images and video, so a part must be a number of tokens"
            )
        if isinstance(part, str) and (match := _GRID.fullmatch(part)):
            frames, height, width = (
                check_int("each side", int(side), 1, MAX_TOKENS) for side in match.groups(default=1)
            )
            check_size(frames * height * width)
            if match[1] is None:
                return Item("image", 1, height, width)
            seconds = _TEMPORAL_PATCH_SIZE / self.fps
            stamps = [(_TEMPORAL_PATCH_SIZE * (frame + 0.5) - 0.5) / self.fps for frame in range(frames)]
            return self._with_gaps(Item("video", frames, height, width, seconds), self.rule, stamps)
        if side := self.rule.tile_side:
            raise ValueError(
                f"this model takes tiles; give grid:{side}x{side}, or grid:Nx{side}x{side} for N"
            )
        if self.rule.canvas_markers:
            raise ValueError("this model cuts pictures into slices; give a thumbnail alone, as grid:HxW")
        return self._resized(_size_of(part), self.rule)

    def _resized(self, size: MediaSize, rule: Rule) -> Item:
        for side in (size.width, size.height):
            check_int("each side in pixels", side, 1, MAX_PIXELS_A_SIDE)
        if not size.frames:
            _, height, width = self.processor.image_grid(size)
            return Item("image", 1, height // rule.merge_size, width // rule.merge_size + rule.row_ends)
        if (seconds := size.frames / size.fps) > MAX_SECONDS:
            raise ValueError(f"a video may last at most {MAX_SECONDS:,} s; got {seconds:,.0f}")
        sampled = self.processor.sample_video(size, self.fps)
        merges = (rule.temporal_merge_size, rule.merge_size, rule.merge_size)
        frames, height, width = (side // merge for side, merge in zip(sampled.grid, merges, strict=True))
        width += rule.row_ends
        return self._with_gaps(Item("video", frames, height, width, sampled.seconds), rule, sampled.stamps)

    def _with_gaps(self, video: Item, rule: Rule, stamps: list[float]) -> Item:
        if rule.canvas_markers:  # One frame closes and the next opens.
            return replace(video, gaps=(2,) * (video.frames - 1))
        if rule.video_time != "timestamps" or video.frames == 1:
            return video
        if self.frame_gap is not None:
            return replace(video, gaps=(self.frame_gap,) * (video.frames - 1))
        if not self.stamps_in_seconds:
            raise ValueError(
                "this model puts a timestamp between frames; give the number of text tokens there, with the "
                "two markers, as --frame-gap (frame_gap in Python)"
            )
        # Two markers and "<12.5 seconds>", which is a token for each character of the number and three more.
        return replace(
            video, gaps=tuple(5 + len(f"{stamp:.1f}") for stamp in islice(stamps, 1, video.frames))
        )


def _size_of(part: str | os.PathLike[str]) -> MediaSize:
    name = os.fspath(part)
    if match := _IMAGE.fullmatch(name):
        return MediaSize(int(match[1]), int(match[2]))
    if match := _VIDEO.fullmatch(name):
        frames = round(check_float("the seconds", float(match[3]), above=0) * _ASSUMED_FPS)
        return MediaSize(int(match[1]), int(match[2]), max(frames, 1), _ASSUMED_FPS)
    path = os.path.expanduser(name)
    if not os.path.isfile(path):
        raise ValueError(f"there is no such file, and a part must be {_FORMS}")
    return read_size(Path(path))
