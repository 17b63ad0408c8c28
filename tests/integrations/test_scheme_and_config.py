"""A model never runs on one scheme while its config or its checkpoint says another."""

import copy
import json

import pytest
import torch
import transformers

import mrope
from examples import tiny
from mrope.integrations import from_pretrained
from tests.integrations.conversations import right_or_refused
from tests.integrations.models import (
    DEVICE,
    TALL_IMAGE,
    assert_same,
    labelled,
    on_variant,
    patched,
    stock,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
some_families = pytest.mark.parametrize("family", ["llama", *tiny.VISION_FAMILIES, "qwen3_5", "glm4v"])
vision_families = pytest.mark.parametrize("family", tiny.VISION_FAMILIES)


@torch.no_grad()
def logits(model):
    parts = (20,) if model.config.model_type in tiny.TEXT_FAMILIES else (2, TALL_IMAGE, 9)
    return model.to(DEVICE).eval()(**tiny.sample(model, *parts)).logits


def rope_of(config):
    return config.get_text_config().rope_parameters


def stock_with(family, settings):
    """The same weights in a stock model that was built with other rope settings."""
    model = stock(family)
    config = copy.deepcopy(model.config)
    rope_of(config).update(settings)
    rebuilt = type(model)(config)
    rebuilt.load_state_dict(model.state_dict())
    assert not torch.allclose(logits(rebuilt), logits(model), atol=1e-3)
    return rebuilt


@some_families
def test_yarn_written_into_a_patched_models_config_is_applied(family, tmp_path):
    model, expected = patched(family), logits(stock_with(family, YARN))
    rope_of(model.config).update(YARN)
    mrope.patch(model, scheme=mrope.load(model.config))
    assert_same(logits(model), expected)
    model.save_pretrained(tmp_path)
    assert_same(logits(from_pretrained(tmp_path)), expected)


@some_families
def test_a_config_edited_after_patch_is_not_saved_beside_another_rotation(family, tmp_path):
    model = patched(family)
    rope_of(model.config).update(YARN)
    with right_or_refused():
        expected = logits(model)
        model.save_pretrained(tmp_path)
        assert_same(logits(from_pretrained(tmp_path)), expected)


def rotary_of_tower(model):
    tower = model.model.visual.modules()
    return next(module for module in tower if type(module).__name__.endswith("RotaryEmbedding"))


EDITS = {
    "inv_freq": lambda model: model.get_decoder().rotary_emb.inv_freq.mul_(0.25),
    "amplitude": lambda model: setattr(model.get_decoder().rotary_emb, "attention_scaling", 1.5),
    "base": lambda model: rope_of(model.config).update(rope_theta=7.0),
    "yarn": lambda model: rope_of(model.config).update(YARN),
    "sections": lambda model: rope_of(model.config).update(mrope_section=[6, 1, 1]),
    "the tower's inv_freq": lambda model: rotary_of_tower(model).inv_freq.mul_(0.25),
}


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        *(("llama", edit) for edit in ("inv_freq", "amplitude", "base", "yarn")),
        *((family, edit) for family in tiny.VISION_FAMILIES for edit in EDITS),
    ],
)
def test_patch_does_not_move_the_logits_of_a_model_edited_after_loading(family, edit):
    model = stock(family)
    EDITS[edit](model)
    expected = logits(model)
    with right_or_refused():
        mrope.patch(model)
    assert_same(logits(model), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_frequencies_rounded_by_a_cast_are_no_edit(dtype):
    model = mrope.patch(stock().to(dtype))
    assert mrope.describe(model).scheme == mrope.load(stock().config)


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize(("saved", "resumed"), [("hope", None), ("hope", "mrope-i"), (None, "hope")])
def test_resuming_on_another_scheme_than_the_checkpoints(saved, resumed, with_lora, tmp_path):
    peft = pytest.importorskip("peft")
    stock().save_pretrained(tmp_path / "base")

    def trainer(variant):
        model = from_pretrained(tmp_path / "base")
        if variant:
            mrope.patch(model, scheme=mrope.load(model.config).variant(variant))
        samples = [labelled(tiny.sample(model, 2, TALL_IMAGE, 3))]
        if with_lora:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        options = {"max_steps": 2, "save_steps": 1, "use_cpu": DEVICE == "cpu", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path / str(variant), **options)
        return transformers.Trainer(model, arguments, tiny.batch, samples)

    first, second = trainer(saved), trainer(resumed)
    first.train()
    with right_or_refused():
        second.train(str(tmp_path / str(saved) / "checkpoint-1"))
        assert mrope.load(second.model.config) == mrope.load(first.model.config)
        assert_same(logits(from_pretrained(tmp_path / str(resumed) / "checkpoint-2")), logits(second.model))


def converted(family, folder, variant="videorope"):
    on_variant(variant, family).save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())


