"""The quick part of the sequences in `make stress`."""

import pytest

from examples import tiny
from tests.stress import sequences

# Each has the attention and the positions of one that is left. `make stress` runs them too.
ALIKE = ("glmga", "qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe", "qwen4_moe", "qwen4_exp", "cosmos3_omni")


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in ALIKE])
def test_after_each_step_every_row_equals_a_fresh_prefill(family):
    counts = sequences.run(family, count=16, seed=0)
    assert counts["sequences"] >= 16
    assert counts["forward"] + counts["generate"] > 0
