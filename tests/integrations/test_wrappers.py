"""Wrappers, models that place their own tokens, and the limits of latent attention and of windows."""

import copy
from functools import cache

import pytest
import torch
import transformers

import mrope
from examples import tiny
from mrope.integrations import from_pretrained
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    TALL_IMAGE,
    assert_same,
    assert_same_generation,
    generate,
    gradients,
    labelled,
    patched,
    stock,
)
from tests.schemes.stock import CANVAS_TOKENS, needs

MINICPM = ["minicpm_ocr", "minicpmv4_6", "minicpmv4_7"]
GENERATING = [*MINICPM, "glm_image"]
PLACEHOLDER, _, OPEN, CLOSE, OPEN_SLICE, CLOSE_SLICE, NEWLINE = CANVAS_TOKENS.values()
TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2, "image_size": 16}


def text_of(family):
    return tiny.config(family).text_config.to_dict()


def build(name):
    if name == "colqwen2":
        return transformers.ColQwen2ForRetrieval(
            transformers.ColQwen2Config(vlm_config=tiny.config("qwen2_vl"))
        )
    if name == "jev":
        return transformers.JevForDecision(
            transformers.JevConfig(text_config=text_of("qwen3_5"), hidden_size=64)
        )
    if name == "glm_image":
        config = transformers.GlmImageConfig(
            text_config=text_of("glm4v") | {"model_type": "glm_image_text", "vision_vocab_size": 16},
            vision_config=TOWER | {"depth": 1, "num_heads": 2},
            vq_config={"embed_dim": 8, "num_embeddings": 16, "latent_channels": 16},
            image_token_id=PLACEHOLDER,
            image_start_token_id=OPEN,
            image_end_token_id=CLOSE,
        )
        return transformers.GlmImageForConditionalGeneration(config)
    tower = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {"downsample_mode": "4x", "tie_word_embeddings": False, **CANVAS_TOKENS}
    config = transformers.AutoConfig.for_model(
        name, text_config=text_of("qwen3_5"), vision_config=tower, **settings
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.generation_config.suppress_tokens = list(CANVAS_TOKENS.values())
    return model


@cache
def _built(name):
    return tiny.randomized(lambda: build(name)).to(DEVICE)


def pair(name):
    """A stock model, a second one, and inputs with padding and images where it takes those."""
    needs(name)
    inputs = {key: value.to(DEVICE) for key, value in inputs_for(name).items()}
    return copy.deepcopy(_built(name)), copy.deepcopy(_built(name)), inputs


def rows_of(*rows):
    rows = [torch.tensor([row]) for row in rows]
    return tiny.batch([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows])


def inputs_for(name):
    torch.manual_seed(0)
    if name == "colqwen2":
        samples = [tiny.sample(_built(name).vlm, 2, grid, 3) for grid in (IMAGE, TALL_IMAGE)]
        pixels = torch.nn.utils.rnn.pad_sequence([sample["pixel_values"] for sample in samples], True)
        batch = tiny.batch(samples)
        return {key: batch[key] for key in ("input_ids", "attention_mask", "image_grid_thw")} | {
            "pixel_values": pixels
        }
    if name == "jev":
        question = {"marks": [[9]], "num_options": [[3]], "question_type_ids": [[2]]}
        return rows_of(list(range(30, 39))) | {key: torch.tensor(value) for key, value in question.items()}
    image = [OPEN, *[PLACEHOLDER] * 6, CLOSE]
    if name == "glm_image":
        return rows_of([40, *image, 41, 42, 43, OPEN], [*image, 44, OPEN]) | {
            "pixel_values": torch.randn(12, 12),
            "image_grid_thw": torch.tensor([[1, 2, 3], [1, 2, 2], [1, 3, 2], [1, 2, 3]]),
            "images_per_sample": torch.tensor([2, 2]),
        }
    crop = [OPEN_SLICE, *[PLACEHOLDER] * 6, CLOSE_SLICE]
    batch = rows_of([40, *image, *crop, NEWLINE, *crop, 41, 42], [43, 44, *image, 45])
    if name == "minicpmv4_7":
        batch["mm_token_type_ids"] = (batch["input_ids"] == PLACEHOLDER).long()
    sizes = torch.tensor([[4, 6]] * 3 + [[6, 4]], dtype=torch.int32)
    return batch | {"pixel_values": torch.randn(1, 3, 2, 2 * 24 * 4), "target_sizes": sizes}


def outputs(model, inputs):
    found = model(**inputs)
    values = found.embeddings if hasattr(found, "embeddings") else found.logits
    return values if "marks" in inputs else values[inputs["attention_mask"] == 1]


def forbid_stock_angles(model, monkeypatch):
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            monkeypatch.setattr(module._stock, "forward", None)


@pytest.mark.parametrize("name", ["jev", *GENERATING])
def test_outputs_gradients_and_generate_match_without_the_stock_angles(name, monkeypatch):
    def results(model):
        values = outputs(model, inputs)
        values.square().mean().backward()
        return values, {key: weight.grad for key, weight in model.named_parameters()}

    theirs, ours, inputs = pair(name)
    expected, generated = results(theirs), name in GENERATING and generate(theirs, inputs)
    forbid_stock_angles(mrope.patch(ours), monkeypatch)
    assert_same(results(ours), expected)
    if generated:
        assert_same_generation(generate(ours, inputs), generated)
    assert mrope.describe(ours).fast_paths["text attention"].on


@pytest.mark.parametrize("name", GENERATING)
@torch.no_grad()
def test_our_positions_are_those_that_the_model_runs_on(name):
    model, _, inputs = pair(name)
    ids, expected = mrope.load(model.config).positions(inputs).ids, outputs(model, inputs)
    assert_same(outputs(model, inputs | {"position_ids": ids}), expected)
    if name in tiny.MARKER_FAMILIES:
        assert (outputs(model, inputs | {"position_ids": ids[[0, 2, 1]]}) - expected).abs().max() > 0.01


@torch.no_grad()
def test_colqwen2_places_its_images_as_qwen2_vl_does(monkeypatch):
    theirs, ours, inputs = pair("colqwen2")
    types = (inputs["input_ids"] == theirs.config.vlm_config.image_token_id).long()
    ids, _ = theirs.vlm.base_model.get_rope_index(**inputs, mm_token_type_ids=types)
    counts = torch.arange(ids.shape[2], device=DEVICE).expand_as(ids[0])
    on_grids, counted = (outputs(theirs, inputs | {"position_ids": each}) for each in (ids, counts))
    assert (on_grids - counted).abs().max() > 0.01
    assert_same(outputs(theirs, inputs), counted)  # If this fails, the docs' note on ColQwen2 is out of date.
    forbid_stock_angles(mrope.patch(ours), monkeypatch)
    assert_same(outputs(ours, inputs), on_grids)
    assert_same(outputs(ours, inputs | {"position_ids": counts.expand(3, -1, -1)}), counted)


@pytest.mark.parametrize("name", ["colqwen2", "jev", "minicpmv4_6", "minicpmv4_7", "glm_image"])
@torch.no_grad()
def test_another_scheme_is_saved_and_unpatch_is_exact(name, tmp_path):
    theirs, ours, inputs = pair(name)
    own = mrope.load(ours.config)
    frequencies = own.text.frequencies[::-1]  # No stock setting gives these, and they show on text too.
    scheme = own.replace(text=mrope.Spec(own.text.head_dim, own.text.axes, frequencies))
    expected = outputs(mrope.patch(ours, scheme), inputs)
    assert (expected - outputs(theirs, inputs)).abs().max() > 0.01
    ours.save_pretrained(tmp_path)
    assert mrope.load(tmp_path) == scheme
    assert_same(outputs(from_pretrained(tmp_path).to(DEVICE), inputs), expected)
    with pytest.raises((KeyError, ValueError), match="from_pretrained"):
        type(theirs).from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="stock scheme"):
        mrope.unpatch(ours)
    assert torch.equal(outputs(ours, inputs), outputs(theirs, inputs))


