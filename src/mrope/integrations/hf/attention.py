"""Our attention: with the fused norm and rotation where `Fusion` allows it, and over segments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.generic import is_flash_attention_requested

from mrope.integrations.hf import segment_attention
from mrope.integrations.hf.fusion import Fusion
from mrope.integrations.hf.inputs import cache_argument
from mrope.integrations.hf.internals import attention_name
from mrope.integrations.hf.overrides import Override, by_name, instance_method
from mrope.integrations.hf.rotary_embedding import table_behind
from mrope.integrations.hf.segments import Piece, Rows, Segments
from mrope.integrations.hf.state import sliding_window
from mrope.rotary import Table

# In transformers 5.17 it is `past_key_values`, and `cache` is a paged cache that attention only hands on.
_CACHE_IS_RENAMED = cache_argument() == "cache"


class TextAttention(Override):
    _mrope: Fusion
    optional = True

    def forward(self, *args: Any, segments: Segments | None = None, **kwargs: Any) -> Any:
        inputs = by_name(self, args, dict(kwargs))
        segments = segments if segments is not None and segments.unmasked else None
        if segments is not None:
            mask = inputs.get("attention_mask")
            mask = inputs["attention_mask"] = mask if mask is not None and mask.numel() else None
            if mask is None and (inputs.get("is_causal") is False or not _is_causal(self)):
                mask = inputs["hidden_states"].new_ones((), dtype=torch.bool)
            if mask is not None or why_needs_mask(self):
                inputs["attention_mask"] = segments.restrict(mask, inputs["hidden_states"], _window(self))
                args, kwargs, segments = (), inputs, None
        table = _table_to_fuse(self, inputs)
        if table is None and segments is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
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
    """Why transformers must keep packed samples apart, or None if attention sees to it."""
    name = attention_name(decoder)
    if name not in ("sdpa", "eager"):
        return f"attention is {name!r}, not 'sdpa'"
    return _why_segments_get_lost(decoder)


def why_not_ours(decoder: Any) -> str | None:
    """Why some layer would not attend to segments with our code, or None."""
    if obstacle := _why_segments_get_lost(decoder):
        return obstacle
    obstacles = map(why_needs_mask, attention_modules(decoder))
    return next((f"attention is not ours: {obstacle}" for obstacle in obstacles if obstacle), None)


def why_needs_mask(module: Any) -> str | None:
    """Why someone's own code must attend to a row of segments, under a mask, or None."""
    name = attention_name(module)
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if function is not None and _is_replaced(function):
        return f"someone has replaced the attention function {name!r}"
    return module._mrope.why_own_forward(module) if _is_causal(module) else "it is not causal"


def _is_replaced(function: Any) -> bool:
    home: str = getattr(function, "__module__", "")
    return not home.startswith("transformers.") or hasattr(function, "__wrapped__")


def _is_causal(module: Any) -> bool:
    return bool(getattr(module, "is_causal", True))


def attention_modules(decoder: Any) -> list[Any]:
    return [layer.self_attn for layer in decoder.layers if getattr(layer, "self_attn", None) is not None]


def _why_segments_get_lost(decoder: Any) -> str | None:
    if not all(map(passes_kwargs_on, decoder.layers)):
        return "someone has replaced a decoder layer's forward"
    for module in attention_modules(decoder):
        if not isinstance(module, TextAttention) or instance_method(module) is not None:
            return "someone has replaced an attention module or its forward"
        if module._mrope.unknown:
            return f"attention is not ours: {module._mrope.why_own_forward(module)}"
    return None


def passes_kwargs_on(layer: Any) -> bool:
    """Whether `segments` is sure to reach the modules of a decoder layer. torch's wrappers let it through."""
    home: str = type(layer).forward.__module__
    return home.startswith("torch.") or (home.startswith("transformers.") and instance_method(layer) is None)


def _table_to_fuse(module: Any, inputs: dict[str, Any]) -> Table | None:
    """The table for our attention, or None where the model's own is to run."""
    fusion: Fusion = module._mrope
    if inputs["position_embeddings"] is None:  # A layer without rotation.
        return None
    if fusion.required:
        table, obstacle = table_behind(inputs["position_embeddings"]), fusion.why_not(module)
        if obstacle is not None or table is None:
            reason = obstacle or "a hook has replaced its table"
            raise ValueError(f"this scheme needs mrope's attention, which can't run, because {reason}")
        return table
    # Without a kernel, the stock code is as fast and allocates less.
    if not torch.compiler.is_compiling() and fusion.rope.kernel(inputs["hidden_states"]) == "reference":
        return None
    return None if fusion.why_not(module) else table_behind(inputs["position_embeddings"])


