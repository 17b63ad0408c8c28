"""A small config for each architecture that `mrope.patch` takes."""

from dataclasses import dataclass, field
from typing import Any

import transformers

MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
Settings = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """How a family's small config and its processor's output differ from the rest."""

    vision: Settings
    text: Settings = field(default_factory=dict)
    top: Settings = field(default_factory=dict)
    spatial_share: float = 3 / 8  # Of the pairs, for each of h and w.
    section_order: str = "thw"
    projected_width: str | None = "out_hidden_size"  # The tower's key for the decoder's width.
    markers: tuple[str, ...] = tuple(MARKERS)  # They are the last tokens of the vocabulary.
    video: str | None = "whole"  # Or "frames", each between markers of its own.
    timing: str | None = None


_TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GLM_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ERNIE_EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": [32, 16]}
_HYBRID = {
    "head_dim": 64,
    "rms_norm_eps": 1e-3,  # Random linear attention has outputs near 0, whose norm would magnify rounding.
    "rope_parameters": {"partial_rotary_factor": 0.25},
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_HALF_WIDTH = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_parameters": {"partial_rotary_factor": 0.5},
}

_SIZES = {"hidden_size": 48, "intermediate_size": 64, "patch_size": 4}
_TOWER = _SIZES | {"depth": 2, "num_heads": 2}
_SIGLIP = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_WINDOWED = _TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
_LEARNED = _TOWER | {"num_position_embeddings": 64}
_DEEPSTACK = _LEARNED | {"deepstack_visual_indexes": [0]}
_AUDIO = {
    "num_mel_bins": 8,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "d_model": 16,
    "output_dim": _TEXT["hidden_size"],
}

_BY_KIND = tuple(f"{kind}{end}_token_id" for end in ("_start", "_end", "") for kind in ("image", "video"))
_WITH_AUDIO = ("audio_start_token_id", "audio_end_token_id", "audio_token_id", *MARKERS)
_QWEN3: Settings = {"spatial_share": 5 / 16, "video": "frames"}
_GLM: Settings = {"vision": _TOWER | {"image_size": 32}, "markers": _BY_KIND, "video": "frames"}
_OMNI: Settings = {"markers": _WITH_AUDIO, "timing": "video_second_per_grid"}

TEXT_FAMILIES = ("llama", "qwen2", "qwen3")
VISION = {
    "qwen2_vl": Family(_TOWER | {"embed_dim": 48, "mlp_ratio": 2}, projected_width="hidden_size"),
    "qwen2_5_vl": Family(_WINDOWED | {"tokens_per_second": 2}, timing="second_per_grid_ts"),
    "qwen3_vl": Family(_DEEPSTACK, **_QWEN3),
    "qwen3_vl_moe": Family(_DEEPSTACK, _EXPERTS, **_QWEN3),
    "qwen3_5": Family(_LEARNED, _HYBRID, **_QWEN3),
    "qwen3_5_moe": Family(_LEARNED, _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}, **_QWEN3),
    "qwen2_5_omni": Family(_WINDOWED, top={"audio_config": _AUDIO, "position_id_per_seconds": 3}, **_OMNI),
    "qwen3_omni_moe": Family(
        _DEEPSTACK,
        _EXPERTS,
        {"audio_config": _AUDIO | {"downsample_hidden_size": 4}, "position_id_per_seconds": 3},
        spatial_share=5 / 16,
        **_OMNI,
    ),
    "glm4v": Family(text=_HALF_WIDTH, **_GLM),
    "glm4v_moe": Family(text=_HALF_WIDTH | _GLM_EXPERTS, **_GLM),
    "glm46v": Family(text=_HALF_WIDTH, **_GLM),
    "glm_ocr": Family(**_GLM),
    "ernie4_5_vl_moe": Family(
        _TOWER, _ERNIE_EXPERTS, section_order="hwt", projected_width=None, markers=_BY_KIND
    ),
    "paddleocr_vl": Family(_SIGLIP | {"image_size": 32}, projected_width=None, video=None),
    "cosmos3_edge": Family(
        _SIGLIP | {"num_patches": 64}, top={"projector_hidden_size": 32}, projected_width=None, **_QWEN3
    ),
    "cosmos3_omni": Family(_DEEPSTACK, **_QWEN3),
}


def family_of(config: Any) -> Family | None:
    """None for a model of text alone."""
    return VISION.get(config.model_type.removesuffix("_thinker"))


def config(family: str, base: float = 100.0, vision: Settings | None = None, **text: Any) -> Any:
    """`text` and `vision` replace settings of the decoder and the tower. An Omni model is its thinker.

    The base is low, so that every pair turns visibly within a few positions.
    """
    row = VISION.get(family, Family({}))
    rope = {"rope_type": "default", "rope_theta": base, **row.text.get("rope_parameters", {})}
    rope |= text.get("rope_parameters", {})
    text = {**_TEXT, **row.text, **text, "rope_parameters": rope}
    text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])
    if family in TEXT_FAMILIES:
        return transformers.AutoConfig.for_model(family, **text)

    pairs = int(text["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
    spatial = int(pairs * row.spatial_share)
    rope["mrope_section"] = [pairs - 2 * spatial if axis == "t" else spatial for axis in row.section_order]
    widths = {row.projected_width: text["hidden_size"]} if row.projected_width else {}
    first_marker = text["vocab_size"] - len(row.markers)
    return transformers.AutoConfig.for_model(
        f"{family}_thinker" if "audio_config" in row.top else family,
        text_config=text,
        vision_config={**row.vision, **widths, **(vision or {})},
        tie_word_embeddings=False,
        **row.top,
        **{name: first_marker + index for index, name in enumerate(row.markers)},
    )
