"""Configs, against the real config classes and their rotary modules."""

import copy
from importlib import import_module

import pytest
import torch
import transformers

import mrope
from mrope import Rule, Spec
from tests.schemes.stock import FAMILIES, OMNI, POSITION, assert_same_angles, document_of

ROTARY_CLASSES = {
    "llama": ("LlamaRotaryEmbedding", None),
    "qwen2": ("Qwen2RotaryEmbedding", None),
    "qwen3": ("Qwen3RotaryEmbedding", None),
    "qwen2_vl": ("Qwen2VLRotaryEmbedding", "Qwen2VLVisionRotaryEmbedding"),
    "qwen2_5_vl": ("Qwen2_5_VLRotaryEmbedding", "Qwen2_5_VLVisionRotaryEmbedding"),
    "qwen3_vl": ("Qwen3VLTextRotaryEmbedding", "Qwen3VLVisionRotaryEmbedding"),
}
MULTIMODAL = [name for name, (_, vision) in ROTARY_CLASSES.items() if vision]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def config_of(model_type, text):
    return {"model_type": model_type, **({"text_config": text} if model_type in MULTIMODAL else text)}


def assert_same_rotation(spec, cos, sin):
    assert_same_angles(spec, cos, sin)
    assert (spec.head_dim, spec.pairing) == (cos.numel(), "half")


def assert_read_like_transformers(document):
    scheme, model_type = mrope.load(document), document["model_type"]
    config = transformers.AutoConfig.for_model(**copy.deepcopy(document))
    assert mrope.load(config) == scheme
    modeling = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    text, vision = ROTARY_CLASSES[model_type]
    ids = POSITION.view(3, 1, 1) if vision else POSITION[:1].view(1, 1)
    assert_same_rotation(scheme.text, *getattr(modeling, text)(config.get_text_config())(torch.ones(1), ids))
    if vision is None:
        assert (scheme.vision, scheme.rule) == (None, None)
        return
    tower = config.vision_config
    assert_same_rotation(scheme.vision, *getattr(modeling, vision)(tower)(torch.ones(1), POSITION[None, 1:]))
    assert mrope.load(config.text_config) == mrope.Scheme(scheme.text)
    assert scheme.rule.merge_size == tower.spatial_merge_size
    assert scheme.rule.tokens_per_second == getattr(tower, "tokens_per_second", None)
    assert scheme.rule.image_token_id == config.image_token_id
    assert scheme.rule.video_token_id == config.video_token_id


@pytest.mark.parametrize("model_type", ROTARY_CLASSES)
@pytest.mark.parametrize(
    "text",
    [
        {},
        {"rope_theta": 123_456, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}, "rope_theta": 5.0},
        {"rope_parameters": {"rope_theta": 777.0}, "rope_scaling": {"rope_theta": 888.0}},
        {"hidden_size": 1024, "num_attention_heads": 8},
        {"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128},
        {"partial_rotary_factor": 0.5},
        {"rope_parameters": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_position_embeddings": 999},
        {"rope_scaling": YARN, "original_max_position_embeddings": 512},
        {"rope_scaling": YARN | {"factor": None}, "max_position_embeddings": 20_480},
        {"rope_scaling": YARN | {"factor": 1.0}},
        {"rope_scaling": YARN | {"truncate": False}},
        {"rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": 2.0}},
        {"rope_scaling": YARN | {"beta_fast": None, "beta_slow": None, "attention_factor": None}},
        {"rope_scaling": YARN | {"attention_factor": 1.5, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0}},
        {"rope_scaling": YARN | {"rope_type": "default", "type": "yarn"}},
    ],
    ids=str,
)
def test_text_settings(model_type, text):
    assert_read_like_transformers(config_of(model_type, text))


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_head_size_is_derived_only_where_the_class_derives_it(model_type):
    assert_read_like_transformers({"model_type": model_type, "hidden_size": 576, "num_attention_heads": 9})


