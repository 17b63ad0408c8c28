"""The images, videos and audio among a model's inputs."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mrope.integrations.hf import tiles
from mrope.integrations.hf.inputs import is_padding_mask, tokens_in
from mrope.positions.arrays import Array
from mrope.positions.grids import read_grids
from mrope.positions.kinds import IMAGE, TEXT, VIDEO, kinds_of_tokens
from mrope.positions.rule import Rule

TYPES = "mm_token_type_ids"
ENCODED = "mm_encoder_outputs"
AUDIO_KEYS = ("input_features", "feature_attention_mask")  # [sounds, bins, frames] and [sounds, frames]
EXPERT_TYPES = "moe_mm_token_type_ids"  # ERNIE picks its experts for text or for vision by these.


class Medium(NamedTuple):
    """The keys under which processors return one kind of pictures."""

    name: str
    kind: int
    pixels: str
    grids: str
    timing: tuple[str, ...] = ()

    def encoded(self, inputs: Mapping[str, Any]) -> Any:
        encoded = inputs.get(ENCODED)
        if isinstance(encoded, Mapping):
            return encoded.get(self.name)
        if self.kind != IMAGE:
            return None
        return inputs.get(tiles.FEATURES) if encoded is None else encoded  # SmolVLM takes bare features.

    def has_features(self, inputs: Mapping[str, Any]) -> bool:
        return inputs.get(self.pixels) is not None or self.encoded(inputs) is not None

    def sizes(self, inputs: Mapping[str, Any], rule: Rule) -> Array:
        """How many placeholders each item takes."""
        if rule.tile_side:
            if self.kind != IMAGE:
                return np.zeros(0, np.int64)
            size = rule.tile_side**2
            return np.full(tiles.count(inputs.get(self.pixels), self.encoded(inputs), size), size)
        row_end = [0, 0, rule.merge_size * rule.row_ends]
        sizes: Array = (self.read_grids(inputs) + row_end).prod(1) // self.patches_per_token(rule)
        return sizes

    def patches_per_token(self, rule: Rule) -> int:
        return rule.merge_size**2 * (rule.temporal_merge_size if self.kind == VIDEO else 1)

    def read_grids(self, inputs: Mapping[str, Any]) -> Array:
        grids = inputs.get(self.grids)
        return np.array([] if grids is None else read_grids(self.grids, grids), np.int64).reshape(-1, 3)

    def placeholder(self, rule: Rule) -> int:
        """GLM writes each frame of a video with the tokens of an image."""
        is_image = self.kind == IMAGE or rule.video_markers
        return rule.image_token_id if is_image or rule.video_token_id is None else rule.video_token_id


_TIMING = ("second_per_grid_ts", "video_second_per_grid")
IMAGES = Medium("image", IMAGE, "pixel_values", "image_grid_thw")
VIDEOS = Medium("video", VIDEO, "pixel_values_videos", "video_grid_thw", _TIMING)
MEDIA = (IMAGES, VIDEOS)
GRID_KEYS = (IMAGES.grids, VIDEOS.grids, *_TIMING)
PIXEL_KEYS = (IMAGES.pixels, VIDEOS.pixels, tiles.PIXEL_MASK)


def has_pixels(inputs: Mapping[str, Any]) -> bool:
    return any(inputs.get(medium.pixels) is not None for medium in MEDIA)


def has_media(inputs: Mapping[str, Any]) -> bool:
    """Whether there is any sign of an image, a video or a sound."""
    for key in (IMAGES.grids, VIDEOS.grids, AUDIO_KEYS[0]):
        if inputs.get(key) is not None:
            return True
    return _has_features_or_types(inputs, inputs.get(TYPES))


def has_new_pictures(inputs: Mapping[str, Any]) -> bool:
    """A decoding loop passes the prompt's grids and types on, so those do not count."""
    types = inputs.get(TYPES)
    are_new = types is not None and types.shape[1] == tokens_in(inputs).shape[1]
    return _has_features_or_types(inputs, types if are_new else None)


def _has_features_or_types(inputs: Mapping[str, Any], types: Tensor | None) -> bool:
    if IMAGES.has_features(inputs) or VIDEOS.has_features(inputs):
        return True
    return types is not None and not torch.compiler.is_compiling() and bool(types.any())


