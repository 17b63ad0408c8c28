"""Generated videos, and questions about them that only positions can answer.

Each possible answer occurs equally often in a video, so counting tokens is no better than guessing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from mrope.positions.segments import Video

Array = NDArray[Any]

BLANK = 0
MARKS = np.arange(1, 9)
WORDS = np.arange(9, 17)
COLOURS = np.arange(17, 49)
VOCABULARY = 49
UNASKED = -1
SOLVED = 0.9
LENGTHS = (1, 2, 4, 8, 16)
TESTS = (*(f"{times}x" for times in LENGTHS), "large frames")
# What real models do about longer videos. A run has these tests only where they apply.
WITH_YARN, TRAINED_LONG = {"4x YaRN": "4x", "16x YaRN": "16x"}, "16x trained"
EXTENSION_TESTS = (*WITH_YARN, TRAINED_LONG)

_PALETTE = 8
_ORDER_QUESTIONS = 16
_LOOKALIKE_PERIOD = 2
_OBJECTS, _OBJECT_PALETTE = 3, 6
_MOVES = np.array(list(product([(0, 1), (0, -1), (1, 0), (-1, 0)], repeat=_OBJECTS)), np.int8)


class Batch(NamedTuple):
    videos: Array  # [videos, frames, height, width]
    questions: Array  # [videos, questions, 2]: two words, which a model reads as one text token
    answers: Array  # [videos, questions]; UNASKED where a question does not apply


@dataclass(frozen=True)
class Task:
    """`video` is the size that models train on, and `layers` their depth."""

    title: str
    video: Video
    layers: int
    chance: float
    generate: Callable[[Generator, int, Video], Batch]

    def tests(self) -> dict[str, Video]:
        """More frames, as far apart as in training; and frames twice as high and twice as wide."""
        longer = (replace(self.video, frames=self.video.frames * times) for times in LENGTHS)
        larger = replace(self.video, height=2 * self.video.height, width=2 * self.video.width)
        return dict(zip(TESTS, [*longer, larger], strict=True))


def _at_offset(offsets: list[tuple[int, int, int]], random: Generator, count: int, video: Video) -> Batch:
    """(mark, blank): the colour at an offset from that mark. Like arrows, marks take `offsets` in turn."""
    sides = _sides(video)
    tokens = _deal(random, count, video.tokens, MARKS)
    places = np.stack(np.unravel_index(_find(tokens, MARKS), sides), -1)
    targets = places + np.resize(offsets, (len(MARKS), 3))
    inside = ((targets >= 0) & (targets < sides)).all(-1)
    found = np.take_along_axis(tokens, np.ravel_multi_index(tuple(targets.T), sides, "clip").T, 1)
    answers = np.where(inside & np.isin(found, COLOURS), found, UNASKED)
    return Batch(tokens.reshape(count, *sides), _ask_each(count, MARKS), answers)


def _which_came_first(random: Generator, count: int, video: Video) -> Batch:
    """(mark, mark): the earlier of the two. They are at least a quarter of the video apart."""
    frames = _shuffled(random, count, np.arange(video.frames))[:, : len(MARKS)]
    pairs = _shuffled(random, count * _ORDER_QUESTIONS, np.arange(len(MARKS)))[:, :2].reshape(count, -1, 2)
    times = np.take_along_axis(frames[:, None], pairs, 2)
    first = np.take_along_axis(MARKS[pairs], times.argmin(2, keepdims=True), 2)[..., 0]
    answers = np.where(np.ptp(times, axis=2) >= video.frames // 4, first, UNASKED)
    return Batch(_scatter(random, video, frames, MARKS), MARKS[pairs], answers)


def _among_lookalikes(random: Generator, count: int, video: Video) -> Batch:
    """(word i, blank): the colour `i` periods before the last frame. Each period has one coloured patch."""
    frames = np.arange(video.frames - 1, -1, -_LOOKALIKE_PERIOD)
    colours = _deal(random, count, len(frames), MARKS[:0])
    videos = _scatter(random, video, np.tile(frames, (count, 1)), colours)
    return Batch(videos, _ask_each(count, WORDS), colours[:, : len(WORDS)])


def _follow_object(random: Generator, count: int, video: Video) -> Batch:
    """(mark, blank): the colour, one frame on, of the object that bears the mark.

    Objects change colour in each frame, so only their paths tell them apart. In two frames they bear marks.
    """
    marks, (rows, frames) = MARKS[: 2 * _OBJECTS], np.ogrid[:count, : video.frames]
    marked = np.isin(frames - random.integers(video.frames - 3, size=(count, 1)), (0, 2))
    looks = np.empty((count, video.frames, _OBJECTS), int)
    looks[marked] = _shuffled(random, count, marks).reshape(-1, _OBJECTS)
    colours = _deal(random, count, looks[0].size - len(marks), MARKS[:0], _OBJECT_PALETTE)
    looks[~marked] = colours.reshape(-1, _OBJECTS)
    paths = _wander(random, count, video)
    videos = np.full((count, *_sides(video)), BLANK)
    videos[rows[..., None], frames[..., None], paths[..., 0], paths[..., 1]] = looks
    sightings = looks.reshape(count, -1)
    answers = np.take_along_axis(sightings, _find(sightings, marks) + _OBJECTS, 1)
    return Batch(videos, _ask_each(count, marks), answers)


def _wander(random: Generator, count: int, video: Video) -> Array:
    """Random walks as `[videos, frames, objects, 2]`. A step can be undone, so only a start can be stuck."""
    starts = np.empty((0, _OBJECTS, 2), np.int8)
    while len(starts) < count:
        drawn = random.integers((video.height, video.width), size=(count, _OBJECTS, 2), dtype=np.int8)
        starts = np.concatenate([starts, drawn[_allowed_moves(drawn, video).any(1)]])
    path = [starts[:count]]
    while len(path) < video.frames:
        allowed = _allowed_moves(path[-1], video)
        path.append(path[-1] + _MOVES[(allowed + random.random(allowed.shape)).argmax(1)])
    return np.stack(path, 1)


def _allowed_moves(places: Array, video: Video) -> Array:
    """Each object stays in the frame and clear of where the others were, so its path is never in doubt."""
    moved = places[:, None] + _MOVES
    rows, columns = moved[..., 0], moved[..., 1]
    allowed = (rows >= 0) & (rows < video.height) & (columns >= 0) & (columns < video.width)
    for shift in range(1, _OBJECTS):
        others = np.roll(places, shift, 1)[:, None]
        allowed &= (abs(rows - others[..., 0]) > 1) | (abs(columns - others[..., 1]) > 1)
    return np.asarray(allowed.all(2))


def _scatter(random: Generator, video: Video, frames: Array, tokens: Array) -> Array:
    """Blank videos with one of `tokens` somewhere in each of `frames`."""
    videos = np.full((len(frames), *_sides(video)), BLANK)
    rows, columns = (random.integers(side, size=frames.shape) for side in (video.height, video.width))
    videos[np.arange(len(frames))[:, None], frames, rows, columns] = tokens
    return videos


def _sides(video: Video) -> tuple[int, int, int]:
    return video.frames, video.height, video.width


def _deal(random: Generator, count: int, total: int, marks: Array, palette: int = _PALETTE) -> Array:
    """For each video, `total` shuffled tokens: the marks, and equally many of each of a few colours."""
    palettes = _shuffled(random, count, COLOURS)[:, :palette]
    colours = palettes[:, np.arange(total - len(marks)) % palette]
    return random.permuted(np.concatenate([np.tile(marks, (count, 1)), colours], 1), axis=1)


def _shuffled(random: Generator, count: int, tokens: Array) -> Array:
    return random.permuted(np.tile(tokens, (count, 1)), axis=1)


def _find(tokens: Array, marks: Array) -> Array:
    return np.asarray((tokens[:, None] == marks[:, None]).argmax(2))


def _ask_each(count: int, words: Array) -> Array:
    return np.tile([(word, BLANK) for word in words], (count, 1, 1))


_GUESS = 1 / _PALETTE
TASKS = {
    "space": Task("fine space", Video(2, 4, 4), 2, _GUESS, partial(_at_offset, [(0, 0, -1), (0, -1, 0)])),
    "time": Task("fine time", Video(8, 2, 2), 2, _GUESS, partial(_at_offset, [(-2, 0, 0), (-3, 0, 0)])),
    "order": Task("long time", Video(16, 2, 2, time_step=8), 1, 1 / 2, _which_came_first),
    "aliasing": Task("look-alikes", Video(16, 2, 2, time_step=8), 1, _GUESS, _among_lookalikes),
    "tracking": Task("space and time", Video(6, 3, 4), 2, 1 / _OBJECT_PALETTE, _follow_object),
}
