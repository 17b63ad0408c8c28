"""Why a model must compute every token or frame: whatever could tell that it ran on the distinct ones."""

from collections.abc import Iterator
from inspect import isbuiltin
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer, StaticCache
from transformers.utils.generic import is_flash_attention_requested

from mrope.integrations.hf import head, media, position_cache, pruned_cache
from mrope.integrations.hf.attention import why_not_ours
from mrope.integrations.hf.inputs import Inputs, cache_in, is_padding_mask, keeps_cache, setting
from mrope.integrations.hf.internals import accelerate_hook, attention_name, is_device_hook
from mrope.integrations.hf.overrides import defined_in, instance_method, stock_class
from mrope.integrations.hf.recurrent import Recurrent
from mrope.integrations.hf.rotary_embedding import TextRotary, VisionRotary
from mrope.integrations.hf.streaming import StreamingCache
from mrope.rotary.internals import has_hooks, hooks_of, is_compiled_wrapper

# Code from these packages treats each token by itself, except in attention and recurrent layers.
_BY_TOKEN_CODE = (
    "bitsandbytes.",
    "kernels.",
    "liger_kernel.",
    "peft.tuners.lora.",
    "peft.utils.",
    "torch.",
    "transformers.",
)
# Hooks from these modules gather weights, count operations, or collect outputs that we restore.
_HARMLESS_HOOKS = (
    "torch.distributed._composable",
    "torch.distributed.fsdp",
    "torch.utils.module_tracker",
    "transformers.utils.output_capturing",
)
# The tensors that we lay out in one row, and those that pass through the decoder unread.
_KNOWN_TENSORS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks", media.EXPERT_TYPES),
    *("cache_position", "labels", "shift_labels", "num_items_in_batch", "token_type_ids", media.TYPES),
    *media.GRID_KEYS,
}


def why_not_decoder(decoder: Any) -> str | None:
    """What keeps the model from dropping any token, whatever the call."""
    patch, name = decoder._mrope, attention_name(decoder)
    if not patch.deduplicate:
        return "the model was patched with deduplicate=False"
    if patch.scheme.text.stretch:
        return "the frequencies depend on the batch's length"
    if name not in ("sdpa", "eager") and not is_flash_attention_requested(decoder.config):
        return f"attention is {name!r}"
    if not isbuiltin(torch.nn.functional.scaled_dot_product_attention):  # As context parallelism does.
        return "someone has replaced torch's attention function"
    if not _is_by_token(stock_class(decoder).forward):
        return "someone has replaced the decoder's forward"
    return why_not_ours(decoder)


def why_not_modules(decoder: Any) -> str | None:
    """The same for each module in it, which takes longer to tell."""
    for path, module in _after_embedding(decoder):
        if obstacle := _why_not_module(module, f"the decoder's {path}"):
            return obstacle
        # It runs once for each segment, and ranks with different numbers of them would wait for each other.
        if isinstance(module, Recurrent) and _has_sharded_part(module):
            return f"the decoder's {path} is sharded apart from its layer"
    return None


def why_not_repeated(model: Any) -> str | None:
    """Why a decoder or a tower must run once in each call, and not once for each piece."""
    # Ranks with different numbers of pieces would wait for each other.
    return "the model is sharded" if _has_sharded_part(model) else None


def why_not_pieces(decoder: Any, inputs: Inputs) -> str | None:
    """Why a long call must go through the decoder at once."""
    cache = cache_in(inputs)
    if torch.is_grad_enabled() or not keeps_cache(decoder, inputs):
        return "the call has gradients, or no cache"
    if any(setting(decoder, inputs, name) for name in ("output_hidden_states", "output_router_logits")):
        return "the call asks for the outputs of every layer"
    if decoder._mrope.window or (cache is not None and not _keeps_keys_in_place(cache)):
        return "the cache is not a plain DynamicCache"
    return None


def why_not_cache(cache: Any) -> str | None:
    """Why one row of distinct tokens can't fill this cache."""
    if cache is None:
        return None
    if type(cache) not in (DynamicCache, StaticCache) or _records_past(cache):
        return f"the cache is not a plain DynamicCache or StaticCache, but a {type(cache).__name__}"
    return "the cache holds tokens already" if position_cache.length_of(cache) else None


def why_not_call(decoder: Any, inputs: Inputs) -> str | None:
    """What the arguments of a call ask for that one row can't give."""
    mask = inputs.get("attention_mask")
    if mask is not None and not is_padding_mask(mask):
        return "the call has a mask that is built for attention"
    if setting(decoder, inputs, "output_attentions"):
        return "the call asks for attention weights"
    if setting(decoder, inputs, "output_hidden_states") and torch.is_grad_enabled():
        return "the call asks for hidden states, whose gradients someone may want"
    if setting(decoder, inputs, "is_causal", True) is False:
        return "attention is not causal"
    unknown = [
        key for key, value in inputs.items() if isinstance(value, Tensor) and key not in _KNOWN_TENSORS
    ]
    return f"the decoder gets {unknown[0]}, which we can't lay out" if unknown else None


