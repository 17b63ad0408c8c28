"""The attention of every supported family, text and vision, with our norm and rotation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.utils.generic import is_flash_attention_requested

from mrope.integrations.overrides import Override
from mrope.integrations.packed import check_uncut
from mrope.integrations.support import Stack
from mrope.rotary import QKNorm, Rope, Table

# Before the renaming, `cache` meant a paged cache that attention only hands on.
CACHE_ARGUMENT = "cache" if "cache" in signature(LlamaAttention.forward).parameters else "past_key_values"

Attend = Callable[..., tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Attention:
    """What the attention modules of one stack share."""

    rope: Rope
    eager: Attend
    stack: Stack
    qk_norm: type | None  # The class that may be fused.

    def rotate(self, module: Any, q: Tensor, k: Tensor, table: Table) -> tuple[Tensor, Tensor]:
        norm = None
        if self.qk_norm is not None:
            q_norm, k_norm = module.q_norm, module.k_norm
            norm = _as_fused(q_norm, k_norm, self.qk_norm, self.stack.norm_offset)
            if norm is None:
                q, k = q_norm(q), k_norm(k)
        # Never in place: a hook may hold what the projections returned.
        return self.rope.forward(q, k, table, norm)


class TextAttention(Override):
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Table,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        packed_lengths: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        shared: Attention = self._mrope
        check_uncut(packed_lengths, kwargs)
        by_head = (*hidden_states.shape[:-1], -1, self.head_dim)
        q, gate = self.q_proj(hidden_states), None
        if shared.stack.gated:
            q, gate = q.view(*by_head[:-1], 2, self.head_dim).unbind(-2)
        else:
            q = q.view(by_head)
        k = self.k_proj(hidden_states).view(by_head)
        v = self.v_proj(hidden_states).view(by_head).transpose(1, 2)
        q, k = shared.rotate(self, q, k, position_embeddings)
        q, k = q.transpose(1, 2), k.transpose(1, 2)

        cache, extra = past_key_values, {}
        if CACHE_ARGUMENT == "cache":
            cache, extra = kwargs.pop("cache", cache), {"kwargs": kwargs}
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, **extra)

        implementation = self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, shared.eager)
        kwargs.update(scaling=self.scaling, dropout=self.attention_dropout if self.training else 0.0)
        window = self.sliding_window if "sliding_window" in self.__dict__ else None
        if window is not None:
            kwargs["sliding_window"] = window
        # Under one mask, SDPA would score every token of a packed row against every other.
        is_plain_sdpa = implementation == "sdpa" and cache is None and window is None
        if is_plain_sdpa and not torch.compiler.is_compiling() and packed_lengths is not None:
            mixed, weights = _attend_apart(self, attend, (q, k, v), packed_lengths, kwargs)[0], None
        else:
            mixed, weights = attend(self, q, k, v, attention_mask, **kwargs)
        if gate is not None:
            mixed = mixed * gate.sigmoid()
        return self.o_proj(mixed.reshape(*by_head[:-2], -1).contiguous()), weights


class VisionAttention(Override):
    def forward(
        self: Any,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Table],
        max_seqlen: int | None = None,
        **kwargs: Any,
    ) -> Any:
        shared: Attention = self._mrope
        patches = hidden_states.shape[0]
        *inward, outward = (getattr(self, name) for name in shared.stack.projections)
        if len(inward) == 1:
            q, k, v = inward[0](hidden_states).reshape(patches, 3, self.num_heads, -1).unbind(1)
        else:
            q, k, v = (project(hidden_states).reshape(patches, self.num_heads, -1) for project in inward)
        q, k = shared.rotate(self, q, k, position_embeddings[0])
        qkv = [x.transpose(0, 1)[None] for x in (q, k, v)]

        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, shared.eager)
        dropout = self.attention_dropout if self.training else 0.0
        kwargs.update(scaling=self.scaling, dropout=dropout, is_causal=False)
        if is_flash_attention_requested(self.config):
            longest = int(cu_seqlens.diff().max()) if max_seqlen is None else max_seqlen
            # These replace the bounds of packed text, which transformers hands to the tower as well.
            kwargs.update(
                cu_seq_lens_q=cu_seqlens, cu_seq_lens_k=cu_seqlens, max_length_q=longest, max_length_k=longest
            )
            mixed, weights = attend(self, *qkv, attention_mask=None, **kwargs)
        else:
            mixed, weights = _attend_apart(self, attend, qkv, cu_seqlens.diff().tolist(), kwargs)
        output = outward(mixed.reshape(patches, -1).contiguous())
        return (output, weights) if shared.stack.returns_weights else output


def _attend_apart(
    module: nn.Module, attend: Attend, qkv: Sequence[Tensor], lengths: Sequence[int], options: dict[str, Any]
) -> tuple[Tensor, list[Tensor | None]]:
    """Attention within each stretch of tokens, with no mask, and each stretch's weights."""
    stretches = zip(*(x.split(list(lengths), dim=2) for x in qkv), strict=True)
    results = [attend(module, *stretch, attention_mask=None, **options) for stretch in stretches]
    parts, weights = zip(*results, strict=True)
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), list(weights)


def _as_fused(q_norm: Any, k_norm: Any, stock: type, offset: float) -> QKNorm | None:
    """The two norms as one `QKNorm`, unless someone would notice that they are no longer called."""
    if not (_is_bare(q_norm, stock) and _is_bare(k_norm, stock)) or hooks._has_any_global_hook():
        return None
    name = "eps" if "eps" in q_norm.__dict__ else "variance_epsilon"
    q_weight, k_weight, eps = q_norm.weight, k_norm.weight, getattr(q_norm, name)
    if q_weight.dtype != k_weight.dtype or eps != getattr(k_norm, name):
        return None
    return QKNorm(q_weight, k_weight, eps, offset)


def _is_bare(norm: nn.Module, stock: type) -> bool:
    return (
        type(norm) is stock
        and "forward" not in norm.__dict__
        and not (norm._forward_hooks or norm._forward_pre_hooks)
        and not (norm._backward_hooks or norm._backward_pre_hooks)
    )
