"""The quick part of the sequences in `make stress`."""

import pytest

from examples import tiny
from tests.stress import sequences

# Their attention and their positions are those of glm46v and qwen3. `make stress` runs them too.
ALIKE = ("glmga", "qwen3_moe")


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in ALIKE])
def test_after_each_step_every_row_equals_a_fresh_prefill(family):
    counts = sequences.run(family, count=16, seed=0)
    assert counts["sequences"] >= 16
    assert counts["forward"] + counts["generate"] > 0
