"""Conversations as rows of tokens that can be cut anywhere, and their reference: each row prefilled alone."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from transformers import DynamicCache, LogitsProcessor, StaticCache

from examples import tiny
from tests.integrations.models import TALL_IMAGE, VIDEO, assert_same, generate, without

WITH_IMAGES = [family for family in tiny.FAMILIES if family not in tiny.TEXT_FAMILIES]
# One family for each way to mark and place media.
DISTINCT = [*tiny.VISION_FAMILIES, "qwen3_omni_moe", "glm4v", "ernie4_5_vl_moe"]
CACHES = {
    "dynamic": lambda model: DynamicCache(config=model.config),
    "static": lambda model: StaticCache(config=model.config, max_cache_len=512),
}
END = 1  # The token that ends an answer.
_KEYS = {}

# Around a comparison: a refusal passes, and so does the right result, but a wrong result does not.
right_or_refused = partial(suppress, ValueError)


@dataclass(eq=False)
class Item:
    """The pixels, grid and timing of one image or video, or the features of one sound."""

    inputs: dict


class Token(NamedTuple):
    id: int
    type: int = 0
    expert: int = 0
    item: Item | None = None  # Only placeholders have one.
    visible: bool = True


PAD = Token(0, visible=False)


def is_recurrent(model):
    return any(CACHES["dynamic"](model).is_linear)


def takes_video(model):
    return not model.config.model_type.startswith("paddleocr")


def mixes_media(model):
    """Whether one call can hold images and video. GLM gives both one placeholder, and stock mixes them up."""
    return takes_video(model) and not model.config.model_type.startswith("glm")


def video_or_image(model):
    return VIDEO if mixes_media(model) else TALL_IMAGE


def turn(model, *parts, seed=0):
    """The tokens of `tiny.sample(model, *parts)`, as a list."""
    placeholders = {getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    tokens = []
    for index, part in enumerate(parts):
        sample = tiny.sample(model, part, seed=100 * seed + index)
        item, ids = Item(without(sample, *tiny.BY_TOKEN)), sample["input_ids"]
        types = [sample.get(key, 0 * ids) for key in ("mm_token_type_ids", "moe_mm_token_type_ids")]
        columns = torch.cat([ids, *types]).T.tolist()
        tokens += [Token(*column, item if column[0] in placeholders else None) for column in columns]
    return tokens


def padded(rows, side="left"):
    pads = [[PAD] * (max(map(len, rows)) - len(row)) for row in rows]
    return [pad + row if side == "left" else row + pad for pad, row in zip(pads, rows, strict=True)]


def extended(rows, turns):
    return [row + more for row, more in zip(rows, turns, strict=True)]


def items_of(tokens):
    return list(dict.fromkeys(token.item for token in tokens if token.item))


def visible(row):
    return [token for token in row if token.visible]


def _keys(model):
    """Those of a sample of text, which say what kinds of token types the family has."""
    if model.config.model_type not in _KEYS:
        _KEYS[model.config.model_type] = list(tiny.sample(model, 1))
    return _KEYS[model.config.model_type]


def inputs_of(model, rows, begin=0, end=None):
    """The columns from `begin` to `end`, each item that they touch, and a mask over all up to `end`."""
    table = torch.tensor([[(*token[:3], token.visible) for token in row[:end]] for row in rows])
    ids, types, experts, mask = table.to(model.device).permute(2, 0, 1).contiguous()
    by_token = {"input_ids": ids, "mm_token_type_ids": types, "moe_mm_token_type_ids": experts}
    inputs = {key: by_token[key][:, begin:] for key in _keys(model) if key in by_token}
    items = [item.inputs for row in rows for item in items_of(row[begin:end])]
    return inputs | {"attention_mask": mask} | tiny.batch(items)


def prefill_alone(model, row):
    """The logits of a row's visible tokens, with no cache, padding or neighbour."""
    return model(**inputs_of(model, [visible(row)]), use_cache=False).logits[0]


def assert_rows_alone(model, logits, rows, begin, prefill=prefill_alone):
    """`logits` are those of the columns from `begin` on."""
    for actual, row in zip(logits, rows, strict=True):
        shown = [index for index, token in enumerate(row[begin : begin + len(actual)]) if token.visible]
        if shown:
            first = len(visible(row[:begin]))
            assert_same(actual[shown], prefill(model, row)[first : first + len(shown)])


def feed_and_check(model, cache, rows, begin, end=None, prefill=prefill_alone, **options):
    logits = model(**inputs_of(model, rows, begin, end), past_key_values=cache, **options).logits
    assert logits.shape[1] == len(rows[0][begin:end])
    assert_rows_alone(model, logits, rows, begin, prefill)


class EndAfter(LogitsProcessor):
    """Makes each row's answer as long as `lengths` says, with `END` as its last token."""

    def __init__(self, lengths):
        self.lengths, self.steps = torch.tensor(lengths), 0

    def __call__(self, input_ids, scores):
        self.steps += 1
        scores = scores.clone()
        scores[:, END] = torch.where(self.lengths == self.steps, 1e4, -1e4)
        return scores


def generate_and_check(model, inputs, rows, lengths=None, prefill=prefill_alone, **options):
    """`rows` with their answers. The pads after an early end are masked, as a chat loop masks them."""
    lengths = lengths or [3] * len(rows)
    ending = {"eos_token_id": END, "pad_token_id": PAD.id, "logits_processor": [EndAfter(lengths)]}
    output = generate(model, inputs, max_new_tokens=max(lengths), **ending, **options)
    answers = zip(output.sequences[:, -max(lengths) :].tolist(), lengths, strict=True)
    answered = extended(rows, padded([list(map(Token, ids[:length])) for ids, length in answers], "right"))
    assert_rows_alone(model, torch.stack(output.logits, 1), answered, len(rows[0]) - 1, prefill)
    return answered