@vision_families
@pytest.mark.parametrize("edit", ["update rope_parameters", "replace rope_parameters", "add rope_scaling"])
def test_a_model_cards_yarn_edit_on_a_converted_checkpoint(family, edit, tmp_path):
    document, (way, key) = converted(family, tmp_path), edit.split()
    text = document["text_config"]
    text[key] = (text.get(key, {}) if way == "update" else rope_of(stock(family).config)) | YARN
    (tmp_path / "config.json").write_text(json.dumps(document))
    with pytest.raises((KeyError, TypeError, ValueError, OSError)):
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)

    scheme = mrope.load(stock_with(family, YARN).config).variant("videorope")
    expected = logits(mrope.patch(stock(family), scheme=scheme))
    with right_or_refused():
        assert_same(logits(from_pretrained(tmp_path)), expected)
    with right_or_refused():
        assert mrope.load(tmp_path) == scheme


@pytest.mark.parametrize("family", [*tiny.VISION_FAMILIES, "qwen3_5", "glm4v", "qwen3_omni_moe"])
@pytest.mark.parametrize("variant", ["videorope", "mrope-i"])
def test_a_converter_that_ignores_the_rope_type_finds_no_base_and_no_sections(family, variant, tmp_path):
    document = converted(family, tmp_path, variant)
    for section in (document, document["text_config"]):
        for settings in (section, section.get("rope_parameters") or {}, section.get("rope_scaling") or {}):
            assert not isinstance(settings.get("rope_theta"), int | float)
            assert not isinstance(settings.get("mrope_section"), list)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, YARN) for family in ("llama", *tiny.VISION_FAMILIES, "qwen3_5", "glm4v")),
        *((family, {"rope_theta": 7.0}) for family in ("qwen3", "qwen2_vl", "qwen3_vl", "qwen3_omni_moe")),
        *((family, {"mrope_section": [6, 1, 1]}) for family in tiny.VISION_FAMILIES),
        ("qwen3_vl", {"rope_type": "linear", "factor": 2.0}),
    ],
    ids=str,
)
def test_a_scheme_that_a_stock_config_can_express_is_saved_as_a_stock_checkpoint(family, settings, tmp_path):
    theirs = stock_with(family, settings)
    model = mrope.patch(stock(family), scheme=mrope.load(theirs.config))
    model.save_pretrained(tmp_path)
    for same in (model, type(theirs).from_pretrained(tmp_path), from_pretrained(tmp_path)):
        assert_same(logits(same), logits(theirs))


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("variant", [None, "hope"])
@pytest.mark.parametrize("is_trainable", [True, False])
def test_an_adapter_loads_trainable_on_request(variant, is_trainable, tmp_path):
    stock().save_pretrained(tmp_path / "base")
    base = from_pretrained(tmp_path / "base")
    model = adapted(mrope.patch(base, scheme=mrope.load(base.config).variant(variant)) if variant else base)
    model.save_pretrained(tmp_path / "adapter")
    loaded = from_pretrained(tmp_path / "adapter", is_trainable=is_trainable)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad and is_trainable]
    assert [name for name, weight in loaded.named_parameters() if weight.requires_grad] == trained
    assert_same(logits(loaded), logits(model))


@pytest.mark.parametrize("variant", [None, "hope"])
def test_an_adapter_gets_the_revision_of_its_base_that_it_pins(variant, tmp_path):
    repository = tmp_path / "hub/models--someone--base"  # The hub's cache, as a download leaves it.
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "pinned"]):
        (repository / "refs" / revision).write_text(str(seed) * 40)
        stock(seed=seed).save_pretrained(repository / "snapshots" / (str(seed) * 40))
    offline = {"cache_dir": tmp_path / "hub", "local_files_only": True}
    base = from_pretrained("someone/base", revision="pinned", **offline)
    if variant:
        mrope.patch(base, scheme=mrope.load(base.config).variant(variant))
    model = adapted(base, revision="pinned")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)  # Or PEFT asks the hub.
    assert_same(logits(from_pretrained(tmp_path / "adapter", **offline)), logits(model))
