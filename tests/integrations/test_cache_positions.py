"""A cache knows the position of each token that it holds, and guesses none."""

import copy
import inspect

import pytest
import torch
import transformers

import mrope
from examples import tiny
from tests.integrations.conversations import (
    CACHES,
    DISTINCT,
    WITH_IMAGES,
    extended,
    feed_and_check,
    generate_and_check,
    inputs_of,
    is_recurrent,
    padded,
    right_or_refused,
    turn,
    video_or_image,
)
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    TALL_IMAGE,
    VIDEO,
    assert_same,
    assert_same_generation,
    generate,
    on_variant,
    patched,
    stock,
    without,
)

vision_families = pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
distinct_families = pytest.mark.parametrize("family", DISTINCT)
every_cache = pytest.mark.parametrize("kind", CACHES)

pytestmark = pytest.mark.usefixtures("no_grad")


def filled(model, rows, kind="dynamic"):
    cache = CACHES[kind](model)
    model(**inputs_of(model, rows), past_key_values=cache)
    return cache


def positions_of(model, rows):
    return mrope.load(model.config).positions(inputs_of(model, rows))


def chat_with_early_ends(model, given, kind="dynamic"):
    cache, rows, fed = CACHES[kind](model), [[], []], 0
    for seed, (parts, lengths) in enumerate(
        [
            ([(2, IMAGE, 1), (1, TALL_IMAGE, 3)], [1, 5]),
            ([(3,), (2,)], [4, 2]),
            ([(1, video_or_image(model), 2), (4,)], [2, 2]),
        ]
    ):
        rows = extended(rows, padded([turn(model, *each, seed=seed) for each in parts]))
        if given == "forward" and fed:
            feed_and_check(model, cache, rows, fed, -1)
            fed = len(rows[0]) - 1
        inputs = inputs_of(model, rows, 0 if given == "whole" else fed)
        rows = generate_and_check(model, inputs, rows, lengths, past_key_values=cache)
        fed = len(rows[0]) - 1


@pytest.mark.parametrize("family", WITH_IMAGES)
def test_pads_after_an_early_end_take_no_position_once_they_are_masked(family):
    model = patched(family)
    if is_recurrent(model):
        pytest.skip("a recurrent state can't forget the pads that it was fed")
    chat_with_early_ends(model, "whole")


@every_cache
@pytest.mark.parametrize("given", ["whole", "new", "forward"])
@pytest.mark.parametrize("variant", ["mrope", "mrope-i", "circlerope"])
def test_early_ends_on_other_schemes_caches_and_calls(variant, given, kind):
    chat_with_early_ends(on_variant(variant, "qwen2_5_vl"), given, kind)


@vision_families
@pytest.mark.parametrize("given", ["whole", "all tokens, new media", "new"])
def test_beams_on_a_warm_cache_get_the_images_of_their_own_rows(family, given):
    model = patched(family)
    first = padded([turn(model, 2, IMAGE, 1), turn(model, 3, seed=1)])
    rows = extended(first, padded([turn(model, IMAGE, 1, seed=2), turn(model, IMAGE, 2, seed=3)]))
    whole, new = inputs_of(model, rows), inputs_of(model, rows, len(first[0]))
    tokens = {key: whole[key] for key in tiny.BY_TOKEN if key in whole}
    inputs, cache = {"whole": whole, "new": new}.get(given, new | tokens), filled(model, first)
    cache.batch_repeat_interleave(2)
    expected = generate(model, whole, num_beams=2)
    assert_same_generation(generate(model, inputs, num_beams=2, past_key_values=cache), expected)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("variant", ["mrope-i", "omnirope", "videorope", "v2pe"])
def test_an_image_follows_a_padded_turn_of_text(family, side, variant):
    model = on_variant(variant, family)
    first = padded([turn(model, 9), turn(model, 2, seed=1)], side)
    rows = extended(first, padded([turn(model, 1, IMAGE, 2), turn(model, TALL_IMAGE, 1, seed=1)], side))
    feed_and_check(model, filled(model, first), rows, 9)


