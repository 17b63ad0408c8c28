"""A long prefill runs in pieces, and gives what the stock model gives at once."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, StaticCache

import mrope
from examples import tiny
from mrope.integrations.hf import deduplication, pieces, segment_attention, tower
from mrope.rotary import internals
from tests.integrations.conversations import PAD, extended, inputs_of, is_recurrent, padded, turn
from tests.integrations.groups import SERVED, count_distinct, counting, prompt_for, tree
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    VIDEO,
    assert_same,
    assert_same_generation,
    cache_of,
    count_calls,
    generate,
    patched,
    stock,
)

TOKENS = 7  # No frame has a multiple of it, so pieces end inside frames.


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setitem(pieces.TOKENS, DEVICE, TOKENS)
    monkeypatch.setitem(tower.PATCHES, DEVICE, 1)
    monkeypatch.setattr(segment_attention, "_KEY_BLOCK", 16)
    with torch.no_grad():
        yield


class Largest(TorchFunctionMode):
    """The most rows that a linear layer with this weight got, and the largest mask of any attention."""

    def __init__(self, weight=None):
        super().__init__()
        self.weight, self.rows, self.mask = weight, 0, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.nn.functional.linear and args[1] is self.weight:
            self.rows = max(self.rows, args[0].shape[:-1].numel())
        if function is torch.nn.functional.scaled_dot_product_attention:
            mask = args[3] if args[3:] else kwargs.get("attn_mask")
            self.mask = max(self.mask, mask.untyped_storage().nbytes() if type(mask) is torch.Tensor else 0)
        return function(*args, **kwargs)


def assert_same_cache(actual, expected, real):
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        for name in ("keys", "values") * hasattr(ours, "keys"):
            assert_same(*(getattr(layer, name).transpose(1, 2)[real] for layer in (ours, theirs)))


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("gapped", [0, 1])
def test_a_row_with_padding_inside_shares_a_row_without(gapped, kv_heads):
    theirs = tiny.model("llama", num_attention_heads=2, num_key_value_heads=kv_heads).to(DEVICE)
    real = torch.ones(2, 14, dtype=torch.bool, device=DEVICE)
    real[gapped, 5:7] = real[1 - gapped, :2] = False
    ids = real.cumsum(1) * real
    inputs = {"input_ids": ids, "attention_mask": real.long(), "position_ids": (ids - 1).clamp(min=0)}
    model = mrope.patch(tiny.twin(theirs))
    actual, expected = (each(**inputs, use_cache=True) for each in (model, theirs))
    assert "computed 12 of 28" in mrope.describe(model).latest_call
    assert_same(actual.logits[real], expected.logits[real])
    assert_same_cache(cache_of(actual), cache_of(expected), real)


@pytest.mark.parametrize("family", [x for x in SERVED if x != "cohere_compass"])  # It has a sliding window.
def test_a_prompt_and_what_follows_it_equal_stock(family):
    model, theirs = patched(family), stock(family)
    inputs = inputs_of(model, [prompt_for(model)])
    with counting(model) as counts:
        actual = model(**inputs, use_cache=True)
    expected = theirs(**inputs, use_cache=True)
    assert len(counts) > 1
    assert max(counts) <= TOKENS
    assert_same(actual.logits, expected.logits)
    assert_same_cache(cache_of(actual), cache_of(expected), inputs["attention_mask"] == 1)
    assert_same_generation(generate(model, inputs), generate(theirs, inputs))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "ernie4_5_vl_moe", "smolvlm", "llama"])
def test_rows_still_share_their_prefixes_and_drop_their_padding(family, side, attention):
    model, theirs = patched(family, attention=attention), stock(family, attention=attention)
    rows = tree(model)
    inputs = inputs_of(model, padded(rows, side))
    if family in ("smolvlm", "llama"):  # Or the stock count would take the padding in.
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with counting(model) as counts:
        actual = model(**inputs, use_cache=True)
    expected, real = theirs(**inputs, use_cache=True), inputs["attention_mask"] == 1
    assert (sum(counts), max(counts)) == (count_distinct(rows), TOKENS)
    assert_same(actual.logits[real], expected.logits[real])
    assert actual.logits.isfinite().all()
    assert_same_cache(cache_of(actual), cache_of(expected), real)
    assert mrope.describe(model).latest_call.endswith(f"in {len(counts)} pieces")


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_later_turn_is_cut_too(family):
    model, whole = patched(family), patched(family, deduplicate=False)
    first, later = [turn(model, 3, IMAGE, 2)], [turn(model, 2, VIDEO, 3, seed=1)]
    if not is_recurrent(model):
        first, later = padded([*first, turn(model, 4, seed=2)]), padded([*later, turn(model, 9, seed=3)])
    rows, begin = extended(first, later), len(first[0])
    cache = cache_of(model(**inputs_of(model, first), use_cache=True))
    with counting(model) as counts:
        actual = model(**inputs_of(model, rows, begin), past_key_values=cache).logits
    inputs = inputs_of(model, rows)
    real = inputs["attention_mask"][:, begin:] == 1
    assert max(counts) <= TOKENS
    assert_same(actual[real], whole(**inputs).logits[:, begin:][real])


def test_a_short_turn_on_a_long_cache_needs_no_mask():
    model = patched()
    rows = [turn(model, 3, IMAGE, 20) + turn(model, 3, seed=1)]
    cache = cache_of(model(**inputs_of(model, rows, 0, -3), use_cache=True))
    with Largest() as largest:
        logits = model(**inputs_of(model, rows, -3), past_key_values=cache).logits
    assert largest.mask == 0
    assert mrope.describe(model).latest_call == "computed 3 of 3 tokens in one piece"
    assert_same(logits, stock()(**inputs_of(model, rows)).logits[:, -3:])


def test_a_torch_without_the_private_kernel_takes_a_mask(monkeypatch):
    assert internals.attention_with_sums is not None
    monkeypatch.setattr(internals, "attention_with_sums", None)
    inputs = inputs_of(stock(), [prompt_for(stock())])
    assert_same(patched()(**inputs).logits, stock()(**inputs).logits)


def test_beams_and_samples_equal_stock():
    inputs = inputs_of(stock(), padded([prompt_for(stock()), turn(stock(), 2, IMAGE, 3)]))
    assert_same_generation(*(generate(model, inputs, num_beams=2) for model in (patched(), stock())))


def test_the_tower_takes_a_frame_at_a_time_and_equal_ones_once():
    model, inputs = patched(), tiny.batch([tiny.sample(stock(), 2, (3, 4, 6), 1, IMAGE, 1)] * 2)
    pixels, grids = inputs["pixel_values_videos"], inputs["video_grid_thw"]
    with Largest(model.model.visual.blocks[0].attn.qkv.weight) as largest:
        actual = model.model.visual(pixels, grid_thw=grids, output_hidden_states=True)
    assert largest.rows == 4 * 6
    assert_same(dict(actual), dict(stock().model.visual(pixels, grid_thw=grids, output_hidden_states=True)))
    forward = type(model.model.visual.blocks[0]).forward
    assert count_calls(forward, lambda: model.model.visual(pixels, grid_thw=grids)) == 3 * len(
        model.model.visual.blocks
    )


@pytest.mark.parametrize("use_cache", [True, False])
def test_one_pad_token_brings_no_mask(monkeypatch, use_cache):
    monkeypatch.setattr(deduplication, "_LONG_ROW", 100)
    model = patched()
    inputs = inputs_of(model, [[PAD, *turn(model, 200)]])
    with Largest() as largest:
        logits = model(**inputs, use_cache=use_cache).logits
    assert largest.mask <= 4 * (200 + TOKENS)
    assert_same(logits[:, 1:], stock()(**inputs).logits[:, 1:])


@pytest.mark.parametrize(
    "case", ["gradients", "no cache", "hidden states", "hook", "switched off", "static cache"]
)
def test_it_stands_aside(case):
    model = patched(deduplicate=case != "switched off")
    inputs = tiny.sample(model, 2, VIDEO, 3)
    options = {"use_cache": case != "no cache", "output_hidden_states": case == "hidden states"}
    if case == "hook":
        model.get_decoder().layers[0].register_forward_hook(lambda *_: None)
    if case == "static cache":
        options["past_key_values"] = StaticCache(config=model.config, max_cache_len=128)
    with counting(model) as counts, torch.set_grad_enabled(case == "gradients"):
        logits = model(**inputs, **options).logits
    assert counts == [inputs["input_ids"].shape[1]]
    assert_same(logits, stock()(**inputs).logits)
    assert mrope.describe(model).fast_paths["prefill in pieces"].on == (case not in ("hook", "switched off"))


def test_an_interrupted_prefill_leaves_the_cache_as_it_was(monkeypatch):
    model, cache = patched(), DynamicCache()
    rows = [turn(model, 5) + turn(model, 2, VIDEO, 3, seed=1)]
    model(**inputs_of(model, rows, 0, 5), past_key_values=cache)
    as_row, calls = deduplication.as_row, iter(range(2))

    def interrupted(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return as_row(*args)

    with monkeypatch.context() as context:
        context.setattr(deduplication, "as_row", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model(**inputs_of(model, rows, 5), past_key_values=cache)
    assert cache.get_seq_length() == 5
    logits = model(**inputs_of(model, rows, 5), past_key_values=cache).logits
    assert_same(logits, stock()(**inputs_of(model, rows)).logits[:, 5:])
