"""The fast path: attention with our fused norm and rotation, where `Fusion` allows it."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.utils.generic import is_flash_attention_requested

from mrope.integrations.hf.fusion import Fusion
from mrope.integrations.hf.overrides import Override, by_name, instance_method
from mrope.integrations.hf.rotary_embedding import table_behind
from mrope.integrations.hf.segments import Segments, attend_apart
from mrope.rotary import Table

# Before the renaming, `cache` meant a paged cache that attention only hands on.
_CACHE_IS_RENAMED = "cache" in signature(LlamaAttention.forward).parameters


class TextAttention(Override):
    _mrope: Fusion
    optional = True

    def forward(self, *args: Any, segments: Segments | None = None, **kwargs: Any) -> Any:
        inputs = by_name(self, args, dict(kwargs))
        segments = segments if segments is not None and segments.unmasked else None
        # Under one mask, SDPA would score every token of a packed row against every other.
        by_sample = segments is not None and inputs.get("attention_mask") is None
        by_sample = by_sample and not torch.compiler.is_compiling() and bool(segments and segments.lengths)
        table = _table_to_fuse(self, inputs, even_without_kernel=by_sample)
        if segments is not None and not (by_sample and table is not None):
            device = inputs["hidden_states"].device
            inputs["attention_mask"], segments = segments.restrict(inputs.get("attention_mask"), device), None
            args, kwargs = (), inputs
        if table is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        del inputs["position_embeddings"]
        return _attend_to_text(self, table, segments, **inputs)


class VisionAttention(Override):
    _mrope: Fusion
    optional = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(self, args, dict(kwargs))
        table = _table_to_fuse(self, inputs)
        if table is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        del inputs["position_embeddings"]
        return _attend_to_patches(self, table, **inputs)


def why_masked(decoder: Any) -> str | None:
    """Why transformers must build a mask that keeps packed samples apart, or None if attention sees to it."""
    if decoder.config._attn_implementation != "sdpa":
        return f"attention is {decoder.config._attn_implementation!r}, not 'sdpa'"
    for layer in decoder.layers:
        module = getattr(layer, "self_attn", None)
        if module is None:
            continue
        if not hands_arguments_on(layer):
            return "someone has replaced a decoder layer's forward"
        if not isinstance(module, TextAttention) or instance_method(module) is not None:
            return "someone has replaced an attention module or its forward"
        if module._mrope.unknown:
            return module._mrope.why_not(module)
    return None


def hands_arguments_on(layer: Any) -> bool:
    """Whether `segments` is sure to reach the modules of a decoder layer. torch's wrappers let it through."""
    home: str = type(layer).forward.__module__
    return home.startswith("torch.") or (home.startswith("transformers.") and instance_method(layer) is None)


def _table_to_fuse(module: Any, inputs: dict[str, Any], even_without_kernel: bool = False) -> Table | None:
    """The table for our attention, or None where the model's own is to run."""
    fusion: Fusion = module._mrope
    if fusion.required:
        table, obstacle = table_behind(inputs["position_embeddings"]), fusion.why_not(module)
        if obstacle is not None or table is None:
            reason = obstacle or "a hook has replaced its table"
            raise ValueError(f"this scheme needs mrope's attention, which can't run, because {reason}")
        return table
    # Without a kernel, the stock code is as fast and allocates less.
    is_faster = even_without_kernel or torch.compiler.is_compiling()
    if not is_faster and fusion.rope.kernel(inputs["hidden_states"]) == "reference":
        return None
    return None if fusion.why_not(module) else table_behind(inputs["position_embeddings"])


def _attend_to_text(
    module: Any,
    table: Table,
    segments: Segments | None,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    fusion: Fusion = module._mrope
    by_head = (*hidden_states.shape[:-1], -1, module.head_dim)
    q, gate = module.q_proj(hidden_states), None
    if fusion.gated:
        q, gate = q.view(*by_head[:-1], 2, module.head_dim).unbind(-2)
    else:
        q = q.view(by_head)
    k = module.k_proj(hidden_states).view(by_head)
    v = module.v_proj(hidden_states).view(by_head).transpose(1, 2)
    q, k = fusion.rotate(module, q, k, table)
    q, k = q.transpose(1, 2), k.transpose(1, 2)

    cache, extra = past_key_values, {}
    if _CACHE_IS_RENAMED:
        cache, extra = kwargs.pop("cache", cache), {"kwargs": kwargs}
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx, **extra)

    kwargs.update(scaling=module.scaling, dropout=module.attention_dropout if module.training else 0.0)
    if module.__dict__.get("sliding_window") is not None:
        kwargs["sliding_window"] = module.sliding_window
    if segments is None:
        mixed, weights = _attention_function(module)(module, q, k, v, attention_mask, **kwargs)
    else:
        mixed, weights = (
            attend_apart(module, _attention_function(module), (q, k, v), segments.lengths, kwargs)[0],
            None,
        )
    if gate is not None:
        mixed = mixed * gate.sigmoid()
    return module.o_proj(mixed.reshape(*by_head[:-2], -1).contiguous()), weights


def _attend_to_patches(
    module: Any,
    table: Table,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | None = None,
    **kwargs: Any,
) -> Any:
    fusion: Fusion = module._mrope
    patches = hidden_states.shape[0]
    *inward, outward = (getattr(module, name) for name in fusion.projections)
    if len(inward) == 1:
        q, k, v = inward[0](hidden_states).reshape(patches, 3, module.num_heads, -1).unbind(1)
    else:
        q, k, v = (project(hidden_states).reshape(patches, module.num_heads, -1) for project in inward)
    q, k = fusion.rotate(module, q, k, table)
    qkv = [x.transpose(0, 1)[None] for x in (q, k, v)]

    attend = _attention_function(module)
    dropout = module.attention_dropout if module.training else 0.0
    kwargs.update(scaling=module.scaling, dropout=dropout, is_causal=False)
    if is_flash_attention_requested(module.config):
        longest = int(cu_seqlens.diff().max()) if max_seqlen is None else max_seqlen
        kwargs.update(
            cu_seq_lens_q=cu_seqlens, cu_seq_lens_k=cu_seqlens, max_length_q=longest, max_length_k=longest
        )
        mixed, weights = attend(module, *qkv, attention_mask=None, **kwargs)
    else:
        mixed, weights = attend_apart(module, attend, qkv, cu_seqlens.diff().tolist(), kwargs)
    output = outward(mixed.reshape(patches, -1).contiguous())
    return (output, weights) if fusion.returns_weights else output


def _attention_function(module: Any) -> Any:
    eager = module._mrope.globals["eager_attention_forward"]
    return ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
