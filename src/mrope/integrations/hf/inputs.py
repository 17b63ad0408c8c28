"""What the arguments of a model's `forward` say about its tokens and its cache."""

from collections.abc import Mapping
from functools import lru_cache
from inspect import signature
from typing import Any, TypeGuard

import torch
from torch import Tensor

Inputs = dict[str, Any]


def tokens_in(inputs: Mapping[str, Any]) -> Tensor:
    tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    if tokens is None:
        raise ValueError("the model needs input_ids or inputs_embeds; got neither")
    return tokens  # type: ignore[no-any-return]


def cache_in(inputs: Any) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


@lru_cache
def cache_argument() -> str:
    """The name of the cache in the installed transformers. 5.24 renamed it, and 5.40 drops the old name."""
    from transformers.models.llama.modeling_llama import LlamaAttention

    return "cache" if "cache" in signature(LlamaAttention.forward).parameters else "past_key_values"


def setting(model: Any, inputs: Inputs, name: str, default: bool = False) -> Any:
    """The call's own value, or else that of the config."""
    return inputs.get(name, getattr(model.config, name, default))


def is_padding_mask(mask: Any) -> TypeGuard[Tensor]:
    """A mask of any other form was built for attention, and does not say which tokens are padding."""
    return isinstance(mask, Tensor) and mask.dim() == 2


def by_axis(position_ids: Tensor) -> Tensor:
    """Any form that the models take as `[axes, batch, seq]`. Of four rows, the first counts the tokens."""
    return position_ids[None] if position_ids.dim() == 2 else position_ids[-3:]


def visual_mask(inputs: Inputs) -> Tensor:
    """`[batch, seq]`: the tokens that have a row in `deepstack_visual_embeds`."""
    mask: Tensor = inputs["visual_pos_masks"]
    return mask.reshape(*inputs["inputs_embeds"].shape[:2], -1)[..., 0]


def slice_tokens(inputs: Inputs, begin: int, end: int) -> Inputs:
    """A processor's output with only these tokens, and all its media."""
    by_token = [
        key for key in inputs if key in ("input_ids", "attention_mask") or key.endswith("token_type_ids")
    ]
    return inputs | {key: inputs[key][:, begin:end] for key in by_token}


def keeps_cache(decoder: Any, inputs: Inputs) -> bool:
    if cache_in(inputs) is not None:
        return True
    if decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled():
        return False
    return bool(decoder.config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"])


def needs_gradient(value: Any) -> bool:
    """Whether there is a tensor in `value` that the caller may want the gradient of."""
    if isinstance(value, Mapping):
        return any(map(needs_gradient, value.values()))
    if isinstance(value, list | tuple):
        return any(map(needs_gradient, value))
    return isinstance(value, Tensor) and value.requires_grad
