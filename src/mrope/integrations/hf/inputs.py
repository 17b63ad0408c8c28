"""What the arguments of a model's `forward` say about its tokens and its cache."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mrope.integrations.hf import media

Inputs = dict[str, Any]


def tokens_in(inputs: Inputs) -> Tensor:
    tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    if tokens is None:
        raise ValueError("the model needs input_ids or inputs_embeds; got neither")
    return tokens  # type: ignore[no-any-return]


def cache_in(inputs: Any) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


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


def has_pixels(inputs: Inputs) -> bool:
    return any(inputs.get(medium.pixels) is not None for medium in media.MEDIA)


def has_pictures(inputs: Inputs) -> bool:
    """Grids alone do not count: a decoding loop passes them on."""
    if any(medium.has_features(inputs) for medium in media.MEDIA):
        return True
    types, new = inputs.get(media.TYPES), tokens_in(inputs).shape[1]
    if types is None or types.shape[1] != new or torch.compiler.is_compiling():
        return False
    return bool(types.any())
