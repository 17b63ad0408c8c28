"""Means and their intervals."""

import pytest
import torch

from mrope.experiments.intervals import summarise


@pytest.mark.parametrize(("seeds", "student"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_intervals_agree_with_students_table(seeds, student):
    values = torch.linspace(0.2, 0.9, seeds, dtype=torch.float64)
    score = summarise(values.tolist())
    assert (score.mean, score.seeds) == (0.55, seeds)
    assert score.reach == pytest.approx(student * values.std().item() / seeds**0.5, rel=1e-3)


def test_one_seed_gives_no_interval():
    assert summarise([0.7]).reach is None
