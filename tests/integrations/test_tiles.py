"""Models with 1D positions, whose pictures come as square tiles."""

import pytest
import torch
import transformers

import mrope
from examples import tiny
from tests.integrations.models import (
    assert_same,
    assert_same_generation,
    cache_of,
    cut,
    generate,
    gradients,
    labelled,
    patched,
    stock,
    without,
)

pytestmark = pytest.mark.parametrize("family", tiny.TILE_FAMILIES)
ONE, TWO = (1, 0, 0), (2, 0, 0)
SCHEMES = pytest.mark.parametrize("scheme", [None, "interleaved"])


def on(scheme, family, **settings):
    return mrope.patch(stock(family, **settings), scheme)


def rows(model):
    return [
        tiny.sample(model, 2, TWO, 3),
        tiny.sample(model, 3, ONE, 2, seed=1),
        tiny.sample(model, 6, seed=2),
    ]


def joined(first, second):
    inputs = {key: torch.cat([first[key], second[key]], 1) for key in ("input_ids", "attention_mask")}
    return inputs | {"pixel_values": torch.cat([first["pixel_values"], second["pixel_values"]], -4)}


def grid_ids(tokens, placeholder):
    ids, cursor, taken = [], 0, 0
    for token in tokens:
        if token == placeholder:
            ids.append((cursor, cursor + taken // 3, cursor + taken % 3))
            taken = (taken + 1) % 9
            cursor += 0 if taken else 3
        else:
            ids.append((cursor,) * 3)
            cursor += 1
    return torch.tensor(ids)


def by_hand(family, inputs, axes):
    """The stock model's logits for one row, with angles that are worked out here in float64."""
    model = stock(family)
    ids = grid_ids(inputs["input_ids"][0].tolist(), model.config.image_token_id)
    angles = ids[:, ["thw".index(axis) for axis in axes]] * 100.0 ** -(torch.arange(8).double() / 8)
    angles = angles.repeat(1, 2)[None].to(model.device)
    model.get_decoder().rotary_emb.register_forward_hook(
        lambda *_: (angles.cos().float(), angles.sin().float())
    )
    return model(**inputs).logits


@pytest.mark.parametrize("side", ["left", "right"])
def test_on_its_own_scheme_it_is_the_stock_model(family, side, forbid_stock_rotation):
    model = stock(family)
    inputs = labelled(tiny.batch(rows(model), side))
    real = inputs["attention_mask"] == 1
    inputs["labels"][:, 1:][~real[:, :-1]] = -100
    logits, expected = model(**inputs).logits, gradients(model, inputs)
    model = patched(family)
    forbid_stock_rotation(model)
    assert_same(model(**inputs).logits[real], logits[real])
    assert_same(gradients(model, inputs), expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}])
def test_it_generates_what_the_stock_model_does(family, options):
    # In transformers 5.17, the stock InternVL gives beams the wrong tiles if a row has several.
    inputs = tiny.batch(rows(stock(family))[1:2] * 2 if options else rows(stock(family)))
    assert_same_generation(
        generate(patched(family), inputs, **options), generate(stock(family), inputs, **options)
    )


def test_its_own_positions_count_tokens_and_suit_the_stock_model(family):
    model = stock(family)
    inputs = rows(model)[0]
    positions = mrope.load(model.config).positions(inputs)
    assert positions.ids.tolist() == [[list(range(27))]]
    flat = {"position_ids": 2 * positions.ids[0]}
    assert_same(patched(family)(**inputs, **flat).logits, model(**inputs, **flat).logits)


@pytest.mark.parametrize(("variant", "axes"), [("interleaved", "thwthwtt"), ("chunked", "tthhhwww")])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_variant_places_each_tile_as_a_grid(family, variant, axes, attention, use_cache):
    model = on(variant, family, attention=attention)
    inputs = without(rows(model)[0], "attention_mask")
    expected = by_hand(family, inputs, axes)
    assert_same(model(**inputs, use_cache=use_cache).logits, expected)
    assert (expected - stock(family)(**inputs).logits).abs().max() > 0.1


def test_tiles_that_touch_and_types_that_mark_the_markers_too(family):
    scheme = mrope.load(stock(family).config).variant("interleaved")
    tokens = [5, 1, *[scheme.rule.image_token_id] * 18, 2, 5]
    batch = {"input_ids": torch.tensor([tokens]), "mm_token_type_ids": torch.tensor([[0, *[1] * 20, 0]])}
    assert torch.equal(scheme.positions(batch).ids[:, 0].T, grid_ids(tokens, scheme.rule.image_token_id))
    with pytest.raises(ValueError, match="row 0, tile 1 at index 2: 9 tokens expected, 8 found"):
        scheme.positions({"input_ids": torch.tensor([tokens[:2] + tokens[3:]])})


@pytest.mark.parametrize("variant", ["interleaved", "chunked", "mrope-i", "videorope", "v2pe"])
def test_a_variant_leaves_text_alone(family, variant):
    inputs = tiny.sample(stock(family), 12)
    assert_same(on(variant, family)(**inputs).logits, stock(family)(**inputs).logits)


