"""Each task's answers against a solver that reads nothing but the video, in plain loops."""

from collections import Counter

import numpy as np
import pytest

from mrope.study.tasks import BLANK, COLOURS, MARKS, TASKS, UNASKED, VOCABULARY, WORDS


def where(video, token):
    (place,) = [place for place, found in np.ndenumerate(video) if found == token]
    return place


def at_offset(offsets):
    def solve(video, mark, _):
        place = tuple(a + b for a, b in zip(where(video, mark), offsets[(mark - MARKS[0]) % 2], strict=True))
        return video[place] if min(place) >= 0 and video[place] in COLOURS else UNASKED

    return solve


def earlier(video, one, other):
    gap = where(video, other)[0] - where(video, one)[0]
    return UNASKED if abs(gap) < len(video) / 4 else one if gap > 0 else other


def periods_back(video, word, _):
    sightings = [token for token in video.flat if token != BLANK]
    assert [frame.any() for frame in video] == [False, True] * (len(video) // 2)
    return sightings[-1 - (word - WORDS[0])]


def followed(video, mark, _):
    time, row, column = where(video, mark)
    (colour,) = [
        token
        for (y, x), token in np.ndenumerate(video[time + 1])
        if token != BLANK and max(abs(y - row), abs(x - column)) <= 1
    ]
    assert video[time + 1, row, column] == BLANK
    return colour


SOLVERS = {
    "space": at_offset([(0, 0, -1), (0, -1, 0)]),
    "time": at_offset([(-2, 0, 0), (-3, 0, 0)]),
    "order": earlier,
    "aliasing": periods_back,
    "tracking": followed,
}


@pytest.mark.parametrize("test", ["1x", "4x", "large frames"])
@pytest.mark.parametrize("name", TASKS)
def test_answers_follow_from_the_video(name, test):
    size = TASKS[name].tests()[test]
    videos, questions, answers = TASKS[name].generate(np.random.default_rng(0), 12, size)
    assert videos.shape == (12, size.frames, size.height, size.width)
    assert 0 <= videos.min() <= videos.max() < VOCABULARY
    solved = [
        [SOLVERS[name](video, *question) for question in asked]
        for video, asked in zip(videos, questions, strict=True)
    ]
    assert solved == answers.tolist()
    assert (answers != UNASKED).mean() > 1 / 3


@pytest.mark.parametrize("name", ["space", "time", "aliasing", "tracking"])
def test_counting_colours_tells_nothing(name):
    task = TASKS[name]
    for size in task.tests().values():
        for video in task.generate(np.random.default_rng(1), 4, size).videos:
            counts = Counter(token for token in video.flat if token in COLOURS)
            assert len(set(counts.values())) == 1
            assert 1 / len(counts) == task.chance


def test_the_wording_of_a_question_does_not_tell_the_order():
    task = TASKS["order"]
    _, questions, answers = task.generate(np.random.default_rng(2), 2000, task.video)
    for guess in (questions[..., 0], questions.min(2)):
        assert (guess == answers)[answers != UNASKED].mean() == pytest.approx(task.chance, abs=0.02)


def test_tests_grow_in_frames_and_keep_their_spacing():
    sizes = [
        (each.frames, each.height, each.width, each.time_step) for each in TASKS["order"].tests().values()
    ]
    assert sizes == [*((frames, 2, 2, 8) for frames in (16, 32, 64, 128, 256)), (16, 4, 4, 8)]
