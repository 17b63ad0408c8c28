"""`generate` on a stream that has evicted frames is right, or refuses."""

import pytest

import mrope
from examples import tiny
from tests.integrations.conversations import (
    feed_and_check,
    generate_and_check,
    inputs_of,
    right_or_refused,
    turn,
)
from tests.integrations.models import IMAGE, patched

pytestmark = [pytest.mark.parametrize("family", tiny.VISION_FAMILIES), pytest.mark.usefixtures("no_grad")]


def stream(family, frames=4):
    """A model, its cache, the tokens that are left in it and all that it was fed.

    The model has one layer, so that the cache equals a prefill of what is left.
    """
    model = patched(family, num_hidden_layers=1)
    cache, prompt = mrope.StreamingCache(model, frames=2), turn(model, 3)
    shown = [turn(model, 1, IMAGE, seed=seed) for seed in range(frames)]
    model(**inputs_of(model, [prompt]), past_key_values=cache)
    for frame in shown:
        cache.start_frame()
        model(**inputs_of(model, [frame]), past_key_values=cache)
    return (
        model,
        cache,
        prompt + shown[-2] + shown[-1],
        [token for part in (prompt, *shown) for token in part],
    )


@pytest.mark.parametrize("length", [4, 30], ids=["short", "longer than the cache"])
def test_a_question_as_embeddings(family, length):
    model, cache, left, _ = stream(family)
    question = turn(model, length, seed=9)
    inputs = inputs_of(model, [question])
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    with right_or_refused():
        generate_and_check(model, inputs, [left + question], past_key_values=cache)


@pytest.mark.parametrize("where", ["generation config", "argument"])
def test_use_cache_is_off(family, where):
    model, cache, left, _ = stream(family)
    question, options = turn(model, 4, seed=9), {"use_cache": False} if where == "argument" else {}
    model.generation_config.use_cache = where == "argument"
    with right_or_refused():
        generate_and_check(
            model, inputs_of(model, [question]), [left + question], past_key_values=cache, **options
        )


@pytest.mark.parametrize(("frames", "given"), [(2, "all"), (4, "all"), (4, "what is left")])
def test_the_whole_conversation(family, frames, given):
    model, cache, left, everything = stream(family, frames)
    question = turn(model, 4, seed=9)
    inputs = inputs_of(model, [(everything if given == "all" else left) + question])
    with right_or_refused():
        generate_and_check(model, inputs, [left + question], past_key_values=cache)


@pytest.mark.parametrize("when", ["before the first token", "midway"])
def test_the_model_moves_to_another_scheme(family, when):
    model, cache, _, _ = stream(family)
    other = mrope.load(model.config).variant("videorope")
    prompt, frames = turn(model, 3), [turn(model, 1, IMAGE, seed=seed) for seed in range(4)]
    if when == "midway":
        frames.append(turn(model, 1, IMAGE, seed=4))
    else:
        cache.reset()
    mrope.patch(model, scheme=other)
    question = turn(model, 4, seed=9)
    with right_or_refused():
        if when != "midway":
            feed_and_check(model, cache, [prompt], 0)
        for frame in frames[-1:] if when == "midway" else frames:
            cache.start_frame()
            model(**inputs_of(model, [frame]), past_key_values=cache)
        rows = [prompt + frames[-2] + frames[-1] + question]
        generate_and_check(model, inputs_of(model, [question]), rows, past_key_values=cache)
