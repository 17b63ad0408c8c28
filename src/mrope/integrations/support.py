"""Which releases and models of transformers can be patched."""

import re
from dataclasses import dataclass
from types import ModuleType

OLDEST, TOO_NEW = (5, 17), (6, 0)


@dataclass(frozen=True)
class Classes:
    """The names of a family's classes in its modeling module. The last two are for models with a tower."""

    decoder: str
    attention: str
    qk_norm: str | None = None
    multimodal: str | None = None
    vision_attention: str | None = None


FAMILIES = {
    "llama": Classes("LlamaModel", "LlamaAttention"),
    "qwen2": Classes("Qwen2Model", "Qwen2Attention"),
    "qwen3": Classes("Qwen3Model", "Qwen3Attention", "Qwen3RMSNorm"),
    "qwen2_vl": Classes("Qwen2VLTextModel", "Qwen2VLAttention", None, "Qwen2VLModel", "VisionAttention"),
    "qwen2_5_vl": Classes(
        "Qwen2_5_VLTextModel", "Qwen2_5_VLAttention", None, "Qwen2_5_VLModel", "Qwen2_5_VLVisionAttention"
    ),
    "qwen3_vl": Classes(
        "Qwen3VLTextModel",
        "Qwen3VLTextAttention",
        "Qwen3VLTextRMSNorm",
        "Qwen3VLModel",
        "Qwen3VLVisionAttention",
    ),
}


def require_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers; install it with: pip install 'mrope[hf]'") from error
    release = tuple(int(part) for part in re.findall(r"\d+", transformers.__version__)[:2])
    if not OLDEST <= release < TOO_NEW:
        raise ImportError(
            f"mrope supports transformers from {OLDEST[0]}.{OLDEST[1]} and below {TOO_NEW[0]}; got "
            f"{transformers.__version__}. Install one with: pip install 'mrope[hf]'"
        )
    return transformers
