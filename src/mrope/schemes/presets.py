"""Published checkpoints. Their configs are given as far as they differ from the class defaults."""

from typing import Any

from mrope.schemes.scheme import Scheme
from mrope.spec import Spec


def _diffusion(sections: tuple[int, int, int], base: float = 10_000) -> Scheme:
    return Scheme(Spec.axial(128, sections=sections, base=base, pairing="adjacent"))


PRESETS: dict[str, dict[str, Any] | Scheme] = {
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
    "qwen3.5": {"model_type": "qwen3_5", "text_config": {"rope_theta": 1e7}},
    "qwen2.5-omni": {"model_type": "qwen2_5_omni_thinker", "vision_config": {"hidden_size": 1280}},
    "qwen3-omni": {
        "model_type": "qwen3_omni_moe_thinker",
        "text_config": {"head_dim": 128},
        "audio_token_id": 151_675,
        "position_id_per_seconds": 13,
    },
    "glm-4.1v": {"model_type": "glm4v", "text_config": {"partial_rotary_factor": 0.5}},
    "wan": _diffusion((22, 21, 21)),
    "flux": _diffusion((8, 28, 28)),
    "hunyuan-video": _diffusion((8, 28, 28), base=256),
}