@pytest.mark.parametrize("model_type", MULTIMODAL)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rope_theta": 999.0, "text_config": {"rope_theta": 888.0}},
        {"text_config": {"head_dim": 32, "rope_scaling": {"mrope_section": [9, 4, 3]}}},
        {"text_config": {"rope_scaling": {"mrope_section": [40, 14, 10], "mrope_interleaved": False}}},
        {"text_config": {"rope_scaling": {"mrope_section": [40, 14, 10], "mrope_interleaved": True}}},
        {"image_token_id": 7, "video_token_id": 9, "vision_config": {"spatial_merge_size": 3}},
        {"vision_config": {"embed_dim": 96, "hidden_size": 160, "num_heads": 4}},
        {"vision_config": {"num_attention_heads": 8}},
        {"vision_config": {"rope_parameters": {"rope_type": "axial", "rope_theta": 500.0}}},
    ],
    ids=str,
)
def test_multimodal_settings(model_type, settings):
    assert_read_like_transformers({"model_type": model_type, **settings})


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_every_spelling_gives_one_scheme(model_type):
    sections = {"mrope_section": [10, 20, 34]}
    original = {"rope_theta": 2e6, "rope_scaling": {"type": "mrope", **sections}}
    resaved = {"rope_theta": 2e6, "rope_scaling": {"type": "default", "rope_type": "default", **sections}}
    newest = {"rope_parameters": {"type": "mrope", "rope_type": "default", "rope_theta": 2e6, **sections}}
    for spelling in (original, resaved, newest, resaved | {"text_config": resaved}, {"text_config": newest}):
        document = {"model_type": model_type, **spelling}
        untouched = copy.deepcopy(document)
        assert mrope.load(document).text == Spec.chunked(128, (10, 20, 34), base=2e6)
        assert document == untouched
        assert_read_like_transformers(document)


@pytest.mark.parametrize(
    ("preset", "text", "vision_head_dim", "video_time", "tokens_per_second"),
    [
        ("qwen2-vl", Spec.chunked(128, (16, 24, 24), base=1e6), 80, "frames", None),
        ("qwen2.5-vl", Spec.chunked(128, (16, 24, 24), base=1e6), 80, "seconds", 2),
        ("qwen3-vl", Spec.interleaved(128, (24, 20, 20), base=5e6), 72, "timestamps", None),
        ("qwen3-vl-2b", Spec.interleaved(128, (24, 20, 20), base=5e6), 64, "timestamps", None),
    ],
)
def test_presets_hold_the_published_values(preset, text, vision_head_dim, video_time, tokens_per_second):
    rule = mrope.Rule(video_time, 2, 151_655, 151_656, tokens_per_second)
    assert mrope.load(preset) == mrope.Scheme(text, Spec.axial(vision_head_dim), rule)


def test_presets_of_the_other_families():
    qwen3_5, glm, omni, omni3 = map(mrope.load, ["qwen3.5", "glm-4.1v", "qwen2.5-omni", "qwen3-omni"])
    assert qwen3_5.text == Spec.interleaved(256, (11, 11, 10), base=1e7, rotary_dim=64)
    assert glm.text == Spec.chunked(128, (8, 12, 12), pairing="adjacent", rotary_dim=64)
    assert omni.text == Spec.chunked(128, (16, 24, 24), base=1e6)
    assert omni3.text == Spec.interleaved(128, (24, 20, 20), base=1e6)
    assert [each.vision.head_dim for each in (qwen3_5, glm, omni, omni3)] == [72, 128, 80, 72]
    assert qwen3_5.rule == Rule("timestamps", 2, 248_056, 248_057)
    assert glm.rule == Rule("timestamps", 2, 151_343, 151_344, video_markers=(151_341, 151_342))
    assert omni.rule == Rule("seconds", 2, 151_655, 151_656, 25, audio_token_id=151_646, seconds_per_chunk=2)
    assert omni3.rule == Rule("seconds", 2, 151_655, 151_656, 13, audio_token_id=151_675, fractional=True)


def test_a_borrowed_decoder_and_tower_follow_their_own_model_types():
    text, vision = {"model_type": "glm4v_moe_text", "head_dim": 128}, {"model_type": "glm_ocr_vision"}
    document = document_of("glm46v", text, vision_config=vision)
    scheme = mrope.load(document)
    assert (scheme.text, scheme.vision) == (Spec.chunked(128, (8, 12, 12), rotary_dim=64), Spec.axial(64))
    assert mrope.load(transformers.AutoConfig.for_model(**document)) == scheme


def test_paddleocr_may_be_flat():
    document = {"model_type": "paddleocr_vl", "head_dim": 64, "rope_scaling": {"mrope_section": [8, 14, 10]}}
    scheme = mrope.load(document)
    assert scheme.text == Spec.chunked(64, (8, 14, 10), base=5e5)
    assert mrope.load(transformers.AutoConfig.for_model(**document)) == scheme


def test_keys_that_a_class_never_reads_are_ignored():
    vision = {"tokens_per_second": 2, "temporal_merge_size": 4}
    document = document_of("qwen3_omni_moe", vision_config=vision, seconds_per_chunk=2)
    assert mrope.load(document) == mrope.load(document_of("qwen3_omni_moe"))


