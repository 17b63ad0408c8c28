"""The pictures of models that take square tiles, in the forms in which those models take them.

InternVL's pixels are `[tiles, 3, height, width]`. Those of SmolVLM and Idefics3 are
`[rows, tiles, 3, height, width]`, in which a tile of zeros is padding.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

PIXELS, PIXEL_MASK = "pixel_values", "pixel_attention_mask"
FEATURES = "image_hidden_states"  # SmolVLM's name for features that are encoded already.
BY_ROW_DIMS = 5


def count(pixels: Tensor | None, encoded: Any, tokens: int) -> int:
    """How many tiles of `tokens` tokens the pixels or else the features hold."""
    if pixels is not None:
        return int(_is_real(pixels).sum()) if pixels.dim() == BY_ROW_DIMS else len(pixels)
    if encoded is None:
        return 0
    return sum(each.shape[:-1].numel() for each in getattr(encoded, "pooler_output", encoded)) // tokens


def select_pixels(inputs: Mapping[str, Any], items: Tensor | slice) -> dict[str, Tensor]:
    """The pixels of the tiles with these numbers, and their mask. Padding is not counted."""
    pixels = inputs[PIXELS]
    if pixels.dim() != BY_ROW_DIMS:
        return {PIXELS: pixels[items]}
    chosen = _is_real(pixels).flatten().nonzero().flatten().cpu()[items]
    keys = [key for key in (PIXELS, PIXEL_MASK) if inputs.get(key) is not None]
    return {key: inputs[key].flatten(0, 1)[chosen][None] for key in keys}


def select_features(encoded: Any, items: Tensor, tokens: int) -> Any:
    """The same for features, bare or as the tower's output."""
    features = getattr(encoded, "pooler_output", encoded)
    is_joined = isinstance(features, Tensor)
    joined = features if is_joined else torch.cat(list(features))
    chosen = joined.reshape(-1, tokens, joined.shape[-1])[items]
    selected = chosen if is_joined else list(chosen)
    if features is encoded:
        return selected
    encoded = copy.copy(encoded)
    encoded.pooler_output = selected
    return encoded


def in_one_row(sample: Mapping[str, Tensor], expected: int) -> dict[str, Tensor]:
    """The pixels of a sample whose tokens ask for `expected` tiles, ready to be joined to those of others."""
    pixels = select_pixels(sample, slice(None)) if PIXELS in sample else {}
    found = pixels[PIXELS].shape[-4] if pixels else 0
    if found != expected:
        raise ValueError(f"{PIXELS} must hold the {expected} tiles that input_ids ask for; got {found}")
    if pixels and pixels[PIXELS].dim() == BY_ROW_DIMS and PIXEL_MASK not in pixels:
        pixels[PIXEL_MASK] = torch.ones_like(pixels[PIXELS][:, :, 0], dtype=torch.bool)
    return pixels


def _is_real(pixels: Tensor) -> Tensor:
    return pixels.flatten(2).any(2)
