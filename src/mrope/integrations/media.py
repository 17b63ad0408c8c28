"""The images and videos among a model's inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mrope.positions.batch import IMAGE, VIDEO
from mrope.positions.rule import Rule


class Medium(NamedTuple):
    """The keys under which processors return one kind of media."""

    token_type: int
    pixels: str
    grids: str
    timing: tuple[str, ...] = ()


MEDIA = (
    Medium(IMAGE, "pixel_values", "image_grid_thw"),
    Medium(VIDEO, "pixel_values_videos", "video_grid_thw", ("second_per_grid_ts",)),
)


def has_grids(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("image_grid_thw") is not None or inputs.get("video_grid_thw") is not None


def token_types(inputs: Mapping[str, Any], rule: Rule) -> Tensor:
    """`mm_token_type_ids`, or the same from the placeholder tokens where it doesn't match `input_ids`."""
    tokens: Tensor | None = inputs.get("input_ids")
    types: Tensor | None = inputs.get("mm_token_type_ids")
    if types is not None and (tokens is None or types.shape == tokens.shape):
        return types
    if tokens is None:
        raise ValueError("images and video need input_ids or mm_token_type_ids; got inputs_embeds alone")
    return (tokens == rule.image_token_id) * IMAGE + (tokens == rule.video_token_id) * VIDEO


def without_cached(inputs: Mapping[str, Any], types: Tensor, new: int, rule: Rule) -> dict[str, Any]:
    """The entries of `inputs` to replace, so that only the media of the last `new` tokens is left.

    A later turn may come with the whole conversation's media or with its own alone.
    """
    changes: dict[str, Any] = {}
    for medium in MEDIA:
        grids = inputs.get(medium.grids)
        if grids is None:
            continue
        keys = [key for key in (medium.pixels, medium.grids, *medium.timing) if inputs.get(key) is not None]
        is_new = (types == medium.token_type).nonzero()[:, 1].cpu() >= types.shape[1] - new
        patches = grids.prod(1).cpu()
        tokens = patches // rule.merge_size**2
        if not is_new.any() and (len(is_new) or medium.pixels not in keys):
            changes |= dict.fromkeys(keys)
        elif tokens.sum() == len(is_new) and not is_new.all():
            kept = is_new[tokens.cumsum(0) - 1]
            for key in keys:
                rows = kept.repeat_interleave(patches) if key == medium.pixels else kept
                changes[key] = torch.as_tensor(inputs[key])[rows]
    return changes