def _attend_to_text(
    module: Any,
    table: Table | None,
    segments: Segments | None,
    hidden_states: Tensor,
    position_embeddings: Any,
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
    if position_embeddings is None:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    elif table is None:
        q, k = fusion.rotate_as_stock(module, q, k, *position_embeddings)
    else:
        q, k = fusion.rotate(module, q, k, table)
        q, k = q.transpose(1, 2), k.transpose(1, 2)

    cache, extra = past_key_values, {}
    if _CACHE_IS_RENAMED:
        cache, extra = kwargs.pop("cache", cache), {"kwargs": kwargs}
    piece = None if segments is None else segments.piece
    if piece is not None:
        _grow_cache(cache, module.layer_idx, k, v, piece, extra)
    elif cache is not None and segments is not None and segments.rows is not None:
        cache.update(_by_row(k, segments.rows), _by_row(v, segments.rows), module.layer_idx, **extra)
    elif cache is not None:
        k, v = cache.update(k, v, module.layer_idx, **extra)

    kwargs.update(scaling=module.scaling, dropout=module.attention_dropout if module.training else 0.0)
    if module.__dict__.get("sliding_window") is not None:
        kwargs["sliding_window"] = module.sliding_window
    if segments is None:
        mixed, weights = _attention_function(module)(module, q, k, v, attention_mask, **kwargs)
    elif piece is not None:
        mixed, weights = _attend_in_cache(module, (q, k, v), piece, kwargs).view(by_head), None
    else:
        mixed, weights = _attend_to_segments(module, (q, k, v), segments, kwargs).view(by_head), None
    if gate is not None:
        mixed = mixed * gate.sigmoid()
    return module.o_proj(mixed.reshape(*by_head[:-2], -1).contiguous()), weights


def _by_row(x: Tensor, rows: Rows) -> Tensor:
    """Keys or values as the caller's cache holds them, with zeros for padding."""
    gathered = x[0].index_select(1, rows.places.flatten().to(x.device))
    gathered = torch.unflatten(gathered, 1, rows.places.shape)
    return gathered.transpose(0, 1).masked_fill_(~rows.real.to(x.device)[:, None, :, None], 0)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _grow_cache(cache: Any, layer: int, k: Tensor, v: Tensor, piece: Piece, extra: dict[str, Any]) -> None:
    """Once for all pieces, since a cache copies itself whenever it grows."""
    if layer not in piece.stores:
        rows, width = piece.batch_shape
        zeros = (x.new_zeros(()).expand(rows, x.shape[1], width, x.shape[3]) for x in (k, v))
        keys, values = cache.update(*zeros, layer, **extra)
        piece.stores[layer] = keys.transpose(1, 2), values.transpose(1, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_in_cache(module: Any, qkv: Sequence[Tensor], piece: Piece, kwargs: dict[str, Any]) -> Tensor:
    keys, values = piece.stores[module.layer_idx]
    parts = (x[0].transpose(0, 1).split([span.length for span in piece.spans]) for x in qkv)
    outputs = []
    for span, q, k, v in zip(piece.spans, *parts, strict=True):
        keys[span.own], values[span.own] = k.to(keys.dtype), v.to(values.dtype)
        k, v = keys[span.keys], values[span.keys]
        segments = Segments.continuing(len(q), len(k))
        bounds = segments.varlen(q.device) if is_flash_attention_requested(module.config) else {}
        outputs.append(_attend_by_token(module, q, k, v, segments, kwargs | bounds).reshape(q.shape))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend_to_segments(
    module: Any, qkv: Sequence[Tensor], segments: Segments, kwargs: dict[str, Any]
) -> Tensor:
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
    if segments.shared is not None and (index := segments.shared.key_index) is not None:
        k, v = (x.index_select(0, index.to(x.device)) for x in (k, v))
    return _attend_by_token(module, q, k, v, segments, kwargs)


def _attend_by_token(
    module: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, kwargs: dict[str, Any]
) -> Tensor:
    function, eager = _attention_function(module), None
    if is_flash_attention_requested(module.config):  # The bounds for its varlen call are in `kwargs`.
        mixed: Tensor = function(module, *(x[None].transpose(1, 2) for x in (q, k, v)), None, **kwargs)[0]
        return mixed
    if attention_name(module) == "eager":
        eager = lambda *inputs: function(module, *inputs, **kwargs)[0]  # noqa: E731
    options = segment_attention.Options(kwargs["scaling"], kwargs["dropout"], _window(module))
    return segment_attention.attend(q, k, v, segments, options, eager)


def _window(module: Any) -> int | None:
    return sliding_window(module.config, module.layer_idx)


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
        lengths = cu_seqlens.diff().tolist()
        frames = zip(*(torch.split(x, lengths, dim=2) for x in qkv), strict=True)
        results = [attend(module, *frame, attention_mask=None, **kwargs) for frame in frames]
        mixed = results[0][0] if len(results) == 1 else torch.cat([result[0] for result in results], dim=1)
        weights = [result[1] for result in results]
    output = outward(mixed.reshape(patches, -1).contiguous())
    return (output, weights) if fusion.returns_weights else output


def _attention_function(module: Any) -> Any:
    eager = module._mrope.globals["eager_attention_forward"]
    return ALL_ATTENTION_FUNCTIONS.get_interface(attention_name(module), eager)
