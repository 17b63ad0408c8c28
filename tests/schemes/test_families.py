"""Every family, against its own transformers classes."""

import copy
import random

import pytest
import torch

import mrope
from examples import tiny
from mrope.schemes.configs import find_decoder
from tests.schemes.stock import (
    OMNI,
    POSITION,
    WITHOUT_MARKERS,
    assert_same_angles,
    config_of,
    document_of,
    random_batch,
    rotary_class,
    stock_model,
    stock_positions,
    tables_of,
)


class Seen(Exception):
    """Carries the ids out of a tower that has no weights to go on with."""


def assert_same_ids(scheme, model, batch, soundtracks=False):
    ids, deltas = stock_positions(model, batch, soundtracks=soundtracks)
    for given in (batch, batch | {"mm_token_type_ids": None}):
        positions = scheme.positions(given)
        torch.testing.assert_close((positions.ids, positions.deltas), (ids, deltas), rtol=0, atol=0)
    return ids


def assert_same_text_rotation(spec, model, ids):
    rotary, modeling = rotary_class(model, vision=False)
    text = model.config.text_config
    assert_same_angles(spec, *tables_of(rotary, text, torch.ones(1), POSITION.view(3, 1, 1)))
    q, k = torch.randn(2, ids.shape[1], 2, ids.shape[2], spec.head_dim)
    if hasattr(text, "qk_rope_head_dim"):  # It writes the first channel of every pair, and then the second.
        halves = modeling.apply_rotary_pos_emb_interleave(q, k, *rotary(text)(q, ids))
        expected = tuple(torch.stack(x.chunk(2, -1), -1).flatten(-2) for x in halves)
    else:
        expected = modeling.apply_rotary_pos_emb(q, k, *tables_of(rotary, text, q, ids))
    # The error is that of transformers' float32 angles.
    rotated = mrope.Rope(spec)(q, k, ids, heads_first=True)
    torch.testing.assert_close(rotated, expected, rtol=0, atol=1e-6 * ids.max().item())


def tower_ids(model, rotary, grids):
    """The ids that the tower itself hands to its rotary module."""

    def stop(module, arguments):
        raise Seen(arguments[1])

    tower = next(each for each in model.modules() if rotary in map(type, each.children()))
    tower = copy.deepcopy(tower).to_empty(device="cpu")
    next(each for each in tower.children() if type(each) is rotary).register_forward_pre_hook(stop)
    config, patches = model.config.vision_config, int(grids.prod(1).sum())
    if "Paddle" in rotary.__name__:  # Its rotary module sits past the patch embedding.
        width = config.hidden_size
    else:
        width = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    with pytest.raises(Seen) as seen:
        tower(torch.zeros(patches, width), grid_thw=grids)
    return seen.value.args[0]


def assert_same_tower_rotation(scheme, model, grids):
    rotary, modeling = rotary_class(model, vision=True)
    if rotary is None:
        assert scheme.vision is None
        return
    tables, ids = rotary(model.config.vision_config), scheme.vision_ids(grids)
    assert torch.equal(ids.T, tower_ids(model, rotary, grids))
    assert_same_angles(scheme.vision, *tables(torch.ones(1), POSITION[None, 1:]))
    q, k = torch.randn(2, ids.shape[1], 2, scheme.vision.head_dim)
    expected = modeling.apply_rotary_pos_emb_vision(q, k, *tables(q, ids.T))
    torch.testing.assert_close(mrope.Rope(scheme.vision)(q, k, ids), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", WITHOUT_MARKERS)
def test_ids_and_rotation_equal_the_familys_own(family):
    model, scheme, chance = stock_model(family), mrope.load(document_of(family)), random.Random(family)
    assert mrope.load(config_of(document_of(family))) == scheme == mrope.load(model.config)
    assert mrope.load(model.config.text_config) == mrope.Scheme(scheme.text)
    for soundtracks in [False, family in OMNI] * 8:
        batch = random_batch(chance, family, model.config, soundtracks=soundtracks)
        ids = assert_same_ids(scheme, model, batch, soundtracks)
    torch.manual_seed(0)
    assert_same_text_rotation(scheme.text, model, ids)
    assert_same_tower_rotation(scheme, model, batch["video_grid_thw"])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_5_omni", {"position_id_per_seconds": 7, "seconds_per_chunk": 1}),
        ("qwen2_5_omni", {"image_token_index": 5, "video_token_index": 6, "audio_token_index": 7}),
        ("qwen3_omni_moe", {"position_id_per_seconds": 13, "audio_token_id": 151_675}),
    ],
)
def test_audio_at_other_rates_and_token_ids(family, settings):
    model, chance = stock_model(family, **settings), random.Random(0)
    scheme = mrope.load(document_of(family, **settings))
    for soundtracks in [False, True] * 40:
        batch = random_batch(chance, family, model.config, soundtracks=soundtracks)
        assert_same_ids(scheme, model, batch, soundtracks)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_rows_norm_and_gate_are_the_models_own(family):
    model = tiny.model(family)
    decoder, _ = find_decoder(model.config.to_dict())
    attention, text = model.get_decoder().layers[-1].self_attn, model.config.get_text_config()
    assert hasattr(attention, "q_norm") == decoder.qk_norm
    assert hasattr(attention, "q_proj") == (decoder.slice_key is None)
    if decoder.slice_key is None:
        assert attention.q_proj.out_features == text.num_attention_heads * text.head_dim * (1 + decoder.gated)
    media = [] if family in tiny.TEXT_FAMILIES else [(1, 4, 6)]
    assert model(**tiny.sample(model, 3, *media, 2)).logits.isfinite().all()


@pytest.mark.parametrize("family", ["qwen4", "qwen4_exp"])
def test_a_class_fits_its_default_sections_to_a_whole_head(family):
    document = document_of(family, {"rope_parameters": {}})
    rotary, _ = rotary_class(stock_model(family), vision=False)
    tables = rotary(config_of(document).text_config)(torch.ones(1), POSITION.view(3, 1, 1))
    assert_same_angles(mrope.load(document).text, *tables)
