"""`verify` on the installed transformers."""

import functools
import json

import pytest
import torch
import transformers
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

import mrope
from mrope.schemes.families import FAMILIES, TEXT_FAMILIES
from tests.schemes.stock import WITH_GRIDS, smallest_config

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))


def causes(*arguments, **options):
    return {fault.cause for fault in mrope.verify(*arguments, **options).faults}


@pytest.mark.skipif(RELEASE < (5, 27), reason="older releases have faults, and lack some families")
@pytest.mark.parametrize("family", [*FAMILIES, *TEXT_FAMILIES, "qwen3_vl_text"])
def test_every_family_passes(family):
    config = smallest_config(family) if family in FAMILIES else {"model_type": family}
    report = mrope.verify(config, dtype=torch.bfloat16)
    assert report.faults == []
    assert report.skipped == []
    assert len(report.checked) == 1 + (family in WITH_GRIDS)
    if mrope.load(config).vision:
        assert mrope.verify(config, vision=True).faults == []


@pytest.mark.skipif(RELEASE != (5, 17), reason="needs transformers 5.17")
def test_the_two_faults_of_5_17():
    assert causes("qwen2.5-vl") == {"time_rounded", "text_inside_video"}
    assert causes("qwen2-vl") == {"text_inside_video"}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
)
def test_a_scaled_checkpoint_in_utf_16(tmp_path, scaling):
    config = {"model_type": "qwen3_vl", "text_config": {"rope_scaling": scaling}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-16")
    report = mrope.verify(tmp_path)
    assert report.faults == []
    assert report.found.frequencies[-1] < 0.5 * mrope.load({"model_type": "qwen3_vl"}).text.frequencies[-1]


def test_it_is_the_installed_code_that_runs(monkeypatch):
    assert causes("qwen3-vl") == set()
    rotate_half, get_rope_index = qwen3_vl.rotate_half, qwen3_vl.Qwen3VLModel.get_rope_index

    @functools.wraps(get_rope_index)
    def swapped(self, **batch):
        ids, deltas = get_rope_index(self, **batch)
        return ids[[0, 2, 1]], deltas

    monkeypatch.setattr(qwen3_vl, "rotate_half", lambda x: -rotate_half(x))
    monkeypatch.setattr(qwen3_vl.Qwen3VLModel, "get_rope_index", swapped)
    assert causes("qwen3-vl") == {"direction", "grid"}
    assert causes("qwen3-vl", vision=True) == {"direction"}


def test_a_model_that_was_cast_to_bf16():
    config = qwen3_vl.Qwen3VLTextConfig()
    rotary = qwen3_vl.Qwen3VLTextRotaryEmbedding(config).to(torch.bfloat16)

    def rotate(x, ids):
        return qwen3_vl.apply_rotary_pos_emb(x, x, *rotary(x, ids), unsqueeze_dim=2)[0]

    assert causes(config, rotate, dtype=torch.bfloat16) == {"rounded_frequencies"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": "many"}, "refuses this config"),
        ({"num_hidden_layers": 10**12}, "'num_hidden_layers' may be at most 65,536"),
        ({"num_labels": 10**12}, "'num_labels' may be at most 65,536"),
        ({"notes": json.loads("[" * 600 + "]" * 600)}, "nested too deeply"),
    ],
)
def test_a_config_that_transformers_cannot_take(settings, message):
    with pytest.raises(ValueError, match=message):
        mrope.verify({"model_type": "qwen3_vl", "text_config": settings})