def token_kinds(inputs: Mapping[str, Any], rule: Rule, embedding: Any) -> Array:
    """`mm_token_type_ids` on the host. Where they don't cover the tokens, the placeholders tell the same."""
    input_ids, embeds, types = inputs.get("input_ids"), inputs.get("inputs_embeds"), inputs.get(TYPES)
    rows, length = tokens_in(inputs).shape[:2]
    if input_ids is not None and input_ids.shape != (rows, length):
        input_ids = None
    if types is not None and input_ids is None:
        types = types[:, -length:]
    if types is None or types.shape != (rows, length) or rule.tile_side:  # Theirs count markers as image.
        if input_ids is None:
            input_ids = _find_special_tokens(inputs["inputs_embeds"], rule, embedding)
        return kinds_of_tokens(input_ids.cpu().numpy(), rule).astype(np.int64)
    kinds: Array = types.cpu().numpy().astype(np.int64)
    if embeds is None:
        check_placeholders(kinds, inputs, rule)
    return kinds


def check_placeholders(kinds: Array, inputs: Mapping[str, Any], rule: Rule) -> None:
    ids, mask = inputs["input_ids"].cpu().numpy(), inputs.get("attention_mask")
    wrong = (kinds != TEXT) & (ids != rule.image_token_id) & (ids != rule.video_token_id)
    wrong &= ids != rule.audio_token_id
    if wrong.any() and is_padding_mask(mask):
        wrong &= mask[:, -ids.shape[1] :].cpu().numpy() != 0
    if wrong.any():
        row, index = np.argwhere(wrong)[0]
        raise ValueError(
            f"{TYPES} must mark only placeholders as media; got type {kinds[row, index]} for the token "
            f"{ids[row, index]} in row {row} at index {index}. Are both padded on the same side?"
        )


def _find_special_tokens(embeds: Tensor, rule: Rule, embedding: nn.Module) -> Tensor:
    """Token ids in which only placeholders and markers are right. The stock model finds them this way too."""
    special = [rule.image_token_id, rule.video_token_id, rule.audio_token_id, *(rule.video_markers or ())]
    found = torch.full(embeds.shape[:2], -1, device=embeds.device)
    for token in special:
        if token is not None:
            found[(embeds == embedding(found.new_tensor(token)).to(embeds.device)).all(-1)] = token
    return found


def select_grids(inputs: dict[str, Any], medium: Medium, items: Array) -> None:
    """Leave in `inputs` the grids and timing of the items with these numbers, in that order."""
    count = len(medium.read_grids(inputs))
    for key in (medium.grids, *medium.timing):
        if inputs.get(key) is not None and len(inputs[key]) == count:
            inputs[key] = torch.as_tensor(inputs[key])[torch.from_numpy(items)]


def select_items(inputs: dict[str, Any], medium: Medium, items: Array, rule: Rule) -> None:
    """The same for their pixels or features too."""
    if rule.tile_side:
        _select_tiles(inputs, medium, torch.from_numpy(items), rule.tile_side**2)
        return
    if inputs.get(medium.pixels) is not None:
        inputs[medium.pixels] = _select(inputs[medium.pixels], medium.read_grids(inputs).prod(1), items)
    if medium.encoded(inputs) is not None:
        encoded, sizes = copy.copy(medium.encoded(inputs)), medium.sizes(inputs, rule)
        encoded.pooler_output = _select(encoded.pooler_output, sizes, items)
        if getattr(encoded, "deepstack_features", None) is not None:
            encoded.deepstack_features = [_select(each, sizes, items) for each in encoded.deepstack_features]
        _replace_encoded(inputs, medium, encoded)
    select_grids(inputs, medium, items)


def drop_items(inputs: dict[str, Any], medium: Medium) -> None:
    for key in (medium.pixels, medium.grids, *medium.timing):
        inputs.pop(key, None)
    if medium.kind == IMAGE:
        inputs.pop(tiles.PIXEL_MASK, None)
    if medium.encoded(inputs) is not None:
        _replace_encoded(inputs, medium, None)


def _select_tiles(inputs: dict[str, Any], medium: Medium, items: Tensor, tokens: int) -> None:
    if inputs.get(medium.pixels) is not None:
        inputs.update(tiles.select_pixels(inputs, items))
    if medium.encoded(inputs) is not None:
        _replace_encoded(inputs, medium, tiles.select_features(medium.encoded(inputs), items, tokens))


def _replace_encoded(inputs: dict[str, Any], medium: Medium, encoded: Any) -> None:
    if isinstance(inputs.get(ENCODED), Mapping):
        entries = {**inputs[ENCODED], medium.name: encoded}
        inputs[ENCODED] = {name: each for name, each in entries.items() if each is not None}
    else:
        inputs[tiles.FEATURES if inputs.get(ENCODED) is None else ENCODED] = encoded


def _select(rows: Any, sizes: Array, items: Array) -> Any:
    """`rows` are those of all items, in one tensor or in a sequence of them. The result has the same form."""
    is_joined = isinstance(rows, Tensor)
    parts = (rows if is_joined else torch.cat(list(rows))).split(sizes.tolist())
    chosen = tuple(parts[item] for item in items)
    return torch.cat(chosen) if is_joined else chosen