@vision_families
@pytest.mark.parametrize("side", ["left", "right"])
def test_next_position_is_that_of_each_row(family, side):
    model = patched(family)
    cache = filled(model, padded([turn(model, 1, IMAGE, 1), turn(model, 4)], side))
    assert mrope.next_position(cache).tolist() == [7, 4]
    cache.batch_repeat_interleave(2)
    assert mrope.next_position(cache).tolist() == [7, 7, 4, 4]
    with pytest.raises(ValueError, match="position"):
        mrope.next_position(filled(stock(family), [turn(model, 1, IMAGE, 1)]))


@vision_families
@pytest.mark.parametrize("cropped", [2, 3, 5])
def test_a_stock_models_cache_is_continued_and_cropped_back(family, cropped):
    model = patched(family)
    rows = [turn(model, 2, VIDEO, 9)]
    length = len(rows[0])
    cache = filled(stock(family), [rows[0][:-3]])
    ids = positions_of(model, rows).for_transformers()[..., -3:]
    feed_and_check(model, cache, rows, length - 3, position_ids=ids)
    cache.crop(-cropped)
    with right_or_refused():
        feed_and_check(model, cache, rows, length - cropped)


@vision_families
@pytest.mark.parametrize("emptied", ["static reset", "dynamic reset", "dynamic crop"])
@pytest.mark.parametrize("more", [0, 4], ids=["as long", "longer"])
def test_a_stock_model_refills_a_cache_that_was_emptied(family, emptied, more):
    model, (kind, way) = patched(family), emptied.split()
    first = turn(model, 2, VIDEO, 2)
    cache = filled(model, [first], kind)
    if way == "reset":
        cache.reset()
    else:
        cache.crop(-len(first))
    if cache.get_seq_length():
        pytest.skip("this release's reset zeroes a dynamic cache and keeps its length")
    rows = [turn(model, len(first) + more + 3, seed=1)]
    stock(family)(**inputs_of(model, rows, 0, -3), past_key_values=cache)
    with right_or_refused():
        feed_and_check(model, cache, rows, len(first) + more)


@pytest.mark.parametrize(
    ("kind", "method", "argument", "order"),
    [
        ("dynamic", "reorder_cache", [1, 0], [1, 0]),
        ("static", "reorder_cache", [1, 0], [1, 0]),
        ("dynamic", "batch_select_indices", [1], [1]),
        ("dynamic", "batch_repeat_interleave", 2, [0, 0, 1, 1]),
    ],
)
@pytest.mark.parametrize("original", ["dropped", "kept"])
def test_the_rows_of_a_shallow_copy_move(kind, method, argument, order, original):
    model = patched()
    rows = padded([turn(model, 2, VIDEO, 1), turn(model, 1, IMAGE, 2, seed=1)])
    originals = [filled(model, rows, kind)]
    cache = copy.copy(originals[0])
    if original == "dropped":
        originals.clear()
    getattr(cache, method)(torch.tensor(argument, device=DEVICE) if isinstance(argument, list) else argument)
    moved = [rows[index] + turn(model, 2, seed=2) for index in order]
    feed_and_check(model, cache, moved, len(rows[0]))
    for other in originals:  # It shares its layers with the copy, so it has moved and grown too.
        with right_or_refused():
            feed_and_check(model, other, [row + turn(model, 2) for row in moved], len(moved[0]))


@vision_families
@pytest.mark.parametrize("into", ["the first", "a new cache", "a cache of two rows"])
def test_the_tensors_of_two_caches_are_joined_into_a_batch(family, into):
    model = patched(family)
    image = turn(model, 1, TALL_IMAGE, 2)
    rows = [image, turn(model, len(image), seed=1)]
    caches = [filled(model, [row]) for row in rows]
    cache = {
        "the first": caches[0],
        "a new cache": CACHES["dynamic"](model),
        "a cache of two rows": filled(model, [image, image]),
    }[into]
    for index, (one, other) in enumerate(zip(caches[0].layers, caches[1].layers, strict=True)):
        keys, values = torch.cat([one.keys, other.keys]), torch.cat([one.values, other.values])
        if into == "a new cache":
            cache.update(keys, values, index)
        else:
            cache.layers[index].keys, cache.layers[index].values = keys, values
    with right_or_refused():
        feed_and_check(model, cache, [row + turn(model, 2) for row in rows], len(image))