def why_not_padding(decoder: Any, inputs: Inputs, real: Tensor) -> str | None:
    """Why the padding of a batch that has some must be computed."""
    patch, ends_in_padding = decoder._mrope, not real[:, -1].all()
    if not real.any(1).all():
        return "a row is all padding"
    if ends_in_padding and patch.recurrent and keeps_cache(decoder, inputs):
        return "padding at the end of a row enters the recurrent state in the cache; pass use_cache=False"
    stretches = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if (patch.recurrent or patch.window) and (stretches > 1).any():
        return "padding between tokens enters a recurrent state or a sliding window"
    return head.why_padding_counts(real)


def why_not_shared(decoder: Any) -> str | None:
    """Why rows must not share a prefix, though they may drop their padding."""
    for path, module in _after_embedding(decoder):
        if _has_dropout(module):
            return f"the decoder's {path} has dropout"
    return None


def why_gradients_by_row(entrance: Any, decoder: Any) -> str | None:
    """One of the rows that share a token gets the gradient of all. That shows only before the decoder."""
    skipped = {entrance, *(module for _, module in _after_embedding(decoder))}
    watched = (
        path for path, module in entrance.named_modules() if module not in skipped and _is_watched(module)
    )
    return next((f"a hook on {path} may want each row's own gradient" for path in watched), None)


def why_not_tower(tower: Any) -> str | None:
    """Why equal frames must each go through the tower."""
    if not tower._mrope.deduplicate:
        return "the model was patched with deduplicate=False"
    if not _has_known_code(tower):
        return "someone has replaced the tower's forward"
    for path, module in list(tower.named_modules())[1:]:
        if obstacle := _why_not_module(module, f"the tower's {path}"):
            return obstacle
        if _has_dropout(module):
            return f"the tower's {path} has dropout"
    return None


def _keeps_keys_in_place(cache: Any) -> bool:
    """Whether the tensors that `update` returns are the ones that the cache goes on with."""
    if type(cache) not in (DynamicCache, StreamingCache) or cache.offloading or _records_past(cache):
        return False
    return all(pruned_cache.stock_class(x) is DynamicLayer for x in cache.layers if hasattr(x, "keys"))


def _why_not_module(module: nn.Module, name: str) -> str | None:
    if _is_watched(module):
        return f"a hook watches {name}"
    return None if _has_known_code(module) else f"{name} runs code that we don't know"


def _has_dropout(module: nn.Module) -> bool:
    rates = (vars(module).get(name) for name in ("p", "dropout", "attention_dropout"))
    return module.training and any(isinstance(rate, float | int) and rate for rate in rates)


def _after_embedding(decoder: Any) -> Iterator[tuple[str, Any]]:
    for name, child in decoder.named_children():
        if name != "embed_tokens":
            yield from child.named_modules(prefix=name)


def _is_watched(module: nn.Module) -> bool:
    if (hook := accelerate_hook(module)) is not None and not is_device_hook(hook):
        return True
    return has_hooks(module) and not all(map(_is_harmless, hooks_of(module)))


def _is_harmless(hook: Any) -> bool:
    # Gradient checkpointing under LoRA puts a hook of this name on the embedding.
    is_for_checkpointing = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    return is_for_checkpointing or _module_name(hook).startswith(_HARMLESS_HOOKS)


def _has_sharded_part(module: Any) -> bool:
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return False  # This spares each turn and frame a walk through the modules.
    marks = (mark for part in module.modules() for mark in (type(part), *hooks_of(part)))
    return any(_module_name(mark).startswith("torch.distributed") for mark in marks)


def _module_name(value: Any) -> str:
    return getattr(value, "__module__", None) or ""


def _has_known_code(module: Any) -> bool:
    own = instance_method(module)
    if own is None and isinstance(module, TextRotary | VisionRotary):  # Its stock code never runs.
        return True
    if own is None or is_compiled_wrapper(module):
        return _is_by_token(stock_class(module).forward)
    return _is_by_token(own)


def _is_by_token(function: Any) -> bool:
    """Whether `function`, and every one that it wraps, comes from a package that we know."""
    while function is not None:
        if not defined_in(function, _BY_TOKEN_CODE):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _records_past(cache: Any) -> bool:
    """Assisted decoding has a recurrent layer keep a state for each of the last tokens."""
    return any(getattr(layer, "record_past", False) for layer in cache.layers)
