"""Wrappers, derived models, settings by layer type, and the types that no scheme describes."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

import mrope
from mrope.schemes import stock_settings
from mrope.schemes.families import INEXPRESSIBLE, MODEL_TYPES, WRAPPERS
from tests.schemes.stock import WRONG_VIDEO_TIME, config_of, needs, smallest_config

MODELS = Path(transformers.__file__).with_name("models")
SIGNS = (
    "mrope",
    "M-RoPE",
    "xdrope",
    "get_rope_index",
    *(f"position_ids.expand({n}, -1" for n in range(2, 6)),
)
NAMED_TYPE = re.compile(r'(?:model_type"?\s*[=,]\s*|CONFIG_MAPPING\[)"(\w+)"')
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def multi_axis_folders(models):
    """Those whose model has several axes, or whose config names such a model. Towers don't count."""

    def sources(pattern):
        return [(file.parent.name, file.read_text("utf-8")) for file in models.glob(pattern)]

    found = {folder for folder, text in sources("*/modeling_*.py") if any(map(text.__contains__, SIGNS))}
    parts = [
        (folder, {name.removesuffix("_text") for name in NAMED_TYPE.findall(text)})
        for folder, text in sources("*/configuration_*.py")
    ]
    while more := {folder for folder, names in parts if names & found} - found:
        found |= more
    return found


def test_each_multi_axis_type_of_transformers_is_known_or_listed():
    found = multi_axis_folders(MODELS) - {"colmodernvbert"}  # In 5.17, its config names qwen2_vl by mistake.
    assert {"qwen2_vl", "qwen3_5", "colqwen2"} <= found
    assert found - set(map(model_type_to_module_name, [*MODEL_TYPES, *INEXPRESSIBLE])) == set()


def test_a_new_type_and_its_wrapper_would_be_found(tmp_path):
    files = {
        "new/modeling_new.py": 'self.mrope_section = config.rope_parameters["mrope_section"]',
        "outer/configuration_outer.py": 'SubConfigSpec(config_class=AutoConfig, model_type="new_text")',
        "flat/configuration_flat.py": 'SubConfigSpec(config_class=AutoConfig, model_type="new_vision")',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert multi_axis_folders(tmp_path) == {"new", "outer"}


def test_the_docs_name_every_type():
    page = (Path(__file__).parents[2] / "docs" / "families.md").read_text("utf-8")
    served, refused = page.split("## Types that no scheme describes")
    assert [name for name in MODEL_TYPES if f"`{name}`" not in served] == []
    assert [name for name in INEXPRESSIBLE if f"- `{name}` " not in refused] == []


@pytest.mark.parametrize("name", INEXPRESSIBLE)
def test_an_inexpressible_type_is_refused_with_the_reason(name):
    with pytest.raises(ValueError, match=f"no scheme describes a {name} model: {INEXPRESSIBLE[name]}"):
        mrope.load({"model_type": name})


def test_hunyuan_does_not_rotate():
    needs("hunyuan_vl")
    from transformers.models.hunyuan_vl import modeling_hunyuan_vl as hunyuan

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2, 2]}
    rotary = hunyuan.HunYuanVLRotaryEmbedding(
        transformers.HunYuanVLTextConfig(head_dim=16, rope_parameters=rope)
    )
    x = torch.ones(1, 1, 1, 16)
    moved, _ = hunyuan.apply_rotary_pos_emb(x, x, *rotary(x, torch.tensor([9, 1, 2, 0]).view(4, 1, 1)))
    assert abs(moved.norm() / x.norm() - 1) > 0.01