@distinct_families
@pytest.mark.parametrize("call", ["forward", "generate"])
def test_a_cache_goes_on_at_the_next_of_pruned_positions(family, call):
    model = patched(family)
    prompts = padded([turn(model, 3, IMAGE)[:-1], turn(model, 1, TALL_IMAGE)[:-1]])
    kept = inputs_of(model, prompts)["attention_mask"].bool()
    kept[0, -5:], kept[1, -4:] = False, False
    pruned = positions_of(model, prompts).keep(kept)
    # Words stand in for the embeddings of the tokens that were kept.
    words = padded([turn(model, length, seed=length) for length in kept.sum(1).tolist()])
    inputs, cache = inputs_of(model, words), CACHES["dynamic"](model)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]

    if call == "forward":
        embeds = model.get_input_embeddings()(ids)
        first = model(inputs_embeds=embeds, attention_mask=mask, positions=pruned, past_key_values=cache)
        assert mrope.next_position(cache).tolist() == [7, 7]
        rows = [row + turn(model, 2) for row in words]
        then = model(**inputs_of(model, rows, ids.shape[1]), past_key_values=cache)
        actual, ids = torch.cat([first.logits[:, -1:], then.logits], 1), inputs_of(model, rows)["input_ids"]
    else:
        output = generate(model, inputs, positions=pruned, past_key_values=cache, max_new_tokens=3)
        actual, ids = torch.stack(output.logits, 1), output.sequences[:, :-1]

    assert mrope.next_position(cache).tolist() == [9, 9]
    position_ids = torch.cat([pruned.ids, pruned.ids.new_tensor([7, 8]).expand(3, 2, 2)], 2)
    mask = torch.nn.functional.pad(mask, (0, 2), value=1)
    expected = stock(family)(input_ids=ids, attention_mask=mask, position_ids=position_ids).logits
    assert_same(actual, expected[:, -3:])


@pytest.mark.parametrize("variant", ["mrope-i", "circlerope"])
def test_positions_of_a_later_turn_start_at_next_position(variant):
    model = on_variant(variant)
    first, second = turn(model, 2, IMAGE, 1), turn(model, 1, TALL_IMAGE, seed=1)[:-1]
    cache, rows = filled(model, [first]), [first + second + turn(model, 2)]
    positions = mrope.load(model.config).positions(inputs_of(model, [second]), mrope.next_position(cache))
    feed_and_check(model, cache, rows, len(first), -2, positions=positions)
    feed_and_check(model, cache, rows, len(first + second))


@pytest.mark.parametrize("call", ["forward", "generate"])
def test_positions_of_another_length_are_refused(call):
    model = patched()
    with pytest.raises(ValueError, match="positions"):
        getattr(model, call)(**tiny.sample(model, 5), positions=mrope.place([mrope.Text(4)]))


