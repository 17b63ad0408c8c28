"""Means over seeds or trials, with their confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Score:
    """A mean over seeds. Student's 95% interval is `mean - reach` to `mean + reach`; one seed gives none."""

    mean: float
    reach: float | None
    seeds: int


def summarise(values: Sequence[float]) -> Score:
    mean, seeds = statistics.fmean(values), len(values)
    if seeds == 1:
        return Score(mean, None, 1)
    reach = _student(seeds - 1) * statistics.stdev(values) / math.sqrt(seeds)
    return Score(round(mean, 4), round(reach, 4), seeds)


def summarise_answers(trials: Sequence[Sequence[bool]]) -> Score:
    """The share of right answers. Those of one trial are not independent, so trials take the place of seeds.

    A few trials that agree would give no interval at all, so it is never narrower than Wilson's.
    """
    score, count = summarise([statistics.fmean(trial) for trial in trials]), sum(map(len, trials))
    z = statistics.NormalDist().inv_cdf(0.975)
    centre = (score.mean * count + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(score.mean * (1 - score.mean) * count + z**2 / 4) / (count + z**2)
    return Score(score.mean, round(max(score.reach or 0, abs(centre - score.mean) + half), 4), score.seeds)


def _student(freedom: int) -> float:
    """The t that |T| exceeds one time in 20. If T = sqrt(n) tan(a), a has the density cos(a) ** (n - 1)."""
    edges = np.linspace(0, math.pi / 2, 2001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
