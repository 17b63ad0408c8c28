"""What every backend must compute. The `device` fixture runs each test on each of them."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mrope import QKNorm, Rope, Spec, YaRN
from mrope.spec import Dynamic, LongRoPE
from tests.rotary.oracle import (
    DTYPES,
    QWEN3_VL,
    SMALL,
    assert_rounded_once,
    check_both_passes,
    exact,
    exact_pair,
    make,
    make_norm,
)

COMMON = {
    "qwen3-vl": QWEN3_VL,
    "vision-72": Spec.axial(72),
    "adjacent-partial": Spec.chunked(128, (8, 12, 12), pairing="adjacent", rotary_dim=64),
}
OTHER = {
    "quarter-of-256": Spec.interleaved(256, (11, 11, 10), base=1e7, rotary_dim=64),
    "odd-pairs-and-rest": Spec.cyclic(22, rotary_dim=18),
    "shared-adjacent": Spec.shared(42, pairing="adjacent"),
    "longrope": Spec.interleaved(16, (4, 2, 2), scaling=LongRoPE(range(1, 9), range(3, 19, 2), 700, 1.25)),
    "one-pair": Spec.plain(2),
    "wide": Spec.plain(600, rotary_dim=520),
}
# With a norm, these would repeat a width or a table from above.
BARE = {
    "plain-64": Spec.plain(64),
    "vision-80": Spec.axial(80),
    "slow-time-yarn": Spec.chunked(128, (16, 24, 24), order="hwt", scaling=YaRN(4, 512)),
    "unrotated-pairs": Spec.pattern(16, "hwhw-t--"),
    "dynamic": Spec.interleaved(16, (4, 2, 2), scaling=Dynamic(4, 700)),
}
with_and_without_norm = pytest.mark.parametrize("normed", [False, True], ids=["bare", "normed"])


# float16 only converts differently from float32, so one width is enough for its norm.
@pytest.mark.parametrize(
    ("name", "dtype", "normed"),
    [*product(COMMON, DTYPES, [False]), *product(COMMON, DTYPES[:2], [True]), ("qwen3-vl", torch.half, True)],
    ids=str,
)
def test_common_shapes_in_each_dtype(device, name, dtype, normed):
    spec = COMMON[name]
    norm = make_norm(spec, device, dtype) if normed else None
    check_both_passes(Rope(spec), spec, *make(spec, device, dtype), norm)


@pytest.mark.parametrize(("name", "normed"), [*product(OTHER | BARE, [False]), *product(OTHER, [True])])
def test_other_widths_and_allocations(device, name, normed):
    spec = (OTHER | BARE)[name]
    norm = make_norm(spec, device, eps=0.5, offset=1.0) if normed else None
    check_both_passes(Rope(spec), spec, *make(spec, device, heads=(3, 1)), norm)


@with_and_without_norm
@pytest.mark.parametrize(
    ("head_axes", "group", "heads_first"),
    [("tthhhwww", 4, True), ("w-tth", 3, False), ("hw", 1, True), ("h", 2, False)],
)
def test_whole_heads_for_each_axis(device, head_axes, group, heads_first, normed):
    spec = Spec.by_head(16, head_axes)

    def rotate(q, k, ids, norm):
        if not heads_first:
            return Rope(spec)(q, k, ids, norm)
        given = [x.transpose(1, 2).contiguous() for x in (q, k)]
        return [x.transpose(1, 2) for x in Rope(spec)(*given, ids, norm, heads_first=True)]

    q, k, ids = make(spec, device, heads=(group * len(head_axes), len(head_axes)))
    check_both_passes(rotate, spec, q, k, ids, make_norm(spec, device) if normed else None)
    assert_rounded_once([Rope(spec).shift(k, ids)], [exact(spec, k, ids)])


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_a_long_call_leaves_no_trace_in_a_short_one(device, name):
    spec = (OTHER | BARE)[name]
    rope, (q, k, ids) = Rope(spec), make(spec, device)
    for last in (699, 700, 100_000, 800, 699):
        reaching = ids.clamp(max=last)
        reaching[1, 0, 0] = last
        assert_rounded_once(rope(q, k, reaching), exact_pair(spec.at_length(last + 1), q, k, reaching))
    assert rope(q[:, :0], k[:, :0], ids[..., :0])[0].shape == (2, 0, 4, 16)


@pytest.mark.parametrize(
    "spec",
    [
        Spec.cyclic(190, rotary_dim=108),
        Spec.cyclic(90, rotary_dim=42, pairing="adjacent"),
        Spec.by_head(80, "hw"),
    ],
    ids=["ragged", "ragged-adjacent", "by-head"],
)
def test_bfloat16_at_widths_that_fill_no_whole_vector(device, spec):
    check_both_passes(Rope(spec), spec, *make(spec, device, torch.bfloat16), make_norm(spec, device))


@pytest.mark.parametrize(
    "spec", [Spec.axial(80, pairing="adjacent"), Spec.by_head(72, "hw")], ids=["adjacent", "by-head"]
)
def test_heads_that_a_gpu_cuts_into_parts(device, spec):
    check_both_passes(Rope(spec), spec, *make(spec, device, tokens=(3, 47)))


def test_float32_weights_beside_bfloat16_activations(device):
    check_both_passes(Rope(SMALL), SMALL, *make(SMALL, device, torch.bfloat16), make_norm(SMALL, device))


def test_enough_tokens_to_split_the_work(device):
    inputs = make(QWEN3_VL, device, tokens=(3, 1201 if device.type == "cuda" else 43))
    check_both_passes(Rope(QWEN3_VL), QWEN3_VL, *inputs, make_norm(QWEN3_VL, device))


def test_weight_gradients_repeat_bit_for_bit(device):
    q, k, ids = make(QWEN3_VL, device, tokens=(1, 5000 if device.type == "cuda" else 40))
    norm = make_norm(QWEN3_VL, device)
    weights = [weight.requires_grad_() for weight in norm[:2]]
    first, *others = (torch.autograd.grad(Rope(QWEN3_VL)(q, k, ids, norm), weights, (q, k)) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_worked_example(device):
    spec = Spec.plain(6, pairing="adjacent")
    x = torch.tensor([[1.0, 0, 2, 1, 0, 3]], device=device)
    q, _ = Rope(spec)(x, x, torch.tensor([[1]], device=device))
    assert q[0].tolist() == pytest.approx([0.5403, 0.8415, 1.9514, 1.0917, -0.0065, 3.0], abs=5e-5)
    assert [math.tau / f for f in spec.frequencies] == pytest.approx([6.28, 135.37, 2916.40], abs=5e-3)


@pytest.mark.parametrize(
    ("pairing", "expected"), [("half", [0.5403, 0, 0.8415, 0]), ("adjacent", [0.5403, 0.8415, 0, 0])]
)
def test_pairing(device, pairing, expected):
    x = torch.tensor([[1.0, 0, 0, 0]], device=device)
    q, _ = Rope(Spec.plain(4, pairing=pairing))(x, x, torch.tensor([[1]], device=device))
    assert q[0].tolist() == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    ("allocate", "read"),
    [(Spec.chunked, [1, 1, 1, 1, 2, 2, 3, 3]), (Spec.interleaved, [1, 2, 3, 1, 2, 3, 1, 1])],
)
def test_each_pair_reads_its_axis(device, allocate, read):
    x = torch.tensor([[1.0] * 8 + [0.0] * 8], device=device)
    q, _ = Rope(allocate(16, (4, 2, 2)))(x, x, torch.tensor([[1], [2], [3]], device=device))
    steps = torch.atan2(q[0, 8:], q[0, :8]).cpu() * 10_000 ** (torch.arange(8) / 8)
    assert steps.tolist() == pytest.approx(read, rel=1e-5)


def test_no_axis_is_dropped_from_ids_cut_out_of_a_wider_buffer(device):
    buffer = torch.full((4, 9), 77, device=device)
    ids = buffer[1:, 1:7:2]
    ids.copy_(torch.tensor([[5, 5, 5], [5, 9, 5], [5, 5, 9]]))
    x = torch.randn(16, device=device).expand(3, 16)
    q, _ = Rope(SMALL)(x, x, ids)
    assert len(q.unique(dim=0)) == 3
    assert torch.equal(q, Rope(SMALL)(x, x, ids.contiguous())[0])


def test_channels_past_the_rotary_width_keep_their_bits(device):
    spec = OTHER["quarter-of-256"]
    q, k, ids = make(spec, device)
    assert torch.equal(Rope(spec)(q, k, ids)[0][..., 64:], q[..., 64:])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32, torch.float64], ids=str)
def test_cos_and_sin_at_far_negative_and_fractional_positions(device, dtype):
    ids = (torch.rand(3, 200, dtype=torch.float64) * 2 - 1) * 2 ** torch.linspace(0, 24, 200)
    ids[:, :3] = torch.tensor([2**24, -(2**24), 800_002])
    ids = ids.to(device, dtype)
    x = torch.tensor([1.0] * 64 + [0.0] * 64, device=device).expand(200, 1, 128)
    q, _ = Rope(QWEN3_VL)(x, x, ids)
    assert (q.cpu() - exact(QWEN3_VL, x, ids)).abs().max() < 1e-6


def test_no_cast_or_mode_rounds_the_angles(device):
    x = torch.tensor([[1.0, 0]], device=device)
    ids = torch.tensor([[2049]], device=device)
    expected, _ = Rope(Spec.plain(2))(x, x, ids)
    assert expected[0, 0].item() == pytest.approx(0.7766, abs=5e-5)
    with torch.device("meta"):
        rope = Rope(Spec.plain(2)).to(torch.bfloat16)
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(device.type, torch.bfloat16), torch.device("meta"):
            assert torch.equal(rope(x, x, ids)[0], expected)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    assert not rope.state_dict()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_stays_nan_and_spreads_no_further(device, dtype):
    q, k, ids = make(QWEN3_VL, device, dtype)
    ids = ids.float()
    q[0, 0, 0, 3] = ids[1, 1, 1] = math.nan
    norm = make_norm(QWEN3_VL, device)
    # This NaN has every bit set, so a careless rounding carries it over into zero.
    norm.k_weight.view(torch.int32)[5] = -1
    for each in (None, norm):
        for result, expected in zip(
            Rope(QWEN3_VL)(q, k, ids, each), exact_pair(QWEN3_VL, q, k, ids, each), strict=True
        ):
            assert torch.equal(result.isnan().cpu(), expected.isnan())


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_ties_round_to_even(device, dtype):
    spec = Spec(128, QWEN3_VL.axes, QWEN3_VL.frequencies, amplitude=1.5)
    q, k, ids = make(spec, device, dtype)
    assert torch.equal(Rope(spec)(q, k, ids * 0)[0], (q.float() * 1.5).to(dtype))


def test_shift_lands_where_a_fresh_rotation_does(device):
    spec = Spec.interleaved(16, (4, 2, 2), scaling=YaRN(8, 64))
    _, k, ids = make(spec, device)
    rope, offset = Rope(spec), -make(spec, device)[2]
    _, rotated = rope(k, k, ids)
    expected = exact(spec, k, ids + offset)
    assert_rounded_once([rope.shift(rotated, offset)], [expected])
    assert_rounded_once(
        [rope.shift(rotated.transpose(1, 2), offset, heads_first=True)], [expected.transpose(1, 2)]
    )
    assert_rounded_once([rope.shift(rotated[0].flatten(1), offset[:, 0])], [expected[0].flatten(1)])


@settings(max_examples=25)
@given(
    batch=st.integers(1, 4),
    seq=st.integers(1, 9),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2), (6, 6)]),
    order=st.permutations(range(3)),
    padding=st.integers(0, 3),
    normed=st.booleans(),
    shared_ids=st.booleans(),
)
def test_any_strides(device, batch, seq, heads, order, padding, normed, shared_ids):
    def scatter(x):
        buffer = x.new_empty([x.shape[axis] + padding for axis in (*order, 3)])
        view = buffer.permute(*(order.index(axis) for axis in range(3)), 3)
        return view[padding:, padding:, padding:, padding:].copy_(x)

    q, k, ids = make(SMALL, device, tokens=(batch, seq), heads=heads)
    norm = make_norm(SMALL, device) if normed else None
    check_both_passes(Rope(SMALL), SMALL, scatter(q), scatter(k), ids[:, :1] if shared_ids else ids, norm)


FORMS = {
    "heads-first-view": (lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2), True),
    "heads-first": (lambda x: x.transpose(1, 2).contiguous(), lambda x: x.transpose(1, 2), True),
    "flat": (lambda x: x[0], lambda x: x[None], False),
    "flat-heads-first": (lambda x: x[0].transpose(0, 1), lambda x: x.transpose(0, 1)[None], True),
    "flat-merged": (lambda x: x[0].flatten(1), lambda x: x.unflatten(1, (-1, 16))[None], False),
    "beside-a-gate": (lambda x: torch.cat((x, x * 7), -1)[..., :16], lambda x: x, False),
    "channels-apart": (lambda x: x.mT.contiguous().mT, lambda x: x, False),
    "negated-view": (lambda x: torch._neg_view(-x), lambda x: x, False),
}


@with_and_without_norm
@pytest.mark.parametrize("inplace", [False, True], ids=["new", "inplace"])
@pytest.mark.parametrize("form", FORMS)
def test_forms(device, form, inplace, normed):
    into, back, heads_first = FORMS[form]
    flat = form.startswith("flat")

    def rotate(q, k, ids, norm):
        given = into(q.clone()), into(k.clone())
        results = Rope(SMALL)(*given, ids[:, 0] if flat else ids, norm, heads_first, inplace)
        assert [result is x for result, x in zip(results, given, strict=True)] == [inplace] * 2
        return [back(x) for x in results]

    # Four heads and four tokens, so that no size gives an axis away.
    q, k, ids = make(SMALL, device, tokens=(1 if flat else 3, 4))
    norm = make_norm(SMALL, device) if normed else None
    assert_rounded_once(rotate(q, k, ids, norm), exact_pair(SMALL, q, k, ids, norm))
    check_both_passes(rotate, SMALL, q, k, ids, norm)


@with_and_without_norm
@pytest.mark.parametrize("name", ["qwen3-vl", "adjacent-partial"])
def test_views_of_packed_qkv_change_only_on_request(device, name, normed):
    spec = COMMON[name]
    qkv, _, ids = make(spec, device, heads=(6, 1))
    norm = make_norm(spec, device) if normed else None
    before = qkv.clone()
    q, k, v = qkv.split((4, 1, 1), dim=2)
    expected = exact_pair(spec, q, k, ids, norm)

    leaves = [x.detach().requires_grad_() for x in (q, k)]
    torch.autograd.backward(Rope(spec)(*leaves, ids, norm), (q, k))
    assert torch.equal(qkv, before)

    Rope(spec)(q, k, ids, norm, inplace=True)
    assert_rounded_once((q, k), expected)
    assert torch.equal(v, before[:, :, 5:])


@pytest.mark.parametrize(
    "far", [(2**31, 16, 16), (16, 2**30 + 16, 16), (16, 16, 2**31)], ids=["batch", "seq", "head"]
)
def test_offsets_past_32_bits(device, far):
    shape = [3 if stride == 2**30 + 16 else 2 if stride > 16 else 1 for stride in far]
    small, k, ids = make(SMALL, device, torch.bfloat16, tokens=tuple(shape[:2]), heads=(shape[2], 1))
    # Only the pages that are touched take up memory.
    q = torch.empty_strided(small.shape, (*far, 1), dtype=small.dtype, device=device).copy_(small)
    expected = exact_pair(SMALL, small, k, ids)
    assert_rounded_once(Rope(SMALL)(q, k, ids, inplace=True), expected)


@with_and_without_norm
@pytest.mark.parametrize(
    ("tokens", "heads"), [((0, 5), (4, 2)), ((2, 0), (4, 2)), ((2, 5), (4, 0)), ((2, 5), (0, 0))]
)
def test_empty_inputs(device, tokens, heads, normed):
    norm = make_norm(SMALL, device) if normed else None
    check_both_passes(Rope(SMALL), SMALL, *make(SMALL, device, tokens=tokens, heads=heads), norm)


def test_gradient_of_a_plain_sum(device):
    """Its upstream gradient is one number, expanded with strides of zero."""
    q, k, ids = make(SMALL, device)
    for norm in (None, make_norm(SMALL, device)):
        double = q.detach().cpu().double().requires_grad_()
        assert_rounded_once(
            torch.autograd.grad(Rope(SMALL)(q.requires_grad_(), k, ids, norm)[0].sum(), q),
            torch.autograd.grad(exact_pair(SMALL, double, k, ids, norm)[0].sum(), double),
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zero_eps_keeps_unused_rows_out_of_the_weight_gradient(device):
    norm = QKNorm(*make_norm(SMALL, device)[:2], eps=0)
    check_both_passes(Rope(SMALL), SMALL, *make(SMALL, device, tokens=(1, 3)), norm)