@SCHEMES
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_each_row_of_a_batch_generates_as_it_does_alone(family, scheme, options):
    model = on(scheme, family)
    together = generate(model, tiny.batch(rows(model)), **options)
    for index, row in enumerate(rows(model)):
        alone = generate(model, row, **options).sequences
        assert torch.equal(together.sequences[index, -4:], alone[0, -4:])
        if not options:
            whole = model(**without(row, "attention_mask") | {"input_ids": alone[:, :-1]}).logits
            assert_same(torch.stack(together.logits, 1)[index], whole[0, -4:])


@SCHEMES
@torch.no_grad()
def test_a_later_turn_may_bring_its_own_tiles_or_all(family, scheme):
    model = on(scheme, family)
    first, second = rows(model)[:2]
    whole = joined(first, second)
    cache = cache_of(model(**first, use_cache=True))
    logits = model(**without(second, "attention_mask"), past_key_values=cache).logits
    assert_same(logits, model(**whole).logits[:, -16:])
    cache = cache_of(model(**first, use_cache=True))
    assert_same_generation(generate(model, whole, past_key_values=cache), generate(model, whole))


@SCHEMES
@torch.no_grad()
def test_a_piece_may_end_inside_a_tile(family, scheme):
    model = on(scheme, family)
    inputs, cache = without(tiny.sample(model, 2, ONE, 3), "attention_mask"), transformers.DynamicCache()
    pieces = [model(**cut(inputs, part), past_key_values=cache).logits for part in (slice(7), slice(7, None))]
    assert_same(torch.cat(pieces, 1), model(**inputs).logits)


@SCHEMES
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_samples_equal_each_alone(family, scheme, attention):
    model = on(scheme, family, attention=attention)
    batch = mrope.PackingCollator(model.config)(rows(model))
    assert_same(model(**batch).logits, torch.cat([model(**row).logits for row in rows(model)], 1))
    assert (batch["labels"][batch["input_ids"] == model.config.image_token_id] == -100).all()
    repacked = mrope.PackingCollator(model.config, tiny.batch)(rows(model))
    assert_same(model(**repacked).logits, model(**batch).logits)


def test_the_collator_refuses_missing_tiles_and_another_placement(family):
    model = on("interleaved", family)
    with pytest.raises(ValueError, match=r"samples\[0\]: pixel_values must hold the 2 tiles .* got 1"):
        mrope.PackingCollator(model.config)(
            [rows(model)[0] | {"pixel_values": rows(model)[1]["pixel_values"]}]
        )
    with pytest.raises(ValueError, match="the collator must place tokens as the model does"):
        model(**mrope.PackingCollator(stock(family).config)(rows(model)))


@SCHEMES
@torch.no_grad()
def test_a_stream_equals_a_prefill_of_its_window(family, scheme):
    """With one layer, a key does not depend on the frames that were evicted."""
    model = on(scheme, family, num_hidden_layers=1)
    frames = [tiny.sample(model, ONE, 2, seed=seed) for seed in range(4)]
    prompt, cache = tiny.sample(model, 2, ONE, 1, seed=9), mrope.StreamingCache(model, frames=2)
    model(**prompt, past_key_values=cache)
    for frame in frames:
        cache.start_frame()
        logits = model(**frame, past_key_values=cache).logits
    assert_same(logits, model(**joined(joined(prompt, frames[2]), frames[3])).logits[:, -13:])


def test_it_is_saved_and_loaded_on_its_scheme(family, tmp_path):
    model = on("interleaved", family)
    model.save_pretrained(tmp_path)
    loaded, inputs = mrope.integrations.from_pretrained(tmp_path).to(model.device), rows(model)[0]
    assert_same(loaded(**inputs).logits, by_hand(family, inputs, "thwthwtt"))
    with pytest.raises(Exception, match="rotary scheme"):
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="goes back"):
        mrope.unpatch(loaded)
    assert_same(loaded(**inputs).logits, stock(family)(**inputs).logits)


def test_flat_ids_and_tiles_of_another_size_are_refused_on_a_variant(family):
    model = on("interleaved", family)
    inputs = rows(model)[0]
    with pytest.raises(ValueError, match="must have the three axes"):
        model(**inputs, position_ids=torch.arange(27)[None], use_cache=True)
    with pytest.raises(ValueError, match=r"each tile must have 9 tokens.* got 18 tokens for 4 tiles"):
        model(**inputs | {"pixel_values": joined(inputs, inputs)["pixel_values"]})


def test_a_compiled_decoder_keeps_the_three_axes(family):
    model = on("interleaved", family)
    inputs = rows(model)[0]
    torch.compiler.reset()
    model.get_decoder().compile(backend="eager")
    assert_same(model(**inputs).logits, by_hand(family, inputs, "thwthwtt"))


def test_rows_that_share_tiles_on_a_variant(family):
    model = on("interleaved", family)
    first, other = rows(model)[:2]
    last = first | {"input_ids": first["input_ids"].index_fill(1, torch.tensor([25], device=model.device), 7)}
    inputs = tiny.batch([first, other, last])
    logits = model(**inputs).logits
    assert mrope.describe(model).latest_call == "computed 45 of 81 tokens"
    for found, row in zip(logits, (first, other, last), strict=True):
        assert_same(found[-row["input_ids"].shape[1] :], by_hand(family, row, "thwthwtt")[0])