@pytest.mark.parametrize(
    ("family", "text", "message"),
    [
        ("ernie4_5_vl_moe", {"rope_scaling": {"mrope_section": [20, 22, 22]}}, "equally many"),
        ("ernie4_5_vl_moe", {"rope_scaling": {"mrope_section": [22, 22, 10]}}, "54 pairs given, 64 needed"),
        ("ernie4_5_vl_moe", {"rope_scaling": YARN}, "one of default, mrope; got 'yarn'"),
        ("cosmos3_edge", {"rope_scaling": YARN}, "one of default, mrope; got 'yarn'"),
        ("qwen3_5", {"partial_rotary_factor": 1.5}, "partial_rotary_factor must be above 0 and at most 1"),
        ("qwen3_5", {"partial_rotary_factor": "half"}, "partial_rotary_factor must be a finite"),
        ("qwen4", {"rope_scaling": {"mrope_section": [11, 11, 10]}}, "32 pairs given, 128 needed"),
        ("glm4v", {}, "32 pairs given, 64 needed"),
        ("glm46v", {"model_type": "mistral"}, "model_type of text_config must be one of .*got 'mistral'"),
    ],
)
def test_what_another_family_cannot_honour_is_refused(family, text, message):
    with pytest.raises(ValueError, match=message):
        mrope.load({"model_type": family, "text_config": text})


@pytest.mark.parametrize(("preset", "base"), [("llama-2", 1e4), ("qwen2", 1e6), ("qwen3", 1e6)])
def test_text_presets(preset, base):
    assert mrope.load(preset) == mrope.Scheme(Spec.plain(128, base=base))


@pytest.mark.parametrize("model_type", ["bert", "gemma3", "Qwen3", None, ["llama"]])
def test_an_unknown_family_lists_the_known_ones(model_type):
    with pytest.raises(ValueError, match=r"model_type must be one of llama, .*qwen3_vl.*; got"):
        mrope.load({"model_type": model_type})


