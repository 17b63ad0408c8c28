"""`prune_video`, against a stock model whose decoder gets only the tokens that float64 arithmetic keeps."""

import copy
import pickle
from functools import partial

import pytest
import torch
from transformers import DynamicCache, StaticCache

import mrope
from examples import tiny
from mrope.integrations.hf import pieces
from mrope.integrations.hf.state import find_decoder
from mrope.schemes.families import FAMILIES
from tests.integrations.conversations import (
    extended,
    feed_and_check,
    generate_and_check,
    inputs_of,
    is_recurrent,
    items_of,
    padded,
    turn,
    visible,
)
from tests.integrations.groups import counting
from tests.integrations.models import DEVICE, IMAGE, assert_same, assert_same_generation, generate, stock

SHARE = 0.5
REFUSED = ("cohere_compass", "hy_v4_vl")  # For a sliding window, and for the ends of rows.
WITH_VIDEO = [
    x
    for x in (*tiny.FAMILIES, *tiny.TILE_FAMILIES)
    if x in FAMILIES and FAMILIES[x].video and x not in REFUSED
]
LONG, SHORT = (4, 8, 12), (4, 4, 8)

pytestmark = pytest.mark.usefixtures("no_grad")


def pruning(family="qwen3_vl", share=SHARE):
    return mrope.patch(stock(family), prune_video=share)


def with_video(model, grid=LONG, seed=0):
    if model.config.model_type in tiny.TILE_FAMILIES:
        return turn(model, *[4, (1, 4, 4)] * grid[0], 3, seed=seed)
    return turn(model, 2, grid, 3, seed=seed)


def videos_of(family, row):
    """For each video, its frames' places in the row."""
    places = [
        torch.tensor([n for n, token in enumerate(row) if token.item is item]) for item in items_of(row)
    ]
    if family in tiny.TILE_FAMILIES:
        return [torch.stack(places)] if places else []
    grids = [item.inputs.get("video_grid_thw") for item in items_of(row)]
    merged = 2 if family.startswith("ernie") else 1
    pairs = zip(places, grids, strict=True)
    return [own.view(int(grid[0, 0]) // merged, -1) for own, grid in pairs if grid is not None]


def by_hand(model, row, share=SHARE):
    """The logits of a row alone. A dropped token has those of the last kept one before it."""
    family, row = model.config.model_type.removesuffix("_thinker"), visible(row)
    theirs, keep = stock(family), torch.ones(len(row), dtype=torch.bool, device=DEVICE)
    inputs = inputs_of(theirs, [row])
    ids = mrope.load(theirs.config).positions(inputs).ids.to(DEVICE)

    def prune(decoder, args, kwargs):
        embeds = kwargs["inputs_embeds"][0].double()
        units = embeds / embeds.norm(dim=1, keepdim=True)
        for frames in videos_of(family, row):
            likeness = (units[frames[1:]] * units[frames[:-1]]).sum(-1).flatten().cpu()
            count = min(round(share * frames.numel()), len(likeness))
            keep[frames[1:].flatten()[likeness.topk(count).indices]] = False
        if kwargs.get("deepstack_visual_embeds") is not None:
            is_visual = kwargs["visual_pos_masks"].view(len(row), -1)[:, 0]
            kwargs["deepstack_visual_embeds"] = [
                x[keep[is_visual]] for x in kwargs["deepstack_visual_embeds"]
            ]
        for key, x in kwargs.items():
            if isinstance(x, torch.Tensor) and x.shape[:2] == (1, len(row)):
                kwargs[key] = x[:, keep]
        return args, kwargs | {"position_ids": ids[..., keep].squeeze(0)}

    find_decoder(theirs)[1].register_forward_pre_hook(prune, with_kwargs=True)
    return theirs(**inputs, use_cache=False).logits[0][keep.cumsum(0) - 1]


def stored(cache):
    return next(layer.keys.shape[2] for layer in cache.layers if hasattr(layer, "keys"))


@pytest.mark.parametrize("family", WITH_VIDEO)
def test_a_conversation_in_forward_and_generate(family):
    model = pruning(family)
    cache, rows = DynamicCache(config=model.config), [with_video(model)]
    feed_and_check(model, cache, rows, 0, prefill=by_hand)
    (frames,) = videos_of(family, rows[0])
    assert cache.get_seq_length() == len(rows[0])
    assert stored(cache) == len(rows[0]) - frames.numel() // 2

    later = turn(model, 4, seed=1) if family in tiny.TILE_FAMILIES else with_video(model, SHORT, seed=1)
    rows = extended(rows, [later])
    rows = generate_and_check(model, inputs_of(model, rows), rows, prefill=by_hand, past_key_values=cache)
    feed_and_check(model, cache, rows, len(rows[0]) - 1, prefill=by_hand)


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "qwen3_5", "ernie4_5_vl_moe"])
def test_rows_that_keep_different_numbers_of_tokens(monkeypatch, family, in_pieces):
    if in_pieces:
        monkeypatch.setitem(pieces.TOKENS, DEVICE, 7)
    model = pruning(family)
    rows = padded([with_video(model), turn(model, 9, IMAGE, 20, seed=1), with_video(model, SHORT, seed=2)])
    cache = DynamicCache(config=model.config)
    rows = generate_and_check(model, inputs_of(model, rows), rows, prefill=by_hand, past_key_values=cache)
    begin, order = len(rows[0]) - 1, [2, 0, 1]
    cache.reorder_cache(torch.tensor(order, device=DEVICE))
    rows = [rows[n] for n in order]
    video = with_video(model, SHORT, seed=3)
    rows = extended(rows, [video, turn(model, len(video), seed=4), video])
    if is_recurrent(model):
        with pytest.raises(ValueError, match="must keep equally many tokens"):
            model(**inputs_of(model, rows, begin), past_key_values=cache)
        feed_and_check(model, cache, rows, begin, begin + 2, prefill=by_hand)
    else:
        feed_and_check(model, cache, rows, begin, prefill=by_hand)


