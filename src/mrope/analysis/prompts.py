"""The batch that a processor would make of a prompt, without any pixels or words."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch

from mrope.positions.canvas import SIZE_KEYS
from mrope.positions.rule import Rule

MAX_TOKENS = 2**22
KINDS = ("text", "image", "video")  # In the order of mm_token_type_ids.


@dataclass(frozen=True)
class Item:
    """One part of a prompt, `frames` x `height` x `width` tokens large. Text is one row.

    A frame of tokens lasts `seconds`. `gaps` counts the text tokens between frames, if there are any.
    `width` includes the token that some families put at the end of each row.
    """

    kind: Literal["text", "image", "video"]
    frames: int
    height: int
    width: int
    seconds: float = 0.0
    gaps: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return self.frames * self.height * self.width + sum(self.gaps)


def text(tokens: int) -> Item:
    return Item("text", 1, 1, tokens)


def check_size(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise ValueError(f"a prompt may have at most {MAX_TOKENS:,} tokens here; got {tokens:,}")


def spans(items: Sequence[Item]) -> list[slice]:
    ends = [0, *accumulate(item.tokens for item in items)]
    return list(map(slice, ends, ends[1:]))


def _with_tiles(batch: dict[str, torch.Tensor], rule: Rule, items: Sequence[Item]) -> dict[str, torch.Tensor]:
    for item in items:
        if item.kind != "text" and not item.height == item.width == rule.tile_side:
            raise ValueError(
                f"this model's images and frames are tiles of {rule.tile_side}x{rule.tile_side} tokens; "
                f"got {item.height}x{item.width}"
            )
    types = batch["mm_token_type_ids"].clamp(max=1)
    text_id = int(rule.image_token_id == 0)
    input_ids = torch.tensor([text_id, rule.image_token_id])[types]
    return batch | {"input_ids": input_ids, "mm_token_type_ids": types}


def _with_markers(
    batch: dict[str, torch.Tensor], rule: Rule, items: Sequence[Item]
) -> dict[str, torch.Tensor]:
    """A rule's markers take the place of the text beside each picture, which has no slices."""
    markers, types = rule.image_markers or rule.canvas_markers, batch["mm_token_type_ids"][0]
    assert markers is not None
    pictures = [
        (item.kind, item.height, item.width)
        for item in items
        if item.kind != "text"
        for _ in range(item.frames)
    ]
    if len(rule.picture_token_ids) == 1 and any(item.kind == "video" for item in items):
        raise ValueError("this model takes no video")
    inside = types != 0
    opens, closes = inside.roll(-1) & ~inside, inside.roll(1) & ~inside
    if inside[0] or inside[-1] or (opens & closes).any() or opens.sum() != len(pictures):
        raise ValueError("this model needs a text token of its own on each side of a picture, as its marker")
    text_id = min(set(range(8)) - {*markers, *rule.picture_token_ids})
    tokens = torch.tensor([text_id, *rule.picture_token_ids])[types]
    tokens[opens], tokens[closes] = markers[:2]
    batch, side = batch | {"input_ids": tokens[None]}, rule.merge_size
    for code, key in SIZE_KEYS.items():
        sizes = [[height * side, width * side] for kind, height, width in pictures if kind == KINDS[code]]
        if sizes and rule.canvas_markers:
            batch[key] = torch.tensor(sizes)
        elif sizes:
            batch["image_grid_thw"] = torch.tensor([[1, *size] for size in sizes])
    return batch | ({"images_per_sample": torch.tensor([len(pictures)])} if rule.image_markers else {})


def build_batch(rule: Rule | None, items: Sequence[Item]) -> dict[str, torch.Tensor]:
    check_size(sum(item.tokens for item in items))
    runs = []
    for item in items:
        code, frame = KINDS.index(item.kind), item.height * item.width
        for gap in item.gaps:
            runs += [(code, frame), (0, gap)]
        runs.append((code, frame * (item.frames - len(item.gaps))))
    kinds, lengths = torch.tensor(runs).T
    types = kinds.repeat_interleave(lengths)[None]
    batch = {"input_ids": types, "attention_mask": torch.ones_like(types), "mm_token_type_ids": types}
    if rule is None:
        return batch

    if rule.tile_side:
        return _with_tiles(batch, rule, items)
    if rule.reads_markers:
        return _with_markers(batch, rule, items)
    placeholders = (rule.image_token_id, rule.video_token_id)
    text_id = min({0, 1, 2, 3} - {*placeholders, rule.audio_token_id})
    batch["input_ids"] = torch.tensor([text_id, *placeholders])[types]
    side = rule.merge_size
    for kind, depth in (("image", 1), ("video", rule.temporal_merge_size)):
        grids = [
            [each.frames * depth, each.height * side, (each.width - rule.row_ends) * side]
            for each in items
            if each.kind == kind
        ]
        if grids:
            batch[f"{kind}_grid_thw"] = torch.tensor(grids)
    if rule.video_time == "seconds" and "video_grid_thw" in batch:
        batch[rule.timing_key] = torch.tensor([item.seconds for item in items if item.kind == "video"])
    return batch
