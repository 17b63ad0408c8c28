"""vLLM's own model classes, with the rotation and the positions of a stored scheme."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.models import qwen2_5_vl, qwen2_vl, qwen3_vl, qwen3_vl_moe
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import InputProcessingContext

from mrope.integrations.vllm.checkpoint import claim_scheme
from mrope.integrations.vllm.positions import TIMING_KEY, place_request
from mrope.integrations.vllm.rotary import RotaryEmbedding

# Read here, so that a release without it fails at start-up and does not round the timing again.
_cast_outputs = InputProcessingContext._postprocess_output


class _OnScheme:
    def __init__(self: Any, *, vllm_config: Any, prefix: str = "") -> None:
        scheme = claim_scheme(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self.mrope_scheme = scheme
        if vllm_config.model_config.multimodal_config.mm_encoder_only:
            return
        layers = [module for module in self.language_model.modules() if hasattr(module, "rotary_emb")]
        if not layers:
            raise ValueError("this release of vLLM has no rotary_emb in its attention for mrope to replace")
        rank, ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        rotary = RotaryEmbedding(scheme.text, rank, ranks)
        for attention in layers:
            attention.rotary_emb = rotary

    def get_mrope_input_positions(
        self: Any, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[Tensor, int]:
        return place_request(self.mrope_scheme, input_tokens, mm_features)


class _ExactTiming(InputProcessingContext):
    """vLLM casts all that a processor returns to the model's dtype. In 16 bits, timing misplaces frames."""

    def _postprocess_output(self, output: Any) -> Any:
        cast = _cast_outputs(self, output)
        if isinstance(output, Mapping) and TIMING_KEY in output:
            cast[TIMING_KEY] = output[TIMING_KEY]
        return cast


class _ProcessingInfo(qwen2_5_vl.Qwen2_5_VLProcessingInfo):
    def __init__(self, ctx: Any) -> None:
        given = {field.name: getattr(ctx, field.name) for field in fields(ctx) if field.init}
        super().__init__(_ExactTiming(**given))


class MropeQwen2VLForConditionalGeneration(_OnScheme, qwen2_vl.Qwen2VLForConditionalGeneration):
    pass


@MULTIMODAL_REGISTRY.register_processor(
    qwen2_5_vl.Qwen2_5_VLMultiModalProcessor,
    info=_ProcessingInfo,
    dummy_inputs=qwen2_5_vl.Qwen2_5_VLDummyInputsBuilder,
)
class MropeQwen2_5_VLForConditionalGeneration(_OnScheme, qwen2_5_vl.Qwen2_5_VLForConditionalGeneration):
    pass


class MropeQwen3VLForConditionalGeneration(_OnScheme, qwen3_vl.Qwen3VLForConditionalGeneration):
    pass


class MropeQwen3VLMoeForConditionalGeneration(_OnScheme, qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration):
    pass
