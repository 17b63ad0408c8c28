"""`Scheme.scaled`, and the stock settings that stand for a scheme."""

import json
import random
from dataclasses import replace

import pytest
import torch

import mrope
from mrope import Dynamic, Layout, Linear, Llama3, LongRoPE, Proportional, Scheme, Spec, YaRN
from mrope.schemes import stock_settings
from tests.schemes.stock import (
    FAMILIES,
    POSITION,
    WITH_GRIDS,
    assert_same_angles,
    config_of,
    document_of,
    rotary_class,
    stock_model,
    tables_of,
)

ORIGINAL = "original_max_position_embeddings"
SHORT, LONG = [1 + pair / 50 for pair in range(64)], [1.0 + pair for pair in range(64)]
SCALINGS = [
    (None, {"rope_type": "default"}),
    (Linear(2.5), {"rope_type": "linear", "factor": 2.5}),
    (Dynamic(3, 128_000), {"rope_type": "dynamic", "factor": 3}),
    (YaRN(3, 256_000), {"rope_type": "yarn", "factor": 3, ORIGINAL: 256_000}),
    (
        YaRN(4, 512, beta_fast=16, beta_slow=2, truncate=False, amplitude=1.2),
        {"rope_type": "yarn", "factor": 4, ORIGINAL: 512, "beta_fast": 16, "beta_slow": 2}
        | {"truncate": False, "attention_factor": 1.2},
    ),
    (
        Llama3(8, 512, 2, 9),
        {"rope_type": "llama3", "factor": 8, ORIGINAL: 512, "low_freq_factor": 2, "high_freq_factor": 9},
    ),
    (
        LongRoPE(SHORT, LONG, 512, 1.3),
        {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG, ORIGINAL: 512}
        | {"attention_factor": 1.3, "factor": 1},
    ),
    (Proportional(1, 2), {"rope_type": "proportional", "partial_rotary_factor": 1, "factor": 2}),
]
QWEN3 = mrope.load("qwen3-vl")


def qwen3_vl(rope=()):
    return {"model_type": "qwen3_vl", "text_config": {"rope_parameters": {"rope_theta": 5e6, **dict(rope)}}}


def tables_alone(scheme):
    return scheme.replace(text=Spec.from_dict(scheme.text.to_dict()))


@pytest.mark.parametrize(("scaling", "rope"), SCALINGS)
def test_scaled_equals_a_config_with_the_scaling_written_in(scaling, rope):
    starts = [tables_alone(QWEN3), *(mrope.load(qwen3_vl(other)) for _, other in SCALINGS)]
    assert {start.scaled(scaling) for start in starts} == {mrope.load(qwen3_vl(rope))}


@pytest.mark.parametrize(
    "make",
    [
        lambda **table: Spec.pattern(16, "hwhwt---", pairing="adjacent", **table),
        lambda **table: Spec.chunked(256, (8, 12, 12), rotary_dim=64, **table),
        lambda **table: Spec.axial(128, sections=(22, 21, 21), **table),
        lambda **table: Spec.shared(48, **table),
        lambda **table: Spec.by_head(32, "thw-", **table),
    ],
)
def test_the_base_is_recovered_from_the_tables_of_any_allocation(make):
    chance = random.Random(0)
    for base in (100, 5e5, 1e8, 1234.5):
        start = tables_alone(Scheme(make(base=base)))
        assert start.scaled(YaRN(3, 512)).text == make(base=base, scaling=YaRN(3, 512))
    for _ in range(50):
        start = tables_alone(Scheme(make(base=10 ** chance.uniform(0.1, 12))))
        assert start.scaled(Linear(2)).text.frequencies == tuple(rate / 2 for rate in start.text.frequencies)


@pytest.mark.parametrize("name", ["chunked", "hope", "videorope"])
def test_variants_and_scalings_commute(name):
    assert QWEN3.variant(name).scaled(YaRN(3, 512)) == QWEN3.scaled(YaRN(3, 512)).variant(name)


