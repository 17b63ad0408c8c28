"""One row of data for each model family, and the presets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mrope.positions.rule import VideoTime
from mrope.spec import Spec


@dataclass(frozen=True)
class Family:
    """What a `model_type` fixes, and what its transformers class assumes for keys that a config lacks."""

    text: Mapping[str, Any]
    allocate: Callable[..., Spec] | None = None  # Takes the sections; None for 1D RoPE.
    video_time: VideoTime | None = None  # None for a model of text alone.
    vision: Mapping[str, Any] = field(default_factory=dict)
    vision_width_key: str = "hidden_size"
    tokens: Mapping[str, int] = field(default_factory=dict)
    may_be_flat: bool = False  # Without a text_config, its keys are read from the top level.


_LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "max_position_embeddings": 2048, "rope_theta": 1e4}
_QWEN2 = _LLAMA | {"max_position_embeddings": 32_768}
_QWEN3 = _QWEN2 | {"head_dim": 128}
_QWEN2_VL = _QWEN2 | {
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "rope_theta": 1e6,
    "mrope_section": (16, 24, 24),
}
_QWEN3_VL = _QWEN3 | {"max_position_embeddings": 128_000, "rope_theta": 5e5, "mrope_section": (24, 20, 20)}
_TOWER = {"num_heads": 16, "spatial_merge_size": 2, "rope_theta": 1e4}
_QWEN_TOKENS = {"image_token_id": 151_655, "video_token_id": 151_656}

FAMILIES = {
    "llama": Family(_LLAMA),
    "qwen2": Family(_QWEN2),
    "qwen3": Family(_QWEN3),
    "qwen2_vl": Family(
        _QWEN2_VL,
        Spec.chunked,
        "frames",
        vision=_TOWER | {"embed_dim": 1280},
        vision_width_key="embed_dim",
        tokens=_QWEN_TOKENS,
        may_be_flat=True,
    ),
    "qwen2_5_vl": Family(
        _QWEN2_VL,
        Spec.chunked,
        "seconds",
        vision=_TOWER | {"hidden_size": 3584, "tokens_per_second": 4},
        tokens=_QWEN_TOKENS,
        may_be_flat=True,
    ),
    "qwen3_vl": Family(
        _QWEN3_VL, Spec.interleaved, "timestamps", vision=_TOWER | {"hidden_size": 1152}, tokens=_QWEN_TOKENS
    ),
}
# A text_config on its own gives the text rotation, and nothing about images.
FAMILIES |= {f"{name}_text": Family(row.text, row.allocate) for name, row in FAMILIES.items() if row.vision}

# Published checkpoints, as far as they differ from the class defaults.
PRESETS: dict[str, dict[str, Any]] = {
    "llama-2": {"model_type": "llama"},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3": {"model_type": "qwen3", "rope_theta": 1e6},
    "qwen2-vl": {"model_type": "qwen2_vl"},
    "qwen2.5-vl": {
        "model_type": "qwen2_5_vl",
        "vision_config": {"hidden_size": 1280, "tokens_per_second": 2},
    },
    "qwen3-vl": {"model_type": "qwen3_vl", "text_config": {"rope_theta": 5e6}},
    "qwen3-vl-2b": {
        "model_type": "qwen3_vl",
        "text_config": {"rope_theta": 5e6},
        "vision_config": {"hidden_size": 1024},
    },
}
