"""The images, videos and audio among a model's inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mrope.positions.kinds import AUDIO, IMAGE, VIDEO, kinds_of_tokens
from mrope.positions.rule import Rule


class Medium(NamedTuple):
    """The keys under which processors return one kind of pictures."""

    token_type: int
    pixels: str
    grids: str
    timing: tuple[str, ...] = ()


MEDIA = (
    Medium(IMAGE, "pixel_values", "image_grid_thw"),
    Medium(VIDEO, "pixel_values_videos", "video_grid_thw", ("second_per_grid_ts", "video_second_per_grid")),
)
AUDIO_KEYS = ("input_features", "feature_attention_mask")  # [sounds, bins, frames] and [sounds, frames]
EXPERT_TYPES = "moe_mm_token_type_ids"  # ERNIE picks its experts for text or for vision by these.


def has_media(inputs: Mapping[str, Any]) -> bool:
    if inputs.get("image_grid_thw") is not None or inputs.get("video_grid_thw") is not None:
        return True
    return inputs.get("input_features") is not None and inputs.get("input_ids") is not None


def token_types(inputs: Mapping[str, Any], rule: Rule) -> Tensor:
    """`mm_token_type_ids` on the host, or the same from `input_ids` where the two don't match."""
    tokens: Tensor | None = inputs.get("input_ids")
    types: Tensor | None = inputs.get("mm_token_type_ids")
    if types is not None and (tokens is None or types.shape == tokens.shape):
        return types.cpu()
    if tokens is None:
        raise ValueError("images and video need input_ids or mm_token_type_ids; got inputs_embeds alone")
    kinds = kinds_of_tokens(torch.atleast_2d(tokens).cpu().numpy(), rule)
    return torch.from_numpy(kinds).long().view(tokens.shape)


def without_cached(
    inputs: Mapping[str, Any], types: Tensor, new: int, rule: Rule, audio_start: int | None
) -> dict[str, Any]:
    """The entries of `inputs` to replace, so that only the media of the last `new` tokens is left.

    A later turn may come with the whole conversation's media or with its own alone.
    """
    cached = types.shape[1] - new
    changes: dict[str, Any] = {}
    for medium in MEDIA:
        grids = inputs.get(medium.grids)
        if grids is None:
            continue
        keys = [key for key in (medium.pixels, medium.grids, *medium.timing) if inputs.get(key) is not None]
        is_new = (types == medium.token_type).nonzero()[:, 1] >= cached
        patches = grids.prod(1).cpu()
        tokens = (
            patches // rule.merge_size**2 // (rule.temporal_merge_size if medium.token_type == VIDEO else 1)
        )
        if not is_new.any() and (len(is_new) or medium.pixels not in keys):
            changes |= dict.fromkeys(keys)
        elif tokens.sum() == len(is_new) and not is_new.all():
            kept = is_new[tokens.cumsum(0) - 1]
            for key in keys:
                rows = kept.repeat_interleave(patches) if key == medium.pixels else kept
                changes[key] = torch.as_tensor(inputs[key])[rows]

    keys = [key for key in AUDIO_KEYS if inputs.get(key) is not None]
    if keys and inputs.get("input_ids") is not None and (types[:, :cached] == AUDIO).any():
        # Only the tower knows a sound's length in tokens, so sounds are counted by their start markers.
        kept = (inputs["input_ids"] == audio_start).nonzero()[:, 1].cpu() + 1 >= cached
        if len(kept) == len(inputs[keys[0]]):
            changes |= {key: inputs[key][kept] if kept.any() else None for key in keys}
    return changes
