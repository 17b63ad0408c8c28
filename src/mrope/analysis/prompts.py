"""The batch that a processor would make of a prompt, without any pixels or words."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch

from mrope.positions.rule import Rule

MAX_TOKENS = 2**22
KINDS = ("text", "image", "video")  # In the order of mm_token_type_ids.


@dataclass(frozen=True)
class Item:
    """One part of a prompt, `frames` x `height` x `width` tokens large. Text is one row.

    A frame of tokens lasts `seconds`. `gaps` counts the text tokens between frames, if there are any.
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


def _of_tiles(batch: dict[str, torch.Tensor], rule: Rule, items: Sequence[Item]) -> dict[str, torch.Tensor]:
    for item in items:
        if item.kind != "text" and not item.height == item.width == rule.tile_side:
            raise ValueError(
                f"this model's images and frames are tiles of {rule.tile_side}x{rule.tile_side} tokens; "
                f"got {item.height}x{item.width}"
            )
    types = batch["mm_token_type_ids"].clamp(max=1)
    word = int(rule.image_token_id == 0)
    return batch | {"input_ids": torch.tensor([word, rule.image_token_id])[types], "mm_token_type_ids": types}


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
        return _of_tiles(batch, rule, items)
    placeholders = (rule.image_token_id, rule.video_token_id)
    word = min({0, 1, 2, 3} - {*placeholders, rule.audio_token_id})
    batch["input_ids"] = torch.tensor([word, *placeholders])[types]
    side = rule.merge_size
    for kind, depth in (("image", 1), ("video", rule.temporal_merge_size)):
        grids = [
            [each.frames * depth, each.height * side, each.width * side]
            for each in items
            if each.kind == kind
        ]
        if grids:
            batch[f"{kind}_grid_thw"] = torch.tensor(grids)
    if rule.video_time == "seconds" and "video_grid_thw" in batch:
        batch[rule.timing_key] = torch.tensor([item.seconds for item in items if item.kind == "video"])
    return batch
