"""vLLM's own config, processor and model for a checkpoint, without the engine around them."""

from unittest.mock import patch

import torch
from torch import nn
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFeatureSpec


def configure(folder, **options):
    defaults = {"dtype": "float32", "max_model_len": 1024, "enforce_eager": True, "mm_processor_cache_gb": 0}
    return EngineArgs(folder, **defaults | options).create_engine_config()


def request(config, prompt):
    """The tokens and the features that vLLM's processor makes of a prompt."""
    processor, given = MULTIMODAL_REGISTRY.create_processor(config.model_config), prompt.for_vllm()
    tokens = processor.info.get_tokenizer().encode(given["prompt"], add_special_tokens=False)
    made = processor(tokens, processor.info.parse_mm_data(given["multi_modal_data"]))
    features = [
        MultiModalFeatureSpec(data=data, modality=kind, identifier="", mm_position=place)
        for kind, places in made["mm_placeholders"].items()
        for data, place in zip(made["mm_kwargs"][kind], places, strict=True)
    ]
    return made["prompt_token_ids"], features


class CausalAttention(nn.Module):
    """In place of the paged attention, which is a compiled kernel that this wheel has only for GPUs."""

    def __init__(self, head_dim):
        super().__init__()
        self.head_dim = head_dim

    def forward(self, *qkv):
        q, k, v = (x.unflatten(1, (-1, self.head_dim)).transpose(0, 1)[None] for x in qkv)
        output = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return output[0].transpose(0, 1).flatten(1)


def build(config, store):
    # Qwen2-VL's tower looks this kernel up when it is built. These tests never run a tower.
    with set_current_vllm_config(config), patch.object(torch.ops._C, "gelu_quick", None, create=True):
        init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    for module in list(model.language_model.modules()):
        module.cpu_linear = torch.nn.functional.linear  # vLLM would pick one of its kernels.
        if hasattr(module, "rotary_emb"):
            module.attn = CausalAttention(module.head_dim)
    return model
