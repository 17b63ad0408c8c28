"""Configs from which vLLM builds another rotation than transformers, which is the one that we read.

Each case is held against vLLM itself in tests/engines.
"""

from mrope.schemes.configs import find_decoder, text_section
from mrope.schemes.keys import stated_rope
from mrope.schemes.sources import Checkpoint
from mrope.schemes.stored import STORED_KEY

# vLLM sizes their table for four times the trained length, and YaRN then takes that for the trained length.
_FOURFOLD_TABLE = ("qwen2_vl", "qwen2_5_vl")
# vLLM's own classes for these hand the config's rotary settings on as they stand.
_READ_AS_STATED = (*_FOURFOLD_TABLE, "qwen3_vl", "qwen3_vl_moe")


def engine_warnings(checkpoint: Checkpoint) -> list[str]:
    """A preset states only what differs from the class defaults, and no engine reads it."""
    config, model_type = checkpoint.config, checkpoint.config.get("model_type")
    if checkpoint.preset or config.get(STORED_KEY) is not None or model_type not in _READ_AS_STATED:
        return []
    rope, allocation = stated_rope(text_section(config)), find_decoder(config)[0].allocation
    kind, warnings = rope.get("rope_type", "default"), []
    if "mrope_section" not in rope:
        warnings.append(
            "the config has no mrope_section. transformers takes the sections of its class, but vLLM builds "
            "1D RoPE. State them in the rotary settings."
        )
    if kind not in ("default", "mrope", "yarn"):
        warnings.append(f"under {kind} scaling, vLLM builds 1D RoPE, which cannot take the three axes.")
    if allocation == "interleaved" and not rope.get("mrope_interleaved"):
        warnings.append(
            "the config does not set mrope_interleaved. transformers runs it interleaved all the same, but "
            'vLLM runs it chunked. Add "mrope_interleaved": true to the rotary settings.'
        )
    if allocation == "chunked" and rope.get("mrope_interleaved"):
        warnings.append(
            "the config sets mrope_interleaved. transformers ignores that and runs it chunked, but vLLM runs "
            "it interleaved. Remove the key."
        )
    if kind == "yarn" and model_type in _FOURFOLD_TABLE:
        warnings.append(
            "vLLM computes this family's YaRN for four times original_max_position_embeddings, so it slows "
            "other pairs than transformers does."
        )
    return warnings
