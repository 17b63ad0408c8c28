"""Prompts described by their sizes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mrope import Image, Text, Video, place
from tests.positions.prompts import Picture, ids_of, oracle, prompts


def segment_of(part):
    if isinstance(part, int):
        return Text(part)
    if isinstance(part, Picture):
        return Image(part.height // 2, part.width // 2)
    return Video(part.frames, part.height // 2, part.width // 2, time_step=2 * part.seconds)


@given(prompts, st.integers(0, 99))
def test_place_equals_the_oracle(prompt, start):
    tokens, following = oracle("qwen2.5-vl", prompt, start)
    positions = place([Text(0), *map(segment_of, prompt)], start=start)
    assert positions.ids[:, 0].tolist() == ids_of(tokens)
    assert (positions.next.tolist(), positions.deltas.tolist()) == ([following], [[following - len(tokens)]])


def test_numpy_sizes_do_not_wrap():
    assert place([Image(np.uint8(16), np.uint8(20))]).ids.shape == (3, 1, 320)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Text(-1), "tokens"),
        (lambda: Text(2.0), "tokens"),
        (lambda: Image(0, 3), "height"),
        (lambda: Image(2, 2**33), "width"),
        (lambda: Video(2**20, 2**20, 3), "at most"),
        (lambda: Video(4, 2, 3, time_step=-1), "time_step"),
        (lambda: Video(4, 2, 3, time_step=float("nan")), "time_step"),
        (lambda: place([Video(2**20, 2, 3, time_step=2**30)]), "must end within"),
        (lambda: place([Text(2**28)] * 2), "at most"),
        (lambda: place([Text(1), 3]), r"segments\[1\]"),
        (lambda: place(Text(1)), "must be a list"),
    ],
)
def test_bad_segments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
