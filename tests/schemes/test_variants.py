"""The published variants, the tables of diffusion models, and differences between schemes."""

from dataclasses import replace

import pytest
import torch

import mrope
from mrope import Dynamic, Layout, Scheme, Spec, Video
from mrope.schemes.variants import VARIANTS

QWEN2, QWEN3 = mrope.load("qwen2-vl"), mrope.load("qwen3-vl")
CHUNKED = "t" * 16 + "h" * 24 + "w" * 24
# Two text tokens, a video of 2 x 2 x 3 tokens, two text tokens.
BATCH = {"mm_token_type_ids": [0, 0, *[2] * 12, 0, 0], "video_grid_thw": [[2, 4, 6]]}


def frames(times, rows, columns):
    """Tokens from each frame's time, rows and columns."""
    return [(t, h, w) for t, hs, ws in zip(times, rows, columns, strict=True) for h in hs for w in ws]


def like_text(positions):
    return [(position,) * 3 for position in positions]


GRID = ([(2, 3)] * 2, [(2, 3, 4)] * 2)
RESET = frames((2, 3), [(0, 1)] * 2, [(0, 1, 2)] * 2)
RING = [
    *[(2, 9.071, -5.071), (9.527, 0.975, -4.503), (7.832, -5.865, 4.033)],
    *[(-6.165, 6.082, 6.082), (-6.100, 5.163, 6.938), (-5.908, 4.193, 7.715)],
]


@pytest.mark.parametrize(
    ("name", "settings", "video", "resumes"),
    [
        ("vanilla", {}, like_text(range(2, 14)), 14),
        ("v2pe", {"span": 16}, like_text((7 + 4 * k) / 3 for k in range(12)), 18),
        ("v2pe", {}, like_text(1 + k / 16 for k in range(1, 13)), 3),
        ("mrope", {}, frames((2, 3), *GRID), 5),
        ("mrope", {"time_step": 2}, frames((2, 4), *GRID), 5),
        ("MRoPE-I", {}, RESET, 5),
        ("mhrope", {"kv_heads": 8}, RESET, 5),
        ("omnirope", {}, RESET, 5),
        ("videorope", {}, frames((2, 4), [(2, 3), (4, 5)], [(1, 2, 3), (3, 4, 5)]), 5),
        (
            "hope",
            {"time_step": 0.5},
            frames((2, 2.5), [(2, 3), (2.5, 3.5)], [(1, 2, 3), (1.5, 2.5, 3.5)]),
            3.5,
        ),
        ("mmrope", {}, frames((2, 3), *GRID), 5),
        ("mmrope", {"scales": (4, 8, 8)}, frames((2, 6), [(2, 10)] * 2, [(2, 10, 18)] * 2), 19),
        ("circlerope", {}, RING + [(t + 1, h + 1, w + 1) for t, h, w in RING], 11.527),
    ],
)
def test_worked_examples(name, settings, video, resumes):
    positions = QWEN2.variant(name, **settings).positions(BATCH)
    expected = like_text([0, 1]) + video + like_text([resumes, resumes + 1])
    digits = 5e-4 if name == "circlerope" else 1e-12  # The ring is published to three decimals.
    assert positions.ids[:, 0].T.flatten().tolist() == pytest.approx(sum(expected, ()), abs=digits)
    assert positions.next.item() == pytest.approx(resumes + 2, abs=digits)
    assert positions.ids.is_floating_point() == (name in ("v2pe", "hope", "circlerope"))


@pytest.mark.parametrize(("name", "times", "resumes"), [("omnirope", [2, 7], 10), ("videorope", [2, 5], 6)])
def test_timestamped_frames_are_placed_one_by_one(name, times, resumes):
    kinds = [0, 0, *[2] * 6, 0, 0, *[2] * 6, 0, 0]
    ids = QWEN3.variant(name).positions(BATCH | {"mm_token_type_ids": kinds}).ids
    assert ids[0, 0, [2, 10, 16]].tolist() == [*times, resumes]


@pytest.mark.parametrize(
    ("name", "letters"),
    [
        ("vanilla", "t"),
        ("v2pe", "t"),
        ("mrope", CHUNKED),
        ("circlerope", CHUNKED),
        ("omnirope", CHUNKED),
        ("mrope-i", "thw" * 20 + "tttt"),
        ("videorope", "hw" * 24 + "t" * 16),
        ("hope", "hw" * 24 + "-" * 16),
        ("mmrope", "tthwhwhw"),
    ],
)
def test_allocations_are_the_official_ones_on_the_models_own_table(name, letters):
    table = {"base": 3e5, "pairing": "adjacent", "rotary_dim": 128, "scaling": Dynamic(2, 4096)}
    variant = QWEN3.replace(text=Spec.plain(256, **table)).variant(name)
    assert variant.text == Spec.pattern(256, letters, **table)
    assert (variant.vision, variant.rule) == (QWEN3.vision, QWEN3.rule)


@pytest.mark.parametrize(("heads", "letters"), [(8, "tthhhwww"), (4, "thw-"), (3, "thw"), (10, "tthhhwww--")])
def test_mhrope_shares_out_whole_heads(heads, letters):
    assert QWEN3.variant("mhrope", kv_heads=heads).text == Spec.by_head(128, letters, base=5e6)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in ("vanilla", "v2pe", "mhrope")])
