"""The batches on which a position rule is checked. Probe files hold them, so a change needs a new version."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mrope.analysis.prompts import Item, build_batch, spans, text
from mrope.positions.rule import Rule
from mrope.schemes.sources import Checkpoint
from mrope.verification.markers import find_markers, write_markers

Batch = dict[str, Tensor]

# Whole, under one, over one, and 1.2 frames a second, where fp32 and fp64 round a frame's time differently.
_SECONDS = (1.0, 0.75, 1.5, 2 / 1.2)
# An hour at the processors' cap on frames. These seconds lie midway between two numbers of fp16.
_LONG_FRAMES, _LONG_SECONDS = 384, 9.371
_BY_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")


@dataclass(frozen=True)
class Case:
    """One prompt, or several as the rows of a padded batch."""

    name: str
    rows: list[list[Item]]
    batch: Batch

    @property
    def is_padded(self) -> bool:
        return len(self.rows) > 1

    @property
    def label(self) -> str:
        return self.name.replace("_", "-")


def make_cases(checkpoint: Checkpoint) -> list[Case]:
    rule = checkpoint.scheme.rule
    prompts = {"text": [text(7)]} if rule is None else _prompts(rule)
    cases = [Case(name, [items], _marked_batch(checkpoint, items)) for name, items in prompts.items()]
    rows = [prompts[name] for name in ("video_0", "text", "videos", "images") if name in prompts]
    rows.insert(1, [text(3)])
    batches = [_marked_batch(checkpoint, items) for items in rows]
    return cases + [Case(f"{side}_padded", rows, _padded(batches, side)) for side in ("left", "right")]


def _prompts(rule: Rule) -> dict[str, list[Item]]:
    """Videos are longer than they are wide, so that their time decides where the next text goes."""

    def image(height: int, width: int) -> Item:
        return Item("image", 1, rule.tile_side or height, rule.tile_side or width)

    def video(frames: int, height: int, width: int, seconds: float) -> Item:
        gaps = (4,) * (frames - 1) if rule.video_time == "timestamps" or rule.canvas_markers else ()
        return Item("video", frames, rule.tile_side or height, rule.tile_side or width, seconds, gaps)

    def prompt(*media: Item) -> list[Item]:
        """Each ends with an image, which shows where the media before it left off."""
        return [text(2), *(part for item in media for part in (item, text(5))), image(5, 2), text(2)]

    if rule.image_markers:  # It takes no video.
        return {"images": prompt(image(2, 3)), "text": [text(7)]}
    rates = _SECONDS if rule.video_time == "seconds" else _SECONDS[:1]
    return {
        "images": prompt(image(2, 3)),
        **{f"video_{index}": prompt(video(6, 2, 3, seconds)) for index, seconds in enumerate(rates)},
        "videos": prompt(video(4, 3, 2, 2.0), video(7, 2, 4, 0.5), video(5, 4, 3, 3.0)),
        "long_video": prompt(video(_LONG_FRAMES, 2, 3, _LONG_SECONDS)),
    }


def _marked_batch(checkpoint: Checkpoint, items: list[Item]) -> Batch:
    rule = checkpoint.scheme.rule
    batch = {key: value.clone() for key, value in build_batch(rule, items).items()}
    # A tile's markers are words of the chat template, and those that a rule reads are there already.
    if rule is None or rule.tile_side or rule.reads_markers:
        return batch
    markers, types = find_markers(rule, checkpoint.config), batch["mm_token_type_ids"][0]
    for span in spans(items):
        kinds = torch.zeros_like(types)
        kinds[span] = types[span]
        write_markers(batch["input_ids"][0], kinds, rule, markers)
    return batch


def _padded(batches: list[Batch], side: str) -> Batch:
    text_id = int(batches[1]["input_ids"][0, 0])
    joined = {}
    for key in dict.fromkeys(key for batch in batches for key in batch):
        values = [batch[key] for batch in batches if key in batch]
        if key in _BY_TOKEN:
            rows, padding = [row[0] for row in values], text_id if key == "input_ids" else 0
            joined[key] = pad_sequence(rows, batch_first=True, padding_value=padding, padding_side=side)
        else:
            joined[key] = torch.cat(values)
    return joined