def test_what_needs_our_placement_is_refused():
    _, model, _ = pair("glm_image")
    with pytest.raises(ValueError, match="own code places its tokens"):
        mrope.patch(model, "videorope")
    assert not mrope.describe(model).patched
    with pytest.raises(ValueError, match="places its own"):
        mrope.PackingCollator(model.config)
    with pytest.raises(ValueError, match="take its positions from mrope"):
        mrope.StreamingCache(mrope.patch(model), 2)
    with pytest.raises(ValueError, match="plain grids"):
        mrope.patch(pair("minicpmv4_7")[0], prune_video=0.1)


def test_latent_attention_is_neither_streamed_nor_pruned():
    needs("hy_v4_vl")
    with pytest.raises(ValueError, match="cache whole keys"):
        mrope.StreamingCache(patched("hy_v4_vl"), 2)
    with pytest.raises(ValueError, match="plain grids"):
        mrope.patch(stock("hy_v4_vl"), prune_video=0.1)


@pytest.mark.parametrize("family", ["qwen3_moe", "cohere_compass"])
def test_a_sliding_window_holds_in_packed_and_shared_rows(family):
    needs(family)
    theirs = stock(family, sliding_window=4, use_sliding_window=True)
    samples = [labelled(tiny.sample(theirs, length)) for length in (20, 17, 9)]  # They share a prefix.
    batch, ours = tiny.batch(samples, "right"), mrope.patch(copy.deepcopy(theirs))
    expected = gradients(theirs, batch)
    assert_same(gradients(ours, batch | {"use_cache": False}), expected)
    assert_same(gradients(ours, mrope.PackingCollator(ours.config)(samples)), expected)