def test_a_still_video_keeps_its_first_frame_and_what_moves():
    model = pruning(share=0.7)
    inputs = tiny.sample(model, 2, (4, 4, 10), 3)
    pixels = inputs["pixel_values_videos"].view(4, 40, -1)
    pixels[1], pixels[3] = pixels[0], pixels[2]
    with counting(model) as counts:
        model(**inputs)
    assert counts == [inputs["input_ids"].shape[1] - 28]
    cache = DynamicCache()
    mrope.patch(model, prune_video=0.5)(**inputs, past_key_values=cache)
    columns = cache.layers[0].kept.up_to(cache.get_seq_length())[0]
    by_frame = (inputs["mm_token_type_ids"][0] == 2).nonzero().view(4, 10)
    assert torch.isin(by_frame, columns).sum(1).tolist() == [10, 0, 10, 0]
    assert torch.isin((inputs["mm_token_type_ids"][0] == 0).nonzero(), columns).all()


def test_the_first_frame_stays_whole_at_any_share():
    model, row = pruning(share=0.99), with_video(stock())
    assert_same(model(**inputs_of(model, [row])).logits[0], by_hand(model, row, 0.99))


@pytest.mark.parametrize(("family", "picture"), [("qwen3_vl", IMAGE), ("smolvlm", (5, 4, 4))])
def test_images_and_their_tiles_are_left_alone(family, picture):
    inputs = tiny.sample(stock(family), 6, picture, 6, picture, 6)
    assert_same(pruning(family)(**inputs).logits, stock(family)(**inputs).logits)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_other_ways_to_decode_equal_those_without_a_cache(options):
    model = pruning()
    rows = [with_video(model), with_video(model, SHORT, seed=1)][: 1 + ("num_beams" in options)]
    inputs = inputs_of(model, padded(rows))
    expected = generate(model, inputs, use_cache=False, num_beams=options.get("num_beams", 1))
    assert_same_generation(generate(model, inputs, **options), expected)


def test_gradients_and_hidden_states_have_the_callers_shapes():
    model = pruning("qwen3_vl_moe")
    inputs = inputs_of(model, padded([with_video(model), with_video(model, SHORT, seed=1)], "right"))
    labels = inputs["input_ids"].masked_fill(
        (inputs["attention_mask"] == 0) | (inputs["mm_token_type_ids"] > 0), -100
    )
    with torch.enable_grad():
        outputs = model(**inputs, labels=labels, output_hidden_states=True, output_router_logits=True)
        outputs.loss.backward()
    assert {x.shape[:2] for x in outputs.hidden_states} == {labels.shape}
    assert model.model.visual.blocks[0].attn.qkv.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_pruned_cache_can_be_copied_and_cropped(duplicate):
    model, cache = pruning(), DynamicCache()
    rows = [with_video(model)]
    model(**inputs_of(model, rows), past_key_values=cache)
    cache = duplicate(cache)
    with pytest.raises(ValueError, match="crop must leave the pruned videos whole"):
        cache.crop(-40)
    cache.crop(-2)
    feed_and_check(mrope.patch(model), cache, rows, len(rows[0]) - 2, prefill=by_hand)


def test_describe_names_it():
    assert mrope.describe(pruning()).prune_video == 0.5
    assert "50%" in str(mrope.describe(pruning()))
    assert mrope.describe(mrope.patch(pruning())).prune_video == 0


@pytest.mark.parametrize(
    ("family", "share", "message"),
    [
        ("qwen3_vl", 1, "at least 0 and below 1"),
        ("qwen3_vl", -0.1, "at least 0 and below 1"),
        ("qwen3_vl", "half", "prune_video must be"),
        ("llama", 0.5, "a model that takes video"),
        ("idefics3", 0.5, "a model that takes video"),
    ],
)
def test_patch_refuses(family, share, message):
    model = stock(family)
    with pytest.raises(ValueError, match=message):
        mrope.patch(model, prune_video=share)
    assert not mrope.describe(model).patched


def test_a_part_of_a_patched_model_cannot_begin_to_prune():
    with pytest.raises(ValueError, match="whole one that was patched"):
        mrope.patch(pruning(share=0).model, prune_video=SHARE)


def test_calls_that_cannot_be_pruned_are_refused():
    model = pruning()
    rows, refused = [with_video(model)], partial(pytest.raises, ValueError)
    with refused(match="each video must come in one call"):
        model(**inputs_of(model, rows, 0, 40), past_key_values=DynamicCache())
    with refused(match="each video must come in one call"):
        generate(model, inputs_of(model, rows), prefill_chunk_size=40)
    with refused(match="needs a DynamicCache"):
        model(**inputs_of(model, rows), past_key_values=StaticCache(config=model.config, max_cache_len=256))
    with refused(match="one sample in each row"):
        model(**mrope.PackingCollator(model.config)([tiny.sample(model, 2, LONG, 2)] * 2))
