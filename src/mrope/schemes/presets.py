"""One row of data for each published checkpoint that has a short name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mrope.schemes.scheme import Scheme
from mrope.spec import Spec


class Resizing(NamedTuple):
    """A processor's class and its published settings, which are far from the class defaults."""

    class_name: str
    patch_size: int
    min_pixels: int
    max_pixels: int


@dataclass(frozen=True)
class Preset:
    """`source` is the config where it differs from the class defaults, or a scheme if there is no class."""

    source: Mapping[str, Any] | Scheme
    heads: tuple[int, int] | None = None  # Query heads and KV heads.
    processors: Mapping[str, Resizing] = field(default_factory=dict)  # For "image" and for "video".


def _qwen2_processors(patch_size: int) -> dict[str, Resizing]:
    return {
        "image": Resizing("Qwen2VLImageProcessor", patch_size, 3136, 12_845_056),
        "video": Resizing("Qwen2VLVideoProcessor", patch_size, 3136, 12_845_056),
    }


_QWEN3_PROCESSORS = {
    "image": Resizing("Qwen2VLImageProcessor", 16, 65_536, 16_777_216),
    "video": Resizing("Qwen3VLVideoProcessor", 16, 4096, 25_165_824),
}


def _diffusion(sections: tuple[int, int, int], base: float = 10_000) -> Preset:
    return Preset(Scheme(Spec.axial(128, sections=sections, base=base, pairing="adjacent")))


PRESETS = {
    "llama-2": Preset({"model_type": "llama"}, (32, 32)),
    "qwen2": Preset({"model_type": "qwen2", "rope_theta": 1e6}, (28, 4)),
    "qwen3": Preset({"model_type": "qwen3", "rope_theta": 1e6}, (32, 8)),
    "qwen2-vl": Preset({"model_type": "qwen2_vl"}, (28, 4), _qwen2_processors(14)),
    "qwen2.5-vl": Preset(
        {"model_type": "qwen2_5_vl", "vision_config": {"hidden_size": 1280, "tokens_per_second": 2}},
        (28, 4),
        _qwen2_processors(14),
    ),
    "qwen3-vl": Preset(
        {"model_type": "qwen3_vl", "text_config": {"rope_theta": 5e6}}, (32, 8), _QWEN3_PROCESSORS
    ),
    "qwen3-vl-2b": Preset(
        {
            "model_type": "qwen3_vl",
            "text_config": {"rope_theta": 5e6},
            "vision_config": {"hidden_size": 1024},
        },
        (16, 8),
        _QWEN3_PROCESSORS,
    ),
    "qwen3.5": Preset(
        {"model_type": "qwen3_5", "text_config": {"rope_theta": 1e7}}, (24, 4), _QWEN3_PROCESSORS
    ),
    "qwen2.5-omni": Preset(
        {"model_type": "qwen2_5_omni_thinker", "vision_config": {"hidden_size": 1280}},
        (28, 4),
        _qwen2_processors(14),
    ),
    "qwen3-omni": Preset(
        {
            "model_type": "qwen3_omni_moe_thinker",
            "text_config": {"head_dim": 128},
            "audio_token_id": 151_675,
            "position_id_per_seconds": 13,
        },
        (32, 4),
        _qwen2_processors(16),
    ),
    "glm-4.1v": Preset(
        {"model_type": "glm4v", "text_config": {"partial_rotary_factor": 0.5}},
        (32, 2),
        {
            "image": Resizing("Glm4vImageProcessor", 14, 12_544, 9_633_792),
            "video": Resizing("Glm4vVideoProcessor", 14, 12_544, 47_040_000),
        },
    ),
    "wan": _diffusion((22, 21, 21)),
    "flux": _diffusion((8, 28, 28)),
    "hunyuan-video": _diffusion((8, 28, 28), base=256),
}
