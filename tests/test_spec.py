import dataclasses
import itertools
import json
import math
import pickle

import numpy as np
import pytest

from mrope.spec import Dynamic, Linear, Llama3, LongRoPE, Proportional, Spec, YaRN


def letters(spec):
    return "".join("thw"[axis] for axis in spec.axes)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (Spec.plain(8), "tttt"),
        (Spec.chunked(128, (16, 24, 24)), "t" * 16 + "h" * 24 + "w" * 24),
        (Spec.chunked(12, (1, 2, 3), order="hwt"), "hhwwwt"),
        (Spec.interleaved(128, (24, 20, 20)), "thw" * 20 + "tttt"),
        (Spec.interleaved(256, (11, 11, 10), rotary_dim=64), "thw" * 10 + "th"),
        (Spec.interleaved(20, (6, 1, 3)), "thwttwttwt"),
        (Spec.cyclic(12), "thwthw"),
        (Spec.shared(12), "thwthw"),
        (Spec.axial(8), "hhww"),
        (Spec.axial(12, order="thw"), "tthhww"),
        (Spec.axial(128, sections=(22, 21, 21)), "t" * 22 + "h" * 21 + "w" * 21),
        (Spec.pattern(128, "tthwhwhw"), "tthwhwhw" * 8),
        (Spec.pattern(8, "wh--"), "whhh"),
    ],
)
def test_allocations(spec, expected):
    assert letters(spec) == expected


def test_frequency_tables():
    assert Spec.cyclic(6, base=1000).frequencies == pytest.approx([1, 0.1, 0.01])
    assert Spec.shared(12, base=100).frequencies == pytest.approx([1, 1, 1, 0.1, 0.1, 0.1])
    assert Spec.axial(8, base=100).frequencies == pytest.approx([1, 0.1, 1, 0.1])
    partial = Spec.interleaved(256, (11, 11, 10), base=1e7, rotary_dim=64)
    assert partial.frequencies[1] == pytest.approx(0.6043, abs=5e-5)


def test_yarn_slows_only_the_slow_pairs():
    plain, scaled = Spec.plain(128, base=5e6), Spec.plain(128, base=5e6, scaling=YaRN(3, 256_000))
    ratios = np.divide(plain.frequencies, scaled.frequencies)
    assert ratios[:30] == pytest.approx(1)
    assert ratios[45:] == pytest.approx(3)
    assert (np.diff(ratios[29:46]) > 0).all()
    assert scaled.amplitude == pytest.approx(1.10986, abs=5e-6)


def test_unrotated_pairs_keep_their_place_in_the_table():
    spec = Spec.pattern(8, "h-w-", base=10_000)
    assert spec.frequencies == pytest.approx([1, 0, 0.01, 0])
    assert spec.axes_read == "hw"


def test_axial_sections_each_span_a_table():
    assert Spec.axial(12, sections=(1, 2, 3), order="wth", base=64).frequencies == pytest.approx(
        [1, 1 / 4, 1 / 16, 1, 1, 1 / 8]
    )


@pytest.mark.parametrize(
    ("scaling", "length", "expected"),
    [
        (Linear(4), 1, [0.25, 0.025, 0.0025, 0.00025]),
        (Proportional(0.5, 2), 1, [0.5, 0.05, 0, 0]),
        # 15.9, 1.59, 0.159 and 0.0159 rotations in 100 steps
        (Llama3(8, 100), 1, [1, 0.1 * (1 - 7 / 8 * (4 - 10 / math.tau) / 3), 0.01 / 8, 0.001 / 8]),
        (Dynamic(7, 100), 100, [1, 0.1, 0.01, 0.001]),
        (Dynamic(7, 100), 200, [1, 0.1 / 2, 0.01 / 4, 0.001 / 8]),
        (LongRoPE([1, 1, 2, 2], [1, 4, 5, 10], 100), 100, [1, 0.1, 0.005, 0.0005]),
        (LongRoPE([1, 1, 2, 2], [1, 4, 5, 10], 100), 101, [1, 0.025, 0.002, 0.0001]),
    ],
)
def test_scalings(scaling, length, expected):
    assert Spec.plain(8, scaling=scaling).at_length(length).frequencies == pytest.approx(expected)