@pytest.mark.parametrize(
    ("layer_type", "options"),
    [("sliding_attention", {}), ("full_attention", {"base": 1e6, "rotary_dim": 16})],
)
def test_each_of_neommes_two_rotations_is_a_spec(layer_type, options):
    needs("neomme")
    from transformers.models.neomme import modeling_neomme as neomme

    q, k = torch.randn(2, 1, 2, 3, 64, generator=torch.Generator().manual_seed(0))
    ids = torch.tensor([[[0, 2, 3]], [[0, 5, 1]]])
    tables = neomme.NeoMMERotaryEmbedding(transformers.NeoMMEConfig())(q, ids, layer_type)
    rotated = mrope.Rope(mrope.Spec.pattern(64, "hw", **options))(q, k, ids, heads_first=True)
    torch.testing.assert_close(rotated, neomme.apply_rotary_pos_emb(q, k, *tables))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_has_the_scheme_of_the_model_inside(name):
    needs(name)
    key = WRAPPERS[name].key
    for document in ({"model_type": name}, {"model_type": name, key: {"model_type": "qwen3_vl"}}):
        config = config_of(document)
        assert mrope.load(document) == mrope.load(config) == mrope.load(getattr(config, key))
        assert WRONG_VIDEO_TIME or mrope.verify(document).faults == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text_config": {"model_type": "gemma3"}}, "model_type must be one of .*; got 'gemma3'"),
        ({"text_config": {"model_type": "jev"}}, "wraps no other"),
        ({"text_config": []}, "text_config must be a mapping"),
        ({"rope_scaling": YARN}, "stand outside text_config"),
    ],
)
def test_a_wrapper_around_something_else_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        mrope.load({"model_type": "jev", **settings})


def cohere(**by_type):
    text = {"layer_types": list(by_type), "num_hidden_layers": len(by_type), "rope_parameters": by_type}
    return {"model_type": "cohere_compass", "text_config": text}


def test_layers_without_rotation_stay_so():
    document = cohere(sliding_attention={"rope_theta": 5e4}, full_attention=None)
    scheme = mrope.load(document)
    assert scheme.text == mrope.Spec.interleaved(128, (24, 20, 20), base=5e4)
    scaled = scheme.scaled(mrope.Linear(2))
    settings = stock_settings(scaled, document)
    assert settings["full_attention"] is None
    assert mrope.load(cohere(**settings)) == scaled


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (
            cohere(sliding_attention={"rope_theta": 5e4}, full_attention={"rope_theta": 1e6}),
            "got 2 rotations",
        ),
        (cohere(full_attention=None), "got 0 rotations"),
        (cohere(full_attention={}), "must have a rope_theta"),
        (cohere(full_attention=5), "full_attention must be a mapping"),
        ({"model_type": "cohere_compass"}, "got none for 'full_attention'"),
        ({"model_type": "cohere_compass", "text_config": {"layer_types": [[]]}}, "list of names"),
        ({"model_type": "minicpmv4_7"}, "image_start_id must be an integer"),
        (smallest_config("minicpmv4_7", downsample_mode="9x"), "downsample_mode must be"),
    ],
)
def test_a_config_that_leaves_the_scheme_open_is_refused(document, message):
    with pytest.raises(ValueError, match=message):
        mrope.load(document)


def test_stock_settings_never_drop_the_scale_of_latent_attention():
    document = {"model_type": "hy_v4_vl", "text_config": {"rope_parameters": YARN | {"mscale_all_dim": 1.0}}}
    assert stock_settings(mrope.load(document).scaled(None), document) is None


DERIVED = {
    "model_type": "my_ocr",
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vision_config": {"model_type": "my_tower", "hidden_size": 1280, "tokens_per_second": 3},
}


def test_a_derived_model_is_read_as_its_family(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DERIVED))
    with pytest.raises(ValueError, match=r"got 'my_ocr'.*family="):
        mrope.load(tmp_path)
    for source in (DERIVED, tmp_path, str(tmp_path / "config.json")):
        scheme = mrope.load(source, family="qwen2_5_vl")
        assert scheme.text == mrope.Spec.chunked(64, (8, 12, 12), base=1e6)
        assert (scheme.vision, scheme.rule.tokens_per_second) == (mrope.Spec.axial(80), 3)
    assert DERIVED["model_type"] == "my_ocr"


@pytest.mark.parametrize(
    ("source", "family", "message"),
    [
        (DERIVED, "bert", "family must be one of llama, "),
        (DERIVED, ["qwen2_vl"], "family must be one of"),
        (DERIVED, "qwen3_vl", "settings in text_config; got no hidden_size"),
        ({"model_type": "my_vlm", "llm_config": DERIVED}, "qwen2_vl", "settings in the top level"),
        (DERIVED | {"rope_scaling": {"mrope_section": [8, 12, 12]}}, "qwen2", "must have several axes"),
        ("qwen3-vl", "qwen2_vl", "got the preset"),
        (mrope.load("qwen3"), "qwen2_vl", "got a scheme"),
    ],
)
def test_a_family_that_does_not_fit_is_refused(source, family, message):
    with pytest.raises(ValueError, match=message):
        mrope.load(source, family=family)
