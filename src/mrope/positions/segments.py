"""`place`: positions for a prompt that is described by its sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mrope.positions.arrays import CPU
from mrope.positions.blocks import Block, FrameTiming, item_block, text_block
from mrope.positions.cursor import follow_cursor
from mrope.positions.layout import Layout, check_layout
from mrope.positions.limits import MAX_SIDE, MAX_TOKENS, check_duration, check_total
from mrope.positions.result import Positions
from mrope.spec.numbers import check_int


@dataclass(frozen=True)
class Text:
    """Text tokens, the markers around an image or a video included."""

    tokens: int

    def __post_init__(self) -> None:
        vars(self).update(tokens=check_int("tokens", self.tokens, 0, MAX_TOKENS))

    def _block(self, layout: Layout | None) -> Block:
        return text_block(self.tokens)


@dataclass(frozen=True)
class Image:
    """An image of `height` x `width` tokens, that is, after patches were merged."""

    height: int
    width: int

    def __post_init__(self) -> None:
        _check_sides(self, "height", "width")

    @property
    def tokens(self) -> int:
        return self.height * self.width

    def _block(self, layout: Layout | None) -> Block:
        return Video(1, self.height, self.width)._block(layout)


@dataclass(frozen=True)
class Video:
    """`frames` grids of `height` x `width` tokens. Frame k is at time `k * time_step`, rounded down."""

    frames: int
    height: int
    width: int
    time_step: float = 1.0

    def __post_init__(self) -> None:
        _check_sides(self, "frames", "height", "width")
        vars(self).update(time_step=check_duration("time_step", self.time_step))

    @property
    def tokens(self) -> int:
        return self.frames * self.height * self.width

    def _block(self, layout: Layout | None) -> Block:
        sides = (self.frames, self.height, self.width)
        return item_block(sides, self.tokens, FrameTiming(np.float32(self.time_step)), layout)


def place(
    segments: Sequence[Text | Image | Video], *, start: object = None, layout: Layout | None = None
) -> Positions:
    """Positions of one row that holds `segments` in order, from position `start` (0 by default).

    >>> place([Text(2), Image(2, 3), Text(1)]).ids[:, 0].tolist()
    [[0, 1, 2, 2, 2, 2, 2, 2, 5], [0, 1, 2, 2, 2, 3, 3, 3, 5], [0, 1, 2, 3, 4, 2, 3, 4, 5]]
    """
    check_layout(layout)
    if not isinstance(segments, Sequence):
        raise ValueError(f"segments must be a list of Text, Image and Video; got {type(segments).__name__}")
    for index, segment in enumerate(segments):
        if not isinstance(segment, Text | Image | Video):
            raise ValueError(f"segments[{index}] must be a Text, an Image or a Video; got {segment!r}")
    tokens = sum(segment.tokens for segment in segments)
    check_total("segments", tokens)
    blocks = [segment._block(layout) for segment in segments]
    return follow_cursor([blocks], start, 3, layout).to_positions(1, tokens, CPU)


def _check_sides(segment: Image | Video, *names: str) -> None:
    vars(segment).update({name: check_int(name, getattr(segment, name), 1, MAX_SIDE) for name in names})
    check_total("an image or a video", segment.tokens)