@pytest.mark.parametrize(
    ("scheme", "scaling", "message"),
    [
        (tables_alone(QWEN3.scaled(YaRN(3, 512))), Linear(2), "base of these frequencies is unknown"),
        (Scheme(replace(Spec.plain(6), frequencies=(1, 0.5, 0.4))), Linear(2), "base .* is unknown"),
        (Scheme(Spec(4, (0, 0), (1, -1e-320))), Linear(2), "base .* is unknown"),
        (QWEN3.scaled(Proportional(0.5)), None, "pairs without an axis"),
        (mrope.load("qwen3.5"), Proportional(0.5), "rotates 64 of 256 channels"),
        (QWEN3, "yarn", "scaling must be None or one of"),
    ],
)
def test_what_cannot_be_scaled_is_refused(scheme, scaling, message):
    with pytest.raises(ValueError, match=message):
        scheme.scaled(scaling)


@pytest.mark.parametrize(("scaling", "rope"), SCALINGS)
def test_stock_settings_spell_a_scaling_as_a_config_does(scaling, rope):
    config = qwen3_vl({"rope_type": "unknown", "factor": 9}) | {"mrope_scheme": QWEN3.to_dict()}
    allocation = {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    assert json.loads(json.dumps(stock_settings(QWEN3.scaled(scaling), config))) == allocation | rope


@pytest.mark.parametrize("share", [0.2, 0.5, 0.9])
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "llama"])
def test_stock_settings_find_sections_for_unrotated_pairs(family, share):
    config = (
        {"model_type": family, "rope_scaling": {"type": "default"}} if family != "qwen3_vl" else qwen3_vl()
    )
    assert (
        stock_settings(mrope.load(config).scaled(Proportional(share)), config)["rope_type"] == "proportional"
    )


@pytest.mark.parametrize("family", WITH_GRIDS)
def test_transformers_rotates_by_the_stock_settings_as_the_scheme_does(family):
    document = document_of(family)
    own, decoder = mrope.load(document), FAMILIES[family].decoder
    pairs, scaling = (
        len(own.text.axes),
        YaRN(3, 512) if decoder.scalable else None,
    )
    table = {"base": 777, "pairing": own.text.pairing, "rotary_dim": 2 * pairs, "scaling": scaling}
    if decoder.allocation == "space_first":
        spec = Spec.pattern(own.text.head_dim, ("hw" * 5).ljust(pairs, "t"), **table)
    else:
        allocate = Spec.interleaved if own.text.axes[1] else Spec.chunked
        spec = allocate(own.text.head_dim, (pairs - 12, 7, 5), **table)
    text = config_of(document).get_text_config()
    text.rope_parameters = stock_settings(own.replace(text=spec), document)
    rotary, _ = rotary_class(stock_model(family), vision=False)
    assert_same_angles(spec, *tables_of(rotary, text, torch.ones(1), POSITION[:, None, None]))


@pytest.mark.parametrize(
    "scheme",
    [
        QWEN3.variant("chunked"),
        QWEN3.variant("mmrope").replace(layout=None),
        QWEN3.replace(layout=Layout.reset()),
        QWEN3.replace(vision=Spec.axial(72, base=100)),
        QWEN3.replace(rule=replace(QWEN3.rule, video_time="frames")),
        QWEN3.replace(text=replace(QWEN3.text, pairing="adjacent")),
        QWEN3.replace(text=replace(QWEN3.text, amplitude=2)),
        QWEN3.replace(text=Spec.by_head(128, "thw")),
        QWEN3.replace(text=Spec.interleaved(128, (12, 10, 10), rotary_dim=64)),
        QWEN3.scaled(Dynamic(2, 4096)),  # Stock takes the length from max_position_embeddings.
    ],
)
def test_what_stock_cannot_express_has_no_settings(scheme):
    assert stock_settings(scheme, qwen3_vl()) is None