@pytest.mark.parametrize(
    ("other", "facts"),
    [
        (Spec.chunked(128, (24, 20, 20)), []),
        (Spec.interleaved(128, (24, 20, 20)), ["43 of 64"]),
        (Spec.chunked(128, (24, 20, 20), pairing="adjacent", scaling=Linear(2)), ["'adjacent'", "0.5 times"]),
        (Spec.pattern(128, "t" * 24 + "h" * 20 + "-" * 20), ["20 of 64"]),
        (Spec.by_head(128, "thww"), ["thww"]),
        (Spec.plain(128, rotary_dim=64), ["64 channels"]),
        (Spec.chunked(128, (24, 20, 20), scaling=Dynamic(2, 4096)), ["4,096"]),
    ],
)
def test_differences(other, facts):
    for line, fact in zip(Spec.chunked(128, (24, 20, 20)).differences(other), facts, strict=True):
        assert fact in line


def test_every_field_survives_json():
    spec = Spec.by_head(8, "thw-", pairing="adjacent", scaling=LongRoPE([1, 2, 3, 4], [5, 6, 7, 8], 9, 1.5))
    assert Spec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec


def test_a_spec_is_a_value():
    spec = Spec.interleaved(np.int64(12), np.array([2, 2, 2]))
    assert {spec, Spec.cyclic(12), pickle.loads(pickle.dumps(spec))} == {spec}
    assert spec != Spec.cyclic(12, pairing="adjacent")
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.head_dim = 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Spec.chunked(128, (16, 24, 20)), "60 pairs given, 64 needed"),
        (lambda: Spec.interleaved(128, (16, 24, 24)), r"h at most 21 and w at most 21, as in \(22, 21, 21\)"),
        (lambda: Spec.cyclic(128), "divide by 6.*rotary_dim=126"),
        (lambda: Spec.shared(4), "a width of 6"),
        (lambda: Spec.axial(70), "divide by 4.*rotary_dim=68"),
        (lambda: Spec.plain(7), "head_dim must be even"),
        (lambda: Spec.plain(2**40), "head_dim must be an integer from 2 to 2048"),
        (lambda: Spec.plain(8.0), "head_dim must be an integer"),
        (lambda: Spec.plain(8, rotary_dim=10), "rotary_dim must be an integer from 2 to 8"),
        (lambda: Spec.plain(8, base=1), "base must be above 1"),
        (lambda: Spec.plain(8, base=10**400), "base must be a finite number"),
        (lambda: Spec.plain(8, pairing="interleaved"), "'half' or 'adjacent'"),
        (lambda: Spec.plain(8, scaling="yarn"), "mrope.YaRN"),
        (lambda: Spec.chunked(8, (2, 2)), "sections must hold 3 numbers; got 2"),
        (lambda: Spec.chunked(8, itertools.count()), "sections must hold 3 numbers; got more"),
        (lambda: Spec.chunked(8, (5, -1, 0)), "each of sections"),
        (lambda: Spec.chunked(8, (2, 1, 1), order="tth"), "order must name each"),
        (lambda: Spec(4, (0, 3), (1, 1)), "each of axes"),
        (lambda: Spec(4, (0, 1), (1, math.nan)), "each of frequencies"),
        (lambda: Spec(4, (0, 1, 2), (1, 1, 1)), "axes must hold 1 to 2"),
        (lambda: Spec.plain(8, theta=5), "options must be among.*got theta"),
        (lambda: Spec.pattern(8, "txw"), "pattern must be a string"),
        (lambda: Spec.pattern(16, "thw"), "divide by 6.*rotary_dim=12"),
        (lambda: Spec.axial(8, sections=(0, 2, 2), order="hw"), "order must name each"),
        (lambda: Spec.by_head(8, "tht"), "keep equal letters together"),
        (lambda: Spec.by_head(8, "--"), "must name an axis"),
        (lambda: Spec.by_head(8, ""), "head_axes must be a string"),
        (lambda: Spec.plain(8, scaling=LongRoPE([1], [1], 9)), "one for each pair, must hold 4"),
        (lambda: Spec.from_dict({"head_dim": 8}), "must have the keys"),
        (lambda: LongRoPE([1, 2], [1], 9), "long_factors must hold 2"),
        (lambda: Llama3(8, 100, 4, 4), "high_turns must be above 4"),
        (lambda: Proportional(1.5), "share must be from 0 to 1"),
        (lambda: YaRN(0.5, 100), "factor must be at least 1"),
        (lambda: YaRN(2, 100, beta_fast=0.5), "beta_fast must be at least"),
    ],
)
def test_errors_say_what_would_work(make, message):
    with pytest.raises(ValueError, match=message):
        make()
