"""`spectrum`, `compare` and `explain`."""

import math

import pytest
import torch

import mrope
from mrope import Spec
from tests.verification.ports import CHUNKED, INTERLEAVED, port


def period(base, pair):
    return pytest.approx(math.tau * base ** (pair / 64))


def test_chunked_gives_time_no_long_period_and_width_no_short_one():
    shown = mrope.spectrum("qwen2.5-vl")
    t, h, w = shown.bands
    assert (shown.allocation, shown.letters) == ("chunked", [CHUNKED])
    assert [(band.axis, band.pairs) for band in shown.bands] == [("t", 16), ("h", 24), ("w", 24)]
    assert (round(t.shortest, 1), round(t.longest), round(w.shortest)) == (6.3, 160, 35_333)
    assert t.gap == (period(1e6, 15), period(1e6, 63))
    assert h.gap == (period(1e6, 39), period(1e6, 63))
    assert w.gap == (period(1e6, 0), period(1e6, 40))
    assert "160 steps, or 80 s of video at 2 steps a second" in shown.notes[0]
    assert "0.65 degrees in 64 steps" in shown.notes[2]


def test_interleaved_gives_every_axis_the_whole_range():
    shown = mrope.spectrum("qwen3-vl")
    assert (shown.allocation, shown.letters) == ("interleaved", [INTERLEAVED])
    assert [band.shortest for band in shown.bands] == [period(5e6, pair) for pair in (0, 1, 2)]
    assert [band.longest for band in shown.bands] == [period(5e6, pair) for pair in (63, 58, 59)]
    assert shown.bands[0].gap == (period(5e6, 0), period(5e6, 3))
    assert not any("video" in note or "degrees" in note for note in shown.notes)


@pytest.mark.parametrize(
    ("spec", "allocation", "letters", "pairs"),
    [
        (Spec.plain(4), "plain", ["tt"], [2]),
        (Spec.axial(8), "axial", ["hhww"], [2, 2]),
        (Spec.pattern(12, "hwhw--"), "interleaved", ["hwhw--"], [2, 2]),
        (Spec.pattern(16, "tthwhwhw"), "mixed", ["tthwhwhw"], [2, 3, 3]),
        (Spec.by_head(4, "tww-"), "by head", ["tt", "ww", "ww", "--"], [2, 2]),
        (Spec.pattern(4, "--"), "plain", ["--"], []),
    ],
)
def test_other_layouts(spec, allocation, letters, pairs):
    shown = mrope.spectrum(spec)
    assert (shown.allocation, shown.letters) == (allocation, letters)
    assert [band.pairs for band in shown.bands] == pairs


@pytest.mark.parametrize(
    ("spec", "base"),
    [
        (Spec.plain(128, base=5e6, rotary_dim=32), 5e6),
        (Spec.axial(72, base=100), 100),
        (Spec.shared(48), 1e4),
        (Spec.plain(128, scaling=mrope.Linear(2)), None),
        (Spec.plain(128, scaling=mrope.YaRN(2, 512)), None),
        (Spec.pattern(8, "thw-"), None),
        (Spec.plain(2), None),
    ],
)
def test_the_base_is_given_only_where_the_frequencies_are_its_powers(spec, base):
    assert mrope.spectrum(spec).base == base


def test_a_scaling_that_depends_on_length():
    spec = Spec.plain(4, base=100, scaling=mrope.LongRoPE([1, 1], [1, 8], 512))
    assert mrope.spectrum(spec).bands[0].longest == pytest.approx(math.tau * 10)
    assert "longer than 512 steps" in mrope.spectrum(spec).notes[-1]
    assert mrope.spectrum(spec, length=513).bands[0].longest == pytest.approx(math.tau * 80)


def test_compare_is_against_the_first():
    same, other, again = mrope.compare(["qwen2.5-vl", "qwen3-vl", "qwen2.5-vl"]).differences
    assert same == again == []
    assert other[:3] == [
        "text: the allocation is interleaved, not chunked",
        "text: the base is 5,000,000, not 1,000,000",
        "text: 43 of 64 pairs read another axis",
    ]
    assert any("'timestamps', not 'seconds'" in line for line in other)
    assert mrope.compare(["qwen2-vl", "qwen2.5-vl"], vision=True).differences == [[], []]


@pytest.mark.parametrize("models", ["qwen3-vl", ["qwen3-vl"], ["qwen3-vl"] * 9])
def test_compare_takes_two_to_eight(models):
    with pytest.raises(ValueError, match=r"must be a list|2 to 8 models"):
        mrope.compare(models)


def test_the_worked_example():
    shown = mrope.explain()
    assert [round(value, 4) for value in shown.result] == [0.5403, 0.8415, 1.9514, 1.0917, -0.0065, 3.0]
    assert [round(pair.period, 2) for pair in shown.turns] == [6.28, 135.37, 2916.40]


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
def test_explain_agrees_with_a_port(pairing):
    spec = Spec.pattern(
        16, "thwwht", base=50, pairing=pairing, rotary_dim=12, scaling=mrope.YaRN(1, 9, amplitude=2)
    )
    x = torch.arange(16.0) - 5
    rotate = port("thwwht", 50, adjacent=pairing == "adjacent", amplitude=2)
    expected = rotate(x.view(1, 1, 1, 16), torch.tensor([5, 9, 12]).view(3, 1, 1))
    shown = mrope.explain(spec, x.tolist(), [5, 9, 12])
    torch.testing.assert_close(torch.tensor(shown.result), expected.flatten())
    assert [round(pair.angle / pair.frequency) for pair in shown.turns] == [5, 9, 12, 12, 9, 5]


def test_explain_follows_the_head():
    pairs = [
        mrope.explain(Spec.by_head(2, "thw-"), position=[5, 9, 12], head=head).turns[0] for head in range(4)
    ]
    assert [pair.angle for pair in pairs] == [5, 9, 12, 0]
    assert pairs[3].period is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vector": [1, 2, 3]}, "even count of numbers"),
        ({"vector": [1, math.nan]}, "finite"),
        ({"model": "qwen3-vl", "vector": [1, 2]}, "vector must hold 128 numbers; got 2"),
        ({"position": [1, 2]}, "one number, or three"),
        ({"position": [-1e300]}, r"within 2\^53"),
        ({"head": 1}, "head must be"),
    ],
)
def test_explain_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        mrope.explain(**arguments)
