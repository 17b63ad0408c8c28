"""Offsets stay with the conversation that they belong to."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

import mrope
from examples import tiny
from tests.integrations.models import (
    IMAGE,
    TALL_IMAGE,
    VIDEO,
    as_text,
    assert_same,
    assert_same_generation,
    cache_of,
    cut,
    feed,
    full_prefill,
    generate,
    gradients,
    joined,
    labelled,
    mixed_batch,
    patched,
    stock,
    without,
)

vision_families = pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
CACHES = {
    "dynamic": lambda model: DynamicCache(config=model.config),
    "static": lambda model: StaticCache(config=model.config, max_cache_len=256),
}
every_cache = pytest.mark.parametrize("new_cache", CACHES.values(), ids=CACHES)

pytestmark = pytest.mark.usefixtures("no_grad")


@vision_families
def test_decoding_after_another_prefill_is_at_position_7(family):
    model = patched(family)
    first = cache_of(model(**tiny.sample(model, 1, IMAGE, 1)))
    model(**tiny.sample(model, 2, VIDEO, 1))
    seen = []
    model.get_decoder().rotary_emb.register_forward_pre_hook(lambda _, args: seen.append(args[1]))
    feed(model, first, tiny.sample(model, 1))
    assert seen[0].flatten().tolist() == [7, 7, 7]


@vision_families
@every_cache
def test_two_conversations_alternate(family, new_cache):
    model = patched(family)
    scripts = [
        [(2, IMAGE, 1), (1,), (1, TALL_IMAGE, 2), (3,), (1,)],
        [(3, VIDEO, 2), (1,), (2,), (1, VIDEO, IMAGE, 1), (1,)],
    ]
    caches, histories = [new_cache(model), new_cache(model)], [[], []]
    for step, turns in enumerate(zip(*scripts, strict=True)):
        for parts, cache, history in zip(turns, caches, histories, strict=True):
            history.append(tiny.sample(model, *parts, seed=step))
            assert_same(feed(model, cache, history[-1]), full_prefill(model, *history))


@vision_families
@every_cache
@pytest.mark.parametrize("given", ["all", "all tokens, new media", "new"])
@pytest.mark.parametrize("second", [(1, TALL_IMAGE, 1, VIDEO, 2), (3,)], ids=["media", "text"])
def test_a_second_turn_of_generate_equals_a_full_prefill(family, new_cache, given, second):
    model = patched(family)
    first, cache = tiny.sample(model, 2, VIDEO, IMAGE, 2), new_cache(model)
    answer = generate(model, first, past_key_values=cache).sequences[:, -4:]
    # The cache has not seen the answer's last token.
    new = joined(as_text(answer[:, -1:]), tiny.sample(model, *second, seed=1))
    everything = joined(first, as_text(answer[:, :-1]), new)
    expected = generate(model, everything)
    generate(model, tiny.sample(model, 1, TALL_IMAGE, 1))

    by_token = {key: everything[key] for key in ("input_ids", "attention_mask", "mm_token_type_ids")}
    inputs = {
        "all": everything,
        "all tokens, new media": new | by_token,
        "new": new | {"attention_mask": everything["attention_mask"]},
    }[given]
    assert_same_generation(generate(model, inputs, past_key_values=cache), expected)


@vision_families
@pytest.mark.parametrize("second", [(1, IMAGE, 2), (5,)], ids=["media", "text"])
def test_each_row_of_a_padded_batch_continues_from_its_own_position(family, second):
    model = patched(family)
    first = [tiny.sample(model, 2, VIDEO, 1), tiny.sample(model, 1, TALL_IMAGE, 2, seed=1)]
    then = [tiny.sample(model, 2, seed=2), tiny.sample(model, *second, seed=3)]
    cache = cache_of(model(**tiny.batch(first, "right")))
    mask = torch.cat([tiny.batch(first, "right")["attention_mask"], tiny.batch(then)["attention_mask"]], 1)
    logits = model(**tiny.batch(then) | {"attention_mask": mask}, past_key_values=cache).logits
    for row, turns in enumerate(zip(first, then, strict=True)):
        assert_same(logits[row, -1], full_prefill(model, *turns)[0, -1])


@vision_families
def test_a_training_step_after_generate_sees_no_offset(family):
    fresh, used = patched(family), patched(family)
    generate(used, mixed_batch(used), num_beams=2)
    text = labelled(tiny.sample(used, 9))
    embedded = without(text, "input_ids") | {"inputs_embeds": used.get_input_embeddings()(text["input_ids"])}
    with torch.enable_grad():
        for inputs in (text, embedded, labelled(tiny.sample(used, 1, TALL_IMAGE, 4))):
            assert_same(gradients(used.train(), inputs), gradients(fresh.train(), inputs))


def test_offsets_follow_a_cache_that_is_copied_cropped_or_repeated():
    model = patched()
    prefix, dropped, then = (tiny.sample(model, 2, grid, 1) for grid in (IMAGE, VIDEO, TALL_IMAGE))
    cache = copy.deepcopy(cache_of(model(**joined(prefix, dropped))))
    cache.crop(-dropped["input_ids"].shape[1])
    cache.batch_repeat_interleave(2)
    expected = full_prefill(model, prefix, then).expand(2, -1, -1)
    assert_same(feed(model, cache, tiny.batch([then, then])), expected)


@pytest.mark.parametrize(
    ("kind", "move", "rows"),
    [
        ("dynamic", lambda cache, pick: cache.reorder_cache(pick([2, 0, 1])), [2, 0, 1]),
        ("static", lambda cache, pick: cache.reorder_cache(beam_idx=pick([1, 1, 0])), [1, 1, 0]),
        ("dynamic", lambda cache, pick: cache.batch_select_indices(pick([2, 1])), [2, 1]),
        ("dynamic", lambda cache, pick: cache.batch_select_indices(pick([False, True, False])), [1]),
        (
            "dynamic",
            lambda c, _: (c.batch_repeat_interleave(2), c.batch_select_indices([5, 0, 2])),
            [2, 0, 1],
        ),
    ],
)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_offsets_follow_rows_that_the_caller_moves(kind, move, rows, duplicate):
    model = patched()
    prompts = [tiny.sample(model, 2, VIDEO, 1), tiny.sample(model, 1, TALL_IMAGE, 2), tiny.sample(model, 5)]
    first, then, original = tiny.batch(prompts), tiny.sample(model, 2, seed=1), CACHES[kind](model)
    model(**first, past_key_values=original)
    moved = duplicate(original)
    move(moved, lambda values: torch.tensor(values, device=model.device))
    for cache, order in ((moved, rows), (original, [0, 1, 2])):
        mask = torch.nn.functional.pad(first["attention_mask"][order], (0, 2), value=1)
        logits = model(then["input_ids"].repeat(len(order), 1), mask, past_key_values=cache).logits
        assert_same(logits, torch.cat([full_prefill(model, prompts[row], then) for row in order]))


def test_a_row_that_sits_out_a_step_does_not_advance():
    model = patched()
    prompt, step = tiny.sample(model, 2, IMAGE, 1), tiny.sample(model, 1)
    first = tiny.batch([prompt, prompt])
    cache, mask = cache_of(model(**first)), first["attention_mask"]
    for active in ([[0], [1]], [[1], [1]]):
        mask = torch.cat([mask, mask.new_tensor(active)], dim=1)
        logits = model(step["input_ids"].repeat(2, 1), mask, past_key_values=cache).logits
    assert_same(logits, torch.cat([full_prefill(model, prompt, *[step] * steps) for steps in (1, 2)]))


def test_a_reset_cache_starts_from_zero():
    model = patched()
    cache = CACHES["static"](model)
    generate(model, tiny.sample(model, 2, VIDEO, 1), past_key_values=cache)
    cache.reset()
    first, then = tiny.sample(model, 1), tiny.sample(model, 1, IMAGE, 2, seed=1)
    fed = generate(model, first, past_key_values=cache, max_new_tokens=8).sequences[:, :-1]
    assert_same(feed(model, cache, then), full_prefill(model, as_text(fed), then))


def test_positions_that_the_caller_gave_are_continued():
    model = patched()
    first, then = tiny.sample(model, 2, IMAGE, 1), tiny.sample(model, 1, TALL_IMAGE, 1)
    ids = mrope.load(model.config).positions(first, start=100).for_transformers()
    cache = cache_of(model(**first, position_ids=ids))
    assert_same(feed(model, cache, then), full_prefill(model, first, then))


def test_speculative_decoding_equals_greedy():
    model = patched()
    inputs = tiny.sample(model, 30, IMAGE, 30)
    expected = generate(model, inputs, max_new_tokens=12).sequences
    actual = generate(model, inputs, max_new_tokens=12, assistant_model=patched(seed=1)).sequences
    assert torch.equal(actual, expected)


def test_a_cache_whose_offsets_are_unknown_is_refused():
    model = patched()
    step = tiny.sample(model, 1)
    with pytest.raises(ValueError, match="filled by a patched model, or come with position_ids"):
        feed(model, cache_of(stock()(**tiny.sample(model, 2, IMAGE, 1))), step)
    with pytest.raises(ValueError, match="the cache's 2 rows; got 1"):
        feed(model, cache_of(model(**mixed_batch(model))), step)


@pytest.mark.parametrize("call", ["forward", "generate"])
def test_a_mask_that_leaves_out_the_cache_is_refused(call):
    model = patched()
    cache = cache_of(model(**tiny.sample(model, 1, IMAGE, 1)))
    with pytest.raises(ValueError, match=r"attention_mask must cover the 10 cached tokens .*; got 3 columns"):
        getattr(model, call)(**tiny.sample(model, 3), past_key_values=cache)
    assert cache.get_seq_length() == 10


def test_padding_between_an_image_and_text_does_not_hide_where_the_image_ended():
    model, cache = patched(), DynamicCache()
    image, words = cut(tiny.sample(model, 1, IMAGE), slice(-1)), tiny.sample(model, 2)
    pads = as_text(words["input_ids"]) | {"attention_mask": 0 * words["attention_mask"]}
    model(**joined(image, pads, words), past_key_values=cache)
    cache.crop(-2)
    assert mrope.next_position(cache).tolist() == [5]


def test_next_position_follows_the_latest_mask_unless_it_is_given_one():
    model, cache = patched(), DynamicCache()
    prompt = tiny.sample(model, 1, IMAGE, 3)
    model(**prompt, past_key_values=cache)
    mask = torch.nn.functional.pad(prompt["attention_mask"][:, :-2], (0, 3))
    model(prompt["input_ids"][:, :1], mask, past_key_values=cache)
    assert mrope.next_position(cache).tolist() == [7]
    assert mrope.next_position(cache, torch.ones_like(mask)).tolist() == [9]
    with pytest.raises(ValueError, match="cover the cache's 1 rows of 13 tokens"):
        mrope.next_position(cache, mask[:, :5])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_row_that_is_overwritten_in_place_takes_the_positions_of_its_source(family, mode):
    model = patched(family)
    rows = [
        tiny.sample(model, 4),
        tiny.sample(model, *((9,) if family == "qwen3" else (1, IMAGE, 1)), seed=1),
    ]
    first, step = tiny.batch(rows, "right"), tiny.sample(model, 1)
    with mode():
        cache = cache_of(model(**first))
        for layer in cache.layers:
            layer.keys[0], layer.values[0] = layer.keys[1], layer.values[1]
        logits = model(step["input_ids"].repeat(2, 1), past_key_values=cache).logits
        assert_same(logits, full_prefill(model, rows[1], step).expand(2, -1, -1))


def test_a_conversation_goes_on_after_generate_was_stopped_between_steps():
    def stop(input_ids, scores):
        if input_ids.shape[1] == prompt["input_ids"].shape[1] + 2:
            fed.append(input_ids[:, -2:])
            raise KeyboardInterrupt
        return scores

    model, cache, fed = patched(), DynamicCache(), []
    prompt, then = tiny.sample(model, 2, IMAGE, 1), tiny.sample(model, 1, TALL_IMAGE, 1)
    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt, past_key_values=cache, logits_processor=[stop])
    assert_same(feed(model, cache, then), full_prefill(model, prompt, as_text(fed[0]), then))