def test_any_width_keeps_all_the_axes(name):
    for pairs in range(4, 70):
        text = QWEN3.replace(text=Spec.plain(2 * pairs)).variant(name).text
        assert (text.rotary_dim, text.axes_read) == (2 * pairs, "hw" if name == "hope" else "thw")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: QWEN3.variant("grape"), "name must be one of vanilla, .*got 'grape'"),
        (lambda: QWEN3.variant("chunked", time_step=1), "takes the setting sections; got time_step"),
        (lambda: QWEN3.variant("interleaved", sections=(16, 24, 24)), "cannot be interleaved"),
        (lambda: mrope.load("qwen3").variant("interleaved"), "text alone"),
        (lambda: mrope.load("wan").variant("hope"), "text alone"),
        (lambda: QWEN3.variant("mhrope"), "kv_heads.* from 3 to .*got None"),
        (lambda: QWEN3.variant("mhrope", kv_heads=2), "kv_heads.*got 2"),
        (lambda: QWEN3.variant("hope", delta=2), r"settings \['time_step'\]; got delta"),
        (lambda: QWEN3.variant("v2pe", step=1, span=2), "one of step and span"),
        (lambda: QWEN3.variant("hope").variant("mrope"), "16 unrotated pairs"),
        (lambda: QWEN3.replace(text=Spec.plain(6)).variant("mrope"), "at least 4 pairs; got 3"),
        (lambda: mrope.load("qwen3").variant("hope"), "text alone"),
        (lambda: mrope.load("qwen3").replace(layout=Layout.flat()), "text alone"),
        (lambda: QWEN3.replace(layout="reset"), "layout must be a Layout"),
        (lambda: QWEN3.replace(spec=None), "parts are text, vision, rule, layout; got spec"),
        (lambda: QWEN3.differences("qwen2-vl"), "other must be a Scheme"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("preset", "channels", "base"),
    [("wan", (44, 42, 42), 1e4), ("flux", (16, 56, 56), 1e4), ("hunyuan-video", (16, 56, 56), 256)],
)
def test_diffusion_tables_equal_complex_multiplication(preset, channels, base):
    cells = torch.cartesian_prod(*map(torch.arange, (3, 4, 5))).double()
    tables = [base ** (-torch.arange(0, width, 2).double() / width) for width in channels]
    angles = torch.cat([cells[:, [axis]] * table for axis, table in enumerate(tables)], dim=1)
    q = torch.randn(1, 60, 2, 128, generator=torch.Generator().manual_seed(0))
    expected = torch.view_as_complex(q.double().unflatten(3, (64, 2))) * torch.exp(1j * angles)[:, None]
    rotated, _ = mrope.Rope(mrope.load(preset).text)(q, q, mrope.place([Video(3, 4, 5)]).ids)
    torch.testing.assert_close(rotated, torch.view_as_real(expected).flatten(3).float())


@pytest.mark.parametrize(
    ("other", "parts"),
    [
        (mrope.load("qwen3-vl"), []),
        (QWEN3.variant("chunked"), ["text"]),
        (QWEN3.replace(layout=Layout.diagonal(time_step=2)), ["layout"]),
        (QWEN3.replace(rule=replace(QWEN3.rule, video_time="frames", merge_size=4)), ["rule", "rule"]),
        (Scheme(QWEN3.text, Spec.axial(72, order="wh")), ["vision", "rule"]),
    ],
)
def test_each_difference_names_its_part(other, parts):
    for lines in (QWEN3.differences(other), other.differences(QWEN3)):
        assert [line.split(":")[0] for line in lines] == parts


@pytest.mark.parametrize(
    ("preset", "name", "expected"),
    [
        ("qwen2-vl", "interleaved", Spec.interleaved(128, (24, 20, 20), base=1e6)),
        ("qwen3-vl", "chunked", Spec.chunked(128, (16, 24, 24), base=5e6)),
        ("glm-4.1v", "interleaved", Spec.interleaved(128, (12, 10, 10), rotary_dim=64, pairing="adjacent")),
        ("qwen3.5", "Chunked", Spec.chunked(256, (8, 12, 12), rotary_dim=64, base=1e7)),
    ],
)
def test_an_allocation_alone_has_the_published_sections(preset, name, expected):
    model = mrope.load(preset).replace(layout=Layout.reset())
    assert model.variant(name) == model.replace(text=expected)


@pytest.mark.parametrize("name", ["chunked", "interleaved"])
def test_an_allocation_leaves_a_model_that_has_it_alone(name):
    allocate = getattr(Spec, name)
    for scaling in (None, mrope.Proportional(0.8)):
        model = QWEN3.replace(text=allocate(64, (11, 11, 10), scaling=scaling))
        assert model.variant(name) == model
    model = QWEN3.replace(text=allocate(64, (11, 11, 10)))
    assert model.variant(name, sections=(20, 7, 5)).text == allocate(64, (20, 7, 5))


@pytest.mark.parametrize("name", ["chunked", "interleaved"])
def test_an_allocation_replaces_any_other_at_any_width(name):
    for pairs in range(4, 70):
        for text in (Spec.plain(2 * pairs), Spec.by_head(2 * pairs, "thw")):
            changed = QWEN3.replace(text=text).variant(name).text
            assert changed.axes_read == "thw"
            assert changed == getattr(Spec, name)(2 * pairs, [changed.axes.count(axis) for axis in range(3)])
