"""Scaling in configs, against transformers' rotary modules."""

from importlib import import_module

import pytest
import torch

import mrope
from examples.tiny_configs import rotary_share
from tests.schemes.stock import FAMILIES, POSITION, assert_same_angles, config_of, document_of

ORIGINAL = "original_max_position_embeddings"
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 50 for pair in range(32)],
    "long_factor": [1.0 + pair for pair in range(32)],
    ORIGINAL: 512,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = [
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 1.0, ORIGINAL: 512},
    LONGROPE,
    LONGROPE | {"factor": 16.0},
    LONGROPE | {"factor": 1.0},
    LONGROPE | {"attention_factor": 1.3},
    LLAMA3,
    LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 9.0, ORIGINAL: 512},
    {"rope_type": "proportional", "partial_rotary_factor": 1.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512},
]
# Each rotates 32 pairs: the whole head, a quarter of it, and half of it in adjacent pairs.
MODELS = {
    "llama": ("LlamaRotaryEmbedding", 1, {}),
    "qwen3_vl": ("Qwen3VLTextRotaryEmbedding", 1, {"mrope_section": [12, 11, 9]}),
    "qwen3_5": ("Qwen3_5TextRotaryEmbedding", 4, {}),
    "glm4v": ("Glm4vTextRotaryEmbedding", 2, {}),
}


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_scalings_equal_transformers_at_every_length(family, scaling):
    rotary, parts, sections = MODELS[family]
    parts = 1 if scaling["rope_type"] == "proportional" else parts  # Its table spans the head.
    document = {
        "model_type": family if family == "llama" else f"{family}_text",
        "head_dim": 64 * parts,
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_theta": 5e4, "partial_rotary_factor": 1 / parts, **sections, **scaling},
    }
    spec, config = mrope.load(document).text, config_of(document)
    assert mrope.load(config).text == spec
    rotary = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), rotary)
    for length in (4, 512, 513, 2048, 2049, 30_000):
        ids = torch.stack([POSITION, torch.full((3,), length - 1)], dim=1)[:, None]
        # A new module each time, since theirs remembers the longest call.
        cos, sin = rotary(config)(torch.ones(1), ids[0] if family == "llama" else ids)
        assert_same_angles(spec.at_length(length), cos[:, 0], sin[:, 0])


@pytest.mark.parametrize("family", [name for name, row in FAMILIES.items() if row.decoder.scalable])
def test_an_absent_length_is_the_classs_own(family):
    text = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
    text["partial_rotary_factor"] = rotary_share(FAMILIES[family].decoder)
    document = document_of(family, text)
    config = config_of(document)
    longest = getattr(config, "thinker_config", config).text_config.max_position_embeddings
    assert mrope.load(document).text.stretch.original_length == longest


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_type": "linear"}, "linear scaling needs a factor"),
        ({"rope_type": "dynamic", "factor": None}, "factor must be a finite number; got None"),
        ({"rope_type": "llama3", "factor": 8}, "llama3 scaling needs a low_freq_factor"),
        ({"rope_type": "longrope", "short_factor": [1] * 64}, "longrope scaling needs a long_factor"),
        (LONGROPE, "must hold 64 numbers; got 32"),
        (LONGROPE | {ORIGINAL: 1}, f"{ORIGINAL} must be above 1"),
        ({"rope_type": "linear", "factor": 2, "partial_rotary_factor": 0.5}, "must be 1 under linear"),
    ],
)
def test_incomplete_scalings_are_refused(rope, message):
    with pytest.raises(ValueError, match=message):
        mrope.load({"model_type": "llama", "rope_scaling": rope})
