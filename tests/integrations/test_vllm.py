"""The parts of the vLLM plug-in that need no vLLM. tests/engines runs them inside it."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers

import mrope
from examples import tiny
from mrope import Layout, Spec
from mrope.integrations.vllm.adapters import check_adapter
from mrope.integrations.vllm.checkpoint import claim_scheme, prepare_config
from mrope.integrations.vllm.positions import place_request
from mrope.integrations.vllm.rotary import RotaryEmbedding
from tests.verification.ports import port

IMAGE, VIDEO = 151_655, 151_656


def feature(modality, offset, length, **data):
    data = {key: SimpleNamespace(data=torch.tensor(value)) for key, value in data.items()}
    return SimpleNamespace(
        modality=modality, mm_position=SimpleNamespace(offset=offset, length=length), data=data
    )


def test_a_request_is_placed_by_its_features_and_a_stray_placeholder_is_text():
    tokens = [1, *[VIDEO] * 8, 2, *[IMAGE] * 3, 2, VIDEO, IMAGE]
    features = [
        feature("image", 10, 3, image_grid_thw=[1, 6, 2]),
        feature("video", 1, 8, video_grid_thw=[4, 2, 4], second_per_grid_ts=2 / 1.2),
    ]
    ids, delta = place_request(mrope.load("qwen2.5-vl").replace(layout=Layout.reset()), tokens, features)
    assert ids.tolist() == [
        [0, 1, 1, 4, 4, 7, 7, 11, 11, 12, 13, 13, 13, 16, 17, 18],
        [0, 0, 0, 0, 0, 0, 0, 0, 0, 12, 0, 1, 2, 16, 17, 18],
        [0, 0, 1, 0, 1, 0, 1, 0, 1, 12, 0, 0, 0, 16, 17, 18],
    ]
    assert delta == 19 - 16


def test_the_text_between_frames_lies_inside_a_videos_range():
    tokens = [5, VIDEO, VIDEO, 6, 5, VIDEO, VIDEO, 6]
    ids, delta = place_request(
        mrope.load("qwen3-vl"), tokens, [feature("video", 0, 8, video_grid_thw=[2, 2, 4])]
    )
    assert (ids[0].tolist(), ids[2].tolist(), delta) == ([0, 1, 1, 3, 4, 5, 5, 7], list(range(8)), 0)


def test_timing_is_never_guessed():
    with pytest.raises(ValueError, match="second_per_grid_ts"):
        place_request(
            mrope.load("qwen2.5-vl"), [VIDEO] * 2, [feature("video", 0, 2, video_grid_thw=[2, 2, 2])]
        )


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_each_rank_rotates_its_own_heads(ranks):
    ids, x = torch.tensor([[3, 8], [5, 1], [11, 6]]), torch.randn(1, 2, 8, 16, dtype=torch.float64)
    heads = [port(axis * 8, 100)(x[:, :, 2 * kv : 2 * kv + 2], ids[:, None]) for kv, axis in enumerate("thw")]
    expected = torch.cat([*heads, x[:, :, 6:]], dim=2)[0]
    for rank, own in enumerate(torch.arange(8).chunk(ranks)):
        rotary = RotaryEmbedding(Spec.by_head(16, "thw-", base=100), rank, ranks)
        q, k = rotary(ids, x[0, :, own].flatten(1), x[0, :, own[::2]].flatten(1))
        torch.testing.assert_close(q, expected[:, own].flatten(1), atol=1e-5, rtol=0)
        torch.testing.assert_close(k, expected[:, own[::2]].flatten(1), atol=1e-5, rtol=0)


@pytest.fixture
def parse(tmp_path):
    """Save a model on a scheme, and return the config as vLLM's parser would."""

    def parse(change, family="qwen2_5_vl"):
        model = tiny.model(family)
        mrope.patch(model, change(mrope.load(model.config))).save_pretrained(tmp_path)
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        prepare_config(config, json.loads((tmp_path / "config.json").read_text()))
        return config

    return parse


def engine(config, pruning=False, embeds=False, speculation=None):
    media = SimpleNamespace(is_multimodal_pruning_enabled=lambda: pruning, enable_mm_embeds=embeds)
    model = SimpleNamespace(hf_config=config, multimodal_config=media, max_model_len=4096)
    return SimpleNamespace(
        model_config=model, speculative_config=speculation and SimpleNamespace(method=speculation)
    )


def test_only_our_class_can_build_a_stored_scheme(parse, tmp_path):
    config = parse(lambda stock: stock.variant("mrope-i"))
    assert config.architectures == ["MropeQwen2_5_VLForConditionalGeneration"]
    assert config.text_config.rope_parameters["mrope_section"] == [2, 3, 3]
    with pytest.raises(KeyError, match="another rotary scheme"):
        transformers.Qwen2_5_VLForConditionalGeneration(config)
    assert claim_scheme(engine(config, embeds=True, speculation="ngram")) == mrope.load(tmp_path)
    assert config.text_config.hidden_act == "silu"


def test_a_stock_config_is_left_alone(parse, tmp_path):
    config = parse(lambda stock: stock.scaled(mrope.YaRN(2, 64)))
    assert config.to_dict() == transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    with pytest.raises(ValueError, match="saved with mrope_scheme"):
        claim_scheme(engine(config))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stock: stock.variant("v2pe"), r"Layout\.v2pe\(step=0.0625\) gives fractional ids"),
        (lambda stock: stock.variant("videorope", time_step=1.5), r"time_step=1\.5\) gives fractional"),
        (lambda stock: stock.variant("mrope-i").scaled(mrope.Dynamic(2, 64)), "Dynamic scaling depends"),
        (lambda stock: stock.replace(vision=Spec.axial(24, base=50)), "the vision tower"),
    ],
)
def test_a_scheme_that_vllm_cannot_carry_is_refused_by_name(parse, change, message):
    with pytest.raises(ValueError, match=message):
        parse(change)


def test_another_family_is_refused(parse):
    with pytest.raises(ValueError, match=r"serves only Qwen2VL.*got \['Qwen3ForCausalLM'\]"):
        parse(lambda stock: stock.replace(text=Spec.plain(16, pairing="adjacent")), "qwen3")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda stock: stock.variant("interleaved"), {"pruning": True}, "video_pruning_rate"),
        (lambda stock: stock.variant("interleaved"), {"embeds": True}, "without its timing"),
        (lambda stock: stock.variant("videorope"), {"speculation": "eagle3"}, "draft model"),
        (lambda stock: stock.variant("videorope", time_step=2**20), {}, "can pass position 2,147,483,647"),
    ],
)
def test_an_option_that_would_misplace_tokens_is_refused(parse, change, options, message):
    config = parse(change)
    with pytest.raises(ValueError, match=message):
        claim_scheme(engine(config, **options))
    assert "another rotary scheme" in config.text_config.hidden_act


def test_overridden_rotary_settings_are_refused(parse):
    config = parse(lambda stock: stock.variant("mrope-i"))
    config.text_config.rope_parameters["rope_theta"] = 200.0
    with pytest.raises(ValueError, match=r"hf_overrides .* another frequency"):
        claim_scheme(engine(config))


def test_an_adapter_must_match_the_served_scheme(parse, tmp_path):
    config = parse(lambda stock: stock.variant("mrope-i"))
    adapter = {"mrope_scheme": mrope.load(tmp_path).to_dict()}
    check_adapter(adapter, config)
    with pytest.raises(ValueError, match="pairs read another axis"):
        check_adapter(adapter, tiny.config("qwen2_5_vl"))
