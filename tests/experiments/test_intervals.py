"""Means and their intervals."""

import pytest
import torch

from mrope.experiments.intervals import summarise, summarise_answers


@pytest.mark.parametrize(("seeds", "student"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_intervals_agree_with_students_table(seeds, student):
    values = torch.linspace(0.2, 0.9, seeds, dtype=torch.float64)
    score = summarise(values.tolist())
    assert (score.mean, score.seeds) == (0.55, seeds)
    assert score.reach == pytest.approx(student * values.std().item() / seeds**0.5, rel=1e-3)


def test_one_seed_gives_no_interval():
    assert summarise([0.7]).reach is None


def test_answers_that_all_agree_get_wilsons_interval():
    # The tabulated lower bound for 24 of 24 is 0.862.
    assert summarise_answers([[True] * 6] * 4).reach == pytest.approx(0.138, abs=1e-3)


def test_answers_that_go_by_trial_get_students_interval_over_the_trials():
    score = summarise_answers([[True] * 50, [False] * 50] * 4)
    assert (score.mean, score.reach) == (0.5, summarise([1, 0] * 4).reach)
