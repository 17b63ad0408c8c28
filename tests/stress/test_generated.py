"""The quick part of `make stress`."""

from functools import partial
from random import Random

import pytest

from tests.stress import cases


@pytest.mark.parametrize(
    "kind",
    [partial(cases.rotation, ropes=cases.ROPES[:1]), cases.batch, cases.config],
    ids=["rotation", "batch", "config"],
)
def test_each_case_gets_the_oracles_answer_or_a_clear_error(kind):
    assert {kind(Random(seed)) for seed in range(500)} == {cases.ANSWERED, cases.REFUSED}
