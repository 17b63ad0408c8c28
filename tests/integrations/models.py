"""Small models on the best device, inputs whose t, h and w all differ, and the one tolerance."""

import copy
from functools import cache

import torch

import mrope
from examples import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGE, TALL_IMAGE = (1, 4, 6), (1, 10, 4)
# Wider than it is long, since transformers 5.17 lets text overlap the time of longer videos.
VIDEO = (2, 8, 12)


@cache
def _built(family, **settings):
    return tiny.model(family, **settings).to(DEVICE)


def stock(family="qwen3_vl", **settings):
    return copy.deepcopy(_built(family, **settings))


def patched(family="qwen3_vl", **settings):
    return mrope.patch(stock(family, **settings))


def mixed_batch(model, side="left"):
    """Two rows of different lengths, with images and a video if the model takes them."""
    if model.config.model_type in tiny.TEXT_FAMILIES:
        return tiny.batch([tiny.sample(model, 12), tiny.sample(model, 5, seed=1)], side)
    rows = [tiny.sample(model, 2, IMAGE, 3, VIDEO, 3), tiny.sample(model, 3, TALL_IMAGE, 2, seed=1)]
    return tiny.batch(rows, side)


def labelled(inputs):
    return {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def joined(*samples):
    """Samples end to end, as one conversation."""
    keys = dict.fromkeys(key for sample in samples for key in sample)
    by_token = ("input_ids", "attention_mask", "mm_token_type_ids")
    return {key: torch.cat([s[key] for s in samples if key in s], dim=int(key in by_token)) for key in keys}


def without(inputs, *keys):
    return {key: value for key, value in inputs.items() if key not in keys}


def cache_of(outputs):
    return outputs["cache"] if "cache" in outputs else outputs["past_key_values"]


def gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def generate(model, inputs, **options):
    """The tokens, and each step's logits: a random model's tokens alone would hide small errors."""
    options = {"max_new_tokens": 4, "do_sample": False, "disable_compile": True, **options}
    return model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=3e-5)


def assert_same_generation(actual, expected):
    steps = len(expected.logits)
    assert torch.equal(actual.sequences[:, -steps:], expected.sequences[:, -steps:])
    assert_same(actual.logits, expected.logits)