@pytest.mark.parametrize("model_type", ROTARY_CLASSES)
@pytest.mark.parametrize("scaling", ["foo", "xdrope", None])
def test_an_unknown_scaling_lists_the_known_ones(model_type, scaling):
    for text in ({"rope_parameters": {"rope_type": scaling}}, {"rope_scaling": {"type": scaling}}):
        with pytest.raises(ValueError, match=rf"rope_type must be one of default, .*yarn; got {scaling!r}"):
            mrope.load(config_of(model_type, text))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_sections_must_add_up(model_type):
    with pytest.raises(ValueError, match="60 pairs given, 64 needed"):
        mrope.load(config_of(model_type, {"rope_scaling": {"mrope_section": [16, 24, 20]}}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text_config": {"rope_scaling": {"mrope_section": [16, 24, 24]}}}, "cannot be interleaved"),
        ({"text_config": {"rope_scaling": YARN, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"text_config": {"rope_scaling": {"type": "yarn"}}}, "needs a factor"),
        ({"text_config": {"rope_scaling": YARN | {"factor": "4"}}}, "factor must"),
        ({"text_config": {"rope_parameters": {"full_attention": YARN}}}, "by layer"),
        ({"text_config": {"per_layer_config": {"0": {"head_dim": 64}}}}, "by layer"),
        ({"text_config": {"rope_theta": None}}, "rope_theta must"),
        ({"text_config": {"rope_theta": float("nan")}}, "rope_theta must"),
        ({"text_config": {"rope_scaling": "yarn"}}, "rope_scaling must be a mapping"),
        ({"text_config": {"head_dim": 10**9}}, "head_dim must"),
        ({"text_config": []}, "text_config must be a mapping"),
        ({"vision_config": {"num_heads": 0}}, "num_heads must"),
        ({"vision_config": {"hidden_size": 16 * 70}}, "must divide by 4"),
        ({"vision_config": {"spatial_merge_size": 0}}, "spatial_merge_size must"),
        ({"vision_config": {"rope_parameters": YARN}}, "axial"),
        ({"image_token_id": 151_656}, "must differ"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        mrope.load({"model_type": "qwen3_vl", **settings})


def test_rope_scaling_beside_the_text_config_as_qwen3_vls_readme_prints_it():
    yarn = YARN | {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = {"rope_theta": 5e6, "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}}
    document = {"model_type": "qwen3_vl", "text_config": text, "rope_scaling": yarn}
    with pytest.raises(ValueError, match=r"'yarn'.* move them into text_config\.rope_scaling"):
        mrope.load(document)
    config = transformers.AutoConfig.for_model("qwen3_vl", text_config=copy.deepcopy(text))
    config.rope_parameters = yarn
    with pytest.raises(ValueError, match=r"'yarn'.* move them into text_config\.rope_parameters"):
        mrope.load(config)
    text["rope_scaling"] = yarn
    assert mrope.load(document) == mrope.load("qwen3-vl").scaled(mrope.YaRN(4, 4096))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "stray",
    [
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_parameters": YARN},
        {"rope_scaling": {"rope_type": "unknown"}},
        {"rope_scaling": {"mrope_section": [1, 1, 1]}},
        {"rope_theta": 999.0},
    ],
    ids=str,
)
def test_no_rotary_setting_outside_the_text_config_is_dropped(family, stray):
    if FAMILIES[family].tile_tokens and "mrope_section" in str(stray):
        pytest.skip("a 1D decoder would not read sections in their place either")
    if FAMILIES[family].decoder.by_layer_type and "rope_theta" in stray:
        pytest.skip("its text config must state a base, which prevails")
    for document in (document_of(family, **stray), document_of(family) | stray):
        place = "thinker_config.text_config" if family in OMNI else "text_config"
        with pytest.raises(ValueError, match=f"stand outside {place}, where transformers ignores them"):
            mrope.load(document)


def test_a_stale_copy_beside_the_text_config_gives_way_unless_it_is_a_scaling():
    saved = {"rope_theta": 1e6, "rope_scaling": {"type": "default", "mrope_section": [16, 24, 24]}}
    edited = {"rope_theta": 2e6, "rope_scaling": YARN | {"mrope_section": [8, 28, 28]}}
    assert_read_like_transformers({"model_type": "qwen2_5_vl", **saved, "text_config": edited})
    for text in (saved, edited | {"rope_scaling": YARN | {"factor": 2}}):
        with pytest.raises(ValueError, match="stand outside text_config"):
            mrope.load({"model_type": "qwen2_5_vl", **edited, "text_config": text})


FLAT_GLM = {
    "model_type": "glm4v",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "partial_rotary_factor": 0.5,
    "rope_theta": 10000.0,
    "rope_scaling": {"type": "default", "mrope_section": [8, 12, 12]},
    "vision_config": {"hidden_size": 1536, "num_heads": 12, "spatial_merge_size": 2},
}


def test_the_flat_config_of_glm_4_1v():
    assert mrope.load(FLAT_GLM) == mrope.load("glm-4.1v")
    stock = transformers.AutoConfig.for_model(**copy.deepcopy(FLAT_GLM))
    if "partial_rotary_factor" in stock.text_config.rope_parameters:
        assert mrope.load(stock) == mrope.load("glm-4.1v")
    else:  # transformers 5.27 no longer reads the flat keys, and builds a model that cannot run.
        with pytest.raises(ValueError, match=r"partial_rotary_factor.* stand outside text_config"):
            mrope.load(stock)


@pytest.mark.parametrize("family", [name for name, row in FAMILIES.items() if row.may_be_flat])
def test_a_flat_config_is_read_like_a_nested_one(family):
    text = {"head_dim": 32, "partial_rotary_factor": 1, "rope_scaling": YARN | {"mrope_section": [9, 4, 3]}}
    scheme = mrope.load({"model_type": family, **text})
    assert scheme == mrope.load({"model_type": family, "text_config": text})
    assert (scheme.text.head_dim, scheme.text.axes.count(0)) == (32, 9)


def test_baidus_own_spelling_of_ernie():
    assert mrope.load({"model_type": "ernie4_5_moe_vl"}) == mrope.load({"model_type": "ernie4_5_vl_moe"})
    text = {"hidden_size": 512, "num_attention_heads": 8, "rope_theta": 2e5}
    converted = {
        "text_config": text | {"rope_parameters": {"mrope_section": [13, 13, 6]}},
        "vision_config": {"hidden_size": 640, "spatial_merge_size": 3, "temporal_merge_size": 4},
        "image_token_id": 7,
    }
    expected = mrope.load(transformers.AutoConfig.for_model("ernie4_5_vl_moe", **copy.deepcopy(converted)))
    flat = text | {"im_patch_id": 7, "spatial_conv_size": 3, "temporal_conv_size": 4}
    flat["vision_config"] = {"model_type": "DFNRope_vision_transformer", "embed_dim": 640, "hidden_size": 512}
    for spelling in (
        converted,
        flat | {"rope_scaling": {"type": "default", "mrope_section": [13, 13, 6]}},
        flat | {"freq_allocation": 6},
    ):
        assert mrope.load({"model_type": "ernie4_5_moe_vl", **spelling}) == expected
