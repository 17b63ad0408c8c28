"""Small models on the best device, inputs whose t, h and w all differ, and the one tolerance."""

import copy
import cProfile
import inspect
from functools import cache

import pytest
import torch
import transformers

import mrope
from examples import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGE, TALL_IMAGE = (1, 4, 6), (1, 10, 4)
# Wider than it is long, since transformers 5.17 lets text overlap the time of longer videos.
VIDEO = (2, 8, 12)


# These get every test. The other families share their code, and are tested where they differ.
FAMILIES = tiny.TEXT_FAMILIES + tiny.VISION_FAMILIES
MORE_FAMILIES = [family for family in tiny.FAMILIES if family not in FAMILIES]
with_and_without_deduplication = pytest.mark.parametrize("deduplicate", [True, False])


@cache
def _built(family, **settings):
    return tiny.model(family, **settings).to(DEVICE)


def stock(family="qwen3_vl", **settings):
    return copy.deepcopy(_built(family, **settings))


def patched(family="qwen3_vl", deduplicate=True, **settings):
    return mrope.patch(stock(family, **settings), deduplicate=deduplicate)


def on_variant(name, family="qwen3_vl"):
    model = stock(family)
    return mrope.patch(model, scheme=mrope.load(model.config).variant(name))


def structure(model):
    return [(name, type(module), set(vars(module))) for name, module in model.named_modules()]


def whole_omni(family):
    """The class that Omni checkpoints are saved as, without its talker."""
    thinker = stock(family)
    config = transformers.AutoConfig.for_model(
        family, thinker_config=thinker.config.to_dict(), enable_audio_output=False
    )
    whole = transformers.AutoModelForMultimodalLM.from_config(config).eval()
    whole.thinker.load_state_dict(thinker.state_dict())
    return whole.to(DEVICE)


def mixed_batch(model, side="left"):
    """Two rows of different lengths, with images and a video if the model takes them."""
    if model.config.model_type in tiny.TEXT_FAMILIES:
        return tiny.batch([tiny.sample(model, 12), tiny.sample(model, 5, seed=1)], side)
    rows = [tiny.sample(model, 2, IMAGE, 3, VIDEO, 3), tiny.sample(model, 3, TALL_IMAGE, 2, seed=1)]
    return tiny.batch(rows, side)


def labelled(inputs):
    return {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def compared(inputs, deduplicate):
    """The positions at which outputs equal stock's: with deduplication, all but the padding."""
    return (inputs["attention_mask"] == 1) | (not deduplicate)


def joined(*samples):
    """Samples end to end, as one conversation."""
    keys = dict.fromkeys(key for sample in samples for key in sample)
    return {
        key: torch.cat([s[key] for s in samples if key in s], dim=int(key in tiny.BY_TOKEN)) for key in keys
    }


def without(inputs, *keys):
    return {key: value for key, value in inputs.items() if key not in keys}


def feed(model, cache, inputs):
    return model(**without(inputs, "attention_mask"), past_key_values=cache).logits


def full_prefill(model, *turns):
    """The logits of the last turn, with no cache."""
    return model(**joined(*turns)).logits[:, -turns[-1]["input_ids"].shape[1] :]


def as_text(tokens, like=("mm_token_type_ids",)):
    """Tokens as a sample with the kinds of token types that `like` has."""
    ones = torch.ones_like(tokens)
    return {"input_ids": tokens, "attention_mask": ones} | {
        key: 0 * ones for key in like if "type_ids" in key
    }


def cut(sample, kept):
    return sample | {key: sample[key][:, kept] for key in tiny.BY_TOKEN if key in sample}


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


def count_calls(function, run):
    """Counted by the profiler, since a hook or a wrapper would itself turn a fast path off."""
    with cProfile.Profile() as profile:
        run()
    return sum(
        entry.callcount for entry in profile.getstats() if entry.code is inspect.unwrap(function).__code__
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=3e-5)


def assert_same_generation(actual, expected):
    steps = len(expected.logits)
    assert torch.equal(actual.sequences[:, -steps:], expected.sequences[:, -steps:])
    assert_same(actual.logits, expected.logits)
