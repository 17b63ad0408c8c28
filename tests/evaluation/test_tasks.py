from collections import Counter

import pytest

from mrope.evaluation.tasks import TASKS, generated_footage, make_trial, make_video

EACH_TASK = pytest.mark.parametrize("task", TASKS)


@EACH_TASK
@pytest.mark.parametrize("frames", [8, 33])
def test_each_option_of_a_question_is_right_equally_often(task, frames):
    questions = [each for trial in range(4, 8) for each in make_trial(task, trial, frames, 3).questions]
    assert {len(each.options) for each in questions} == {round(1 / TASKS[task].chance)}
    if task == "reading":  # Its questions quote the page, so they differ between trials.
        questions = [each for trial in range(400) for each in make_trial(task, trial, frames, 3).questions]
        assert all(abs(n / 2000 - 1 / 4) < 0.03 for n in Counter(each.right for each in questions).values())
        return
    for asked in {(each.text, each.lead, each.options) for each in questions}:
        rights = Counter(each.right for each in questions if (each.text, each.lead, each.options) == asked)
        assert len(rights) == len(asked[2])
        assert len(set(rights.values())) == 1


@EACH_TASK
def test_the_questions_do_not_depend_on_the_length(task):
    short, long = ([each[:4] for each in make_trial(task, 5, frames, 0).questions] for frames in (8, 320))
    assert short == long


@EACH_TASK
def test_each_question_points_at_a_planted_frame(task):
    footage = generated_footage()[:3]
    for trial in range(4):
        planted, questions = make_trial(task, trial, 41, 0)
        video = make_video(footage, planted, trial, 41)
        assert [index for index, frame in enumerate(video) if frame not in footage] == sorted(planted)
        assert {round(40 * each.depth) for each in questions} <= planted.keys()


def test_needles_lie_at_all_depths_and_lookalikes_at_a_period():
    needles, lookalikes = (make_trial(task, 0, 120, 0) for task in ("needle", "lookalikes"))
    assert [place // 20 for place in sorted(needles.planted)] == list(range(6))
    asked = {round(119 * each.depth) for each in lookalikes.questions}
    assert sorted(lookalikes.planted.keys() - asked) == list(range(4, 120, 8))
