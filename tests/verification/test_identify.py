import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mrope
from mrope import Spec
from tests.verification.ports import CHUNKED, INTERLEAVED, correct, port, table


def letters(spec):
    return "".join("thw"[axis] for axis in spec.axes)


@settings(max_examples=40)
@given(
    axes=st.text("thw", min_size=2, max_size=40),
    spare=st.integers(0, 12),
    base=st.floats(10, 1e8),
    adjacent=st.booleans(),
    amplitude=st.floats(0.5, 2),
)
def test_any_rotation_is_recovered(axes, spare, base, adjacent, amplitude):
    spec = mrope.identify(port(axes, base, adjacent=adjacent, amplitude=amplitude), 2 * (len(axes) + spare))
    assert (letters(spec), spec.pairing) == (axes, "adjacent" if adjacent else "half")
    assert spec.head_dim == 2 * (len(axes) + spare)
    np.testing.assert_allclose(spec.frequencies, table(base, len(axes)), rtol=1e-6)
    assert spec.amplitude == pytest.approx(amplitude, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_outputs_still_give_the_frequencies(dtype):
    spec = mrope.identify(correct, head_dim=128, dtype=dtype)
    assert letters(spec) == INTERLEAVED
    np.testing.assert_allclose(spec.frequencies[:16], table(5e6)[:16], rtol=2e-5)
    np.testing.assert_allclose(spec.frequencies, table(5e6), rtol=2**-7)


QWEN3_VL = mrope.load("qwen3-vl")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "scaling",
    [
        None,
        mrope.Linear(2.5),
        mrope.YaRN(4, 2048),
        mrope.YaRN(4, 32_768, amplitude=1.25),
        mrope.YaRN(3, 256_000),
        mrope.Llama3(8, 8192),
    ],
    ids=str,
)
@pytest.mark.parametrize("variant", ["interleaved", "hope"])
def test_our_own_rope_comes_back_exactly(variant, scaling, dtype):
    spec = QWEN3_VL.variant(variant).scaled(scaling).text
    found = mrope.identify(lambda x, ids: mrope.Rope(spec)(x, x, ids)[0], 128, dtype=dtype)
    assert found.origin.base == 5e6
    assert type(found.origin.scaling) is type(scaling)
    if dtype == torch.float32 or not scaling:
        assert spec.differences(found) == []


def test_the_base_of_a_port_is_recovered_and_a_near_miss_is_not_rounded_away():
    assert mrope.identify(correct, 128) == QWEN3_VL.text
    assert mrope.identify(port(base=5.001e6), 128).origin.base == 5.001e6
    one_off = table(5e6) * (1 + 1e-5 * (torch.arange(64) == 7))
    found = mrope.identify(port(frequencies=one_off), 128)
    assert found.origin is None
    np.testing.assert_allclose(found.frequencies, one_off, rtol=1e-6)


def test_pairs_that_never_rotate():
    frequencies = table(1e4, 8) * torch.tensor([0, 1, 1, 0, 1, 1, 0, 0])
    spec = mrope.identify(port("thwthwth", frequencies=frequencies), 16)
    assert "axes=-hw-hw--" in repr(spec)


def test_whole_heads():
    def by_head(x, ids):
        heads = [port(axis * 8, 100)(x[:, :, [head]], ids) for head, axis in enumerate("wtth")]
        return torch.cat([*heads, x[:, :, 4:]], dim=2)

    assert mrope.identify(by_head, 16, heads=5).head_axes == "wtth-"


def test_the_function_may_work_in_place_and_return_numpy():
    def in_place(x, ids):
        x.copy_(port(CHUNKED)(x, ids))
        ids.zero_()
        return x.numpy()

    assert letters(mrope.identify(in_place, 128)) == CHUNKED


def with_tables(layout, sign=-1):
    """The textbook form, whose cos and sin are laid out by `layout`."""

    def rotate(x, ids):
        angles = layout(ids[0, ..., None, None] * table(1e4))
        return x * angles.cos() + torch.cat([sign * x[..., 64:], x[..., :64]], -1) * angles.sin()

    return rotate


def only_head_0(x, ids):
    return torch.cat([correct(x[:, :, :1], ids), x[:, :, 1:]], dim=2)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, ids: x, "no channel rotates"),
        (lambda x, ids: x * 0, "no channel rotates"),
        (lambda x, ids: x + ids[0, ..., None, None].cos(), "fits neither"),
        (lambda x, ids: correct(x, ids) / ids[0, ..., None, None], "NaN or infinite"),
        (lambda x, ids: correct(x, ids).tanh(), "times as long"),
        (lambda x, ids: correct(x, ids).roll(1, 2), "times as long"),
        (lambda x, ids: correct(x / x.norm(dim=-1, keepdim=True).clamp(min=1), ids), "a norm inside"),
        (with_tables(lambda angles: angles.repeat_interleave(2, -1)), "the other pairing"),
        (with_tables(lambda angles: angles.tile(2), sign=1), "missing minus sign"),
        (port(on_ids=lambda ids: ids + 1), "at position 0 a pair rotates by 1 radians"),
        (port(on_ids=lambda ids: torch.arange(ids.shape[2]).expand_as(ids)), "each token's index"),
        (port(on_ids=lambda ids: ids.sum(0).expand_as(ids)), "t, h and w at once"),
        (port(on_ids=lambda ids: ids**2), "not its position times one frequency"),
        (lambda x, ids: port("thw" * 8)(x.flip(-1), ids).flip(-1), "channel 80 rotates into channel 104"),
        (lambda x, ids: 2 * port("thw" * 8)(x, ids), "channels from 48 on"),
        (only_head_0, "heads rotate differently"),
    ],
)
def test_what_is_no_rotation_is_called_so(fn, reason):
    with pytest.raises(mrope.NotARotation, match=reason):
        mrope.identify(fn, 128)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": "rotate"}, "fn must be a function"),
        ({"fn": lambda x: x}, r"failed on x of shape \[1, \d+, 2, 128\].*TypeError"),
        ({"fn": lambda x, ids: (x, x)}, "one tensor or NumPy array; got tuple"),
        ({"fn": lambda x, ids: x.transpose(1, 2)}, "in the shape of x"),
        ({"fn": lambda x, ids: x.long()}, "must hold floats"),
        ({"head_dim": 127}, "head_dim must be even"),
        ({"head_dim": 4096}, "head_dim must be an integer from 2 to 2048"),
        ({"heads": 10**6}, "heads must be an integer from 1 to"),
        ({"max_position": 2**24}, "max_position must be an integer from 255 to 16777215"),
        ({"dtype": "float32"}, "dtype must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message) as raised:
        mrope.identify(**{"fn": correct, "head_dim": 128, **arguments})
    assert not isinstance(raised.value, mrope.NotARotation)


def test_max_position_is_respected():
    seen = []
    spec = mrope.identify(lambda x, ids: seen.append(ids) or correct(x, ids), 128, max_position=4095)
    assert [(ids.min(), ids.max()) for ids in seen] == [(0, 4095)]
    assert spec.axes == Spec.interleaved(128, (24, 20, 20)).axes
