"""Which models of transformers can be patched."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Stack:
    """A decoder or a vision tower: its classes, by name, and how its attention differs from Llama's."""

    model: str
    attention: str | None = None  # None if it rotates nothing.
    qk_norm: str | None = None
    norm_offset: float = 0.0
    gated: bool = False  # Each head of q_proj holds a query, then a gate for the head's output.
    recurrent: str | None = None  # What some layers have in place of attention.
    projections: tuple[str, ...] = ("qkv", "proj")  # A tower's: those into attention, then the one out.
    returns_weights: bool = False  # A tower's attention may return a pair.


@dataclass(frozen=True)
class Family:
    """`joined` holds the decoder and the towers, and gives tokens their positions."""

    module: str
    decoder: Stack
    tower: Stack | None = None
    joined: tuple[str, ...] = ()  # The first of these that the installed release has.
    stacks_from: str | None = None  # The family whose decoder and tower it borrows.
    audio_tower: str | None = None


def _regular(module: str, prefix: str, decoder: Stack | None = None, **text: Any) -> Family:
    """Most families name their classes alike."""
    decoder = decoder or Stack(f"{prefix}TextModel", f"{prefix}TextAttention", **text)
    tower = Stack(f"{prefix}VisionModel", f"{prefix}VisionAttention")
    return Family(module, decoder, tower, (f"{prefix}Model",))


def _hybrid(module: str, prefix: str) -> Family:
    classes = (f"{prefix}TextModel", f"{prefix}Attention", f"{prefix}RMSNorm")
    decoder = Stack(*classes, norm_offset=1.0, gated=True, recurrent=f"{prefix}GatedDeltaNet")
    return _regular(module, prefix, decoder)


def _omni(module: str, prefix: str, attention: str, qk_norm: str | None = None, **tower: Any) -> Family:
    return Family(
        module,
        Stack(f"{prefix}ThinkerTextModel", attention, qk_norm),
        Stack(f"{prefix}VisionEncoder", f"{prefix}VisionAttention", **tower),
        (f"{prefix}ThinkerModel", f"{prefix}ThinkerForConditionalGeneration"),
        audio_tower=f"{prefix}AudioEncoder",
    )


_QWEN3_VL = _regular("qwen3_vl", "Qwen3VL", qk_norm="Qwen3VLTextRMSNorm")
_GLM4V = _regular("glm4v", "Glm4v")
_ROWS = (
    Family("llama", Stack("LlamaModel", "LlamaAttention")),
    Family("qwen2", Stack("Qwen2Model", "Qwen2Attention")),
    Family("qwen3", Stack("Qwen3Model", "Qwen3Attention", "Qwen3RMSNorm")),
    Family(
        "qwen2_vl",
        Stack("Qwen2VLTextModel", "Qwen2VLAttention"),
        Stack("Qwen2VisionTransformerPretrainedModel", "VisionAttention"),
        ("Qwen2VLModel",),
    ),
    Family(
        "qwen2_5_vl",
        Stack("Qwen2_5_VLTextModel", "Qwen2_5_VLAttention"),
        Stack("Qwen2_5_VisionTransformerPretrainedModel", "Qwen2_5_VLVisionAttention"),
        ("Qwen2_5_VLModel",),
    ),
    _QWEN3_VL,
    _regular("qwen3_vl_moe", "Qwen3VLMoe", qk_norm="Qwen3VLMoeTextRMSNorm"),
    _hybrid("qwen3_5", "Qwen3_5"),
    _hybrid("qwen3_5_moe", "Qwen3_5Moe"),
    _omni("qwen2_5_omni", "Qwen2_5Omni", "Qwen2_5OmniAttention", projections=("q", "k", "v", "proj")),
    _omni(
        "qwen3_omni_moe", "Qwen3OmniMoe", "Qwen3OmniMoeThinkerTextAttention", "Qwen3OmniMoeThinkerTextRMSNorm"
    ),
    _GLM4V,
    _regular("glm4v_moe", "Glm4vMoe"),
    replace(_GLM4V, module="glm46v", joined=("Glm46VModel",), stacks_from="glm4v"),
    replace(
        _regular("glm_ocr", "GlmOcr"),
        tower=Stack("GlmOcrVisionModel", "GlmOcrVisionAttention", "GlmOcrRMSNorm"),
    ),
    replace(
        _regular("ernie4_5_vl_moe", "Ernie4_5_VLMoe"),
        tower=Stack("Ernie4_5_VLMoeVisionTransformerPretrainedModel", "Ernie4_5_VLMoeVisionAttention"),
    ),
    Family(
        "paddleocr_vl",
        Stack("PaddleOCRTextModel", "PaddleOCRAttention"),
        Stack(
            "PaddleOCRVisionModel",
            "PaddleOCRVisionAttention",
            projections=("q_proj", "k_proj", "v_proj", "out_proj"),
            returns_weights=True,
        ),
        ("PaddleOCRVLModel",),
    ),
    replace(_regular("cosmos3_edge", "Cosmos3Edge"), tower=Stack("Cosmos3EdgeVisionModel")),
    replace(_QWEN3_VL, module="cosmos3_omni", joined=("Cosmos3OmniModel",), stacks_from="qwen3_vl"),
)
FAMILIES = {row.module: row for row in _ROWS}
# Parts that transformers also loads as models of their own.
_PARTS = {f"{row.module}_thinker": row for row in _ROWS if row.audio_tower} | {
    f"{row.module}_text": Family(row.module, row.decoder) for row in _ROWS if row.decoder.recurrent
}


def family_of(model: Any) -> Family:
    name = model.config.model_type
    family = FAMILIES.get(name) or _PARTS.get(name)
    if family is None:
        raise ValueError(
            f"model must be of the type {', '.join(FAMILIES)}; got {name!r} ({type(model).__name__})"
        )
    return family