def inside_items(row):
    """Columns to cut at: after the first placeholder, about the middle, and before and after the last."""
    columns = [index for index, token in enumerate(row) if token.item]
    middle = columns[len(columns) // 2]
    return [columns[0] + 1, middle - 1, middle + 1, columns[-1], columns[-1] + 1]


def model_on(family, variant):
    return on_variant(variant, family) if variant else patched(family)


CUT = [*((family, None) for family in DISTINCT), ("qwen2_vl", "videorope"), ("qwen3_vl", "circlerope")]


@pytest.mark.parametrize(("family", "variant"), CUT)
def test_generate_goes_on_from_a_cache_cropped_to_inside_a_video(family, variant):
    model = model_on(family, variant)
    rows = [turn(model, 2, (4, 4, 6), 2)]
    for column in inside_items(rows[0]):
        cache = filled(model, rows)
        cache.crop(column - len(rows[0]))
        generate_and_check(model, inputs_of(model, rows), rows, past_key_values=cache)


@pytest.mark.parametrize(("family", "variant"), CUT)
@pytest.mark.parametrize("grid", [TALL_IMAGE, (4, 4, 6)], ids=["image", "video"])
def test_a_chunk_ends_inside_an_item_and_the_next_brings_it_again(family, variant, grid):
    model = model_on(family, variant)
    rows = padded([turn(model, 2, grid, 2), turn(model, 1, (grid[0], 2, 4), 4, seed=1)])
    for column in inside_items(rows[0]):
        cache = CACHES["dynamic"](model)
        feed_and_check(model, cache, rows, 0, column)
        feed_and_check(model, cache, rows, column)


def test_a_chunk_of_embeddings_ends_inside_an_image():
    model, seen = patched("qwen2_5_vl"), {}
    rows = [turn(model, 2, TALL_IMAGE, 2)]
    with model.get_decoder().register_forward_pre_hook(lambda *call: seen.update(call[2]), with_kwargs=True):
        expected = model(**inputs_of(model, rows)).logits
    cache = CACHES["dynamic"](model)
    for begin, end in ((0, 6), (6, 9), (9, None)):
        inputs = without(inputs_of(model, rows, begin, end), "input_ids", "pixel_values")
        logits = model(
            **inputs, inputs_embeds=seen["inputs_embeds"][:, begin:end], past_key_values=cache
        ).logits
        assert_same(logits, expected[:, begin:end])


@distinct_families
@pytest.mark.parametrize("call", ["forward", "generate"])
@pytest.mark.parametrize("parts", [(12,), (6, IMAGE, 2)], ids=["text", "image"])
def test_a_new_turn_with_its_own_mask_is_refused_though_longer_than_the_cache(family, call, parts):
    model = patched(family)
    first, second = turn(model, 5), turn(model, *parts, seed=1)
    cache, options = filled(model, [first]), {"max_new_tokens": 1} if call == "generate" else {}
    with pytest.raises(ValueError, match="cache"):
        getattr(model, call)(**inputs_of(model, [second]), past_key_values=cache, **options)
    feed_and_check(model, cache, [first + second], 5)


def encoded(model, inputs):
    """`inputs` with the tower's outputs in place of the pixels."""
    if "mm_encoder_outputs" not in inspect.signature(type(stock()).forward).parameters:
        pytest.skip("this release has no mm_encoder_outputs")
    outputs = {
        kind: getattr(model.model, f"get_{kind}_features")(
            inputs[pixels], inputs[f"{kind}_grid_thw"], return_dict=True
        )
        for kind, pixels in (("image", "pixel_values"), ("video", "pixel_values_videos"))
        if pixels in inputs
    }
    return without(inputs, "pixel_values", "pixel_values_videos") | {"mm_encoder_outputs": outputs}


@vision_families
@pytest.mark.parametrize("call", ["forward", "generate"])
@pytest.mark.parametrize(("grid", "key"), [(IMAGE, "image_grid_thw"), (VIDEO, "video_grid_thw")])
def test_encoder_outputs_without_their_grid_are_refused(family, call, grid, key):
    model = patched(family)
    inputs = without(encoded(model, tiny.sample(model, 2, grid, 2)), key)
    with pytest.raises(ValueError, match=key):
        model(**inputs) if call == "forward" else generate(model, inputs)


@vision_families
@pytest.mark.parametrize("given", ["whole", "new"])
@pytest.mark.parametrize("second", [(3,), (1, TALL_IMAGE, VIDEO, 2)], ids=["text", "media"])
def test_encoder_outputs_on_a_warm_cache(family, given, second):
    model = patched(family)
    first = turn(model, 2, VIDEO, IMAGE, 1)
    rows = [first + turn(model, *second, seed=1)]
    inputs = encoded(model, inputs_of(model, rows, 0 if given == "whole" else len(first)))
    generate_and_check(model, inputs, rows, past_key_values=filled(model, [first]))


@vision_families
@pytest.mark.parametrize("grid", [IMAGE, VIDEO], ids=["image", "video"])
def test_a_paged_cache_does_not_ignore_media(family, grid):
    model = patched(family)
    inputs = tiny.sample(model, 2, grid, 2)
    expected = generate(model, inputs, max_new_tokens=8).sequences
    # Without a size, the cache takes most of the machine's memory.
    size = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=128)
    options = {"cache_implementation": "paged", "continuous_batching_config": size, "eos_token_id": -1}
    with right_or_refused():
        actual = model.generate(**inputs, **options, max_new_tokens=8, do_sample=False)
        assert actual.flatten().tolist() == expected.flatten().tolist()
