"""Batches whose rows share prefixes, and a count of the tokens that a decoder computes."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

from examples import tiny
from tests.integrations.conversations import inputs_of, mixes_media, padded, turn, visible
from tests.integrations.models import IMAGE, VIDEO, assert_same, gradients

# Their attention is not ours.
SPARSE = [family for family in tiny.FAMILIES if family.startswith(("qwen4", "hy_v4"))]
SERVED = [family for family in (*tiny.FAMILIES, *tiny.TILE_FAMILIES) if family not in SPARSE]


def prompt_for(model, seed=0):
    family = model.config.model_type
    if family in tiny.TEXT_FAMILIES:
        return turn(model, 13, seed=seed)
    has_video = mixes_media(model) and family not in tiny.TILE_FAMILIES
    return turn(model, 2, IMAGE, 1, *[VIDEO] * has_video, 2, seed=seed)


def tree(model):
    """Two questions on a prompt, answers to each, a repeated row, one that ends early, and a stranger."""
    prompt = prompt_for(model)
    first, second, *answers = (turn(model, n, seed=seed) for seed, n in enumerate((3, 5, 4, 4, 1, 6), 1))
    return [
        prompt + first + answers[0],
        prompt + second + answers[2],
        prompt_for(model, seed=9) + first,
        prompt + first + answers[1],
        prompt + first,
        prompt + second + answers[3],
        prompt + first + answers[0],
    ]


def count_distinct(rows):
    rows = [tuple(visible(row)) for row in rows]
    return len({row[:end] for row in rows for end in range(1, len(row) + 1)})


def training_batch(model, rows, side="right"):
    inputs = inputs_of(model, padded(rows, side))
    is_target = inputs["attention_mask"] * inputs["attention_mask"].roll(1, 1) == 1
    return inputs | {"labels": inputs["input_ids"].masked_fill(~is_target, -100), "use_cache": False}


@contextmanager
def counting(model):
    """The tokens of each call of the last layer's k_proj. A hook would itself turn deduplication off."""
    weight, counts = model.get_decoder().layers[-1].self_attn.k_proj.weight, []

    class Counter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1] is weight:
                counts.append(args[0].shape[:-1].numel())
            return function(*args, **kwargs or {})

    with Counter():
        yield counts


def assert_same_step(model, theirs, inputs, tokens):
    """Loss and gradients are stock's, and the model computes so many tokens for them."""
    with counting(model) as counts:
        actual = gradients(model, inputs)
    assert_same(actual, gradients(theirs, inputs))
    assert counts[0] == tokens
