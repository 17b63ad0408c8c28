"""Every family against its own transformers class, and in packing, conversations and streams."""

from contextlib import suppress

import pytest
import torch
import transformers
from transformers import DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import mrope
from examples import tiny
from examples.tiny import Audio
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    MORE_FAMILIES,
    TALL_IMAGE,
    VIDEO,
    as_text,
    assert_same,
    assert_same_generation,
    cache_of,
    count_calls,
    cut,
    feed,
    full_prefill,
    generate,
    gradients,
    joined,
    labelled,
    patched,
    stock,
    whole_omni,
    without,
)

OMNI = ["qwen2_5_omni", "qwen3_omni_moe"]
HYBRID = [family for family in MORE_FAMILIES if family.startswith(("qwen3_5", "qwen4"))]
more_families = pytest.mark.parametrize("family", MORE_FAMILIES)


def scripts(family):
    """The rows of each batch to try: images, a video and audio, as far as the stock model takes them."""
    video = (4, 8, 12) if family == "ernie4_5_vl_moe" else VIDEO  # It merges frames in pairs.
    if family in OMNI:
        return [[(2, IMAGE, Audio(5), 1, video, Audio(2), 3), (3, Audio(7), TALL_IMAGE, 2)]]
    images = [(2, IMAGE, 3, TALL_IMAGE, 1), (3, TALL_IMAGE, 2)]
    if family == "paddleocr_vl":
        return [images]
    if family.startswith("glm"):  # Images and video share a token, so stock can't take both at once.
        return [images, [(2, video, 3), (1, (3, 4, 6), 2)]]
    return [[(2, IMAGE, 3, video, 3), (3, TALL_IMAGE, 2)]]


def batches(model, family):
    return [[tiny.sample(model, *row, seed=i) for i, row in enumerate(rows)] for rows in scripts(family)]


def with_soundtrack(model, frames, sounds):
    """Text, a video whose audio runs through it, and text."""
    config, sample = model.config, tiny.sample(model, 2, (frames, 4, 6), Audio(sounds), 3)
    times = torch.cat([torch.arange(frames).repeat_interleave(6) * 2.25, torch.arange(sounds)])
    turns = times // 6 if hasattr(config, "seconds_per_chunk") else times
    inner = torch.tensor([config.video_token_id] * 6 * frames + [config.audio_token_id] * sounds)
    opening = [config.vision_start_token_id, config.audio_start_token_id]
    closing = [config.audio_end_token_id, config.vision_end_token_id]
    sample["input_ids"][0, 2:-3] = torch.tensor(
        opening + inner[turns.argsort(stable=True)].tolist() + closing
    )
    return sample


def assert_matches_stock(theirs, ours, cases, forbid_stock_rotation):
    def results(model, inputs):
        # The first real token gets no label, as the stock Omni models give padding another position.
        mask = inputs["attention_mask"]
        labels = inputs["input_ids"].masked_fill(mask.cumsum(1) <= 1, -100)
        return model(**inputs).logits[mask == 1], gradients(model, inputs | {"labels": labels})

    def generations(model, inputs):
        ways = [{}, {"cache_implementation": "static"}]
        # Stock gives these families' beams the wrong media. The drawn sequences check ours.
        if not model.config.model_type.startswith(("glm", "ernie", *OMNI)):
            ways.append({"num_beams": 2})
        return [generate(model, inputs, **way) for way in ways]

    expected = [(results(theirs, case), generations(theirs, case)) for case in cases]
    forbid_stock_rotation(ours)
    for case, (values, generated) in zip(cases, expected, strict=True):
        assert_same(results(ours, case), values)
        for pair in zip(generations(ours, case), generated, strict=True):
            assert_same_generation(*pair)
    with pytest.raises(AssertionError, match="stock code ran"):
        theirs(**cases[0])


@pytest.mark.parametrize("family", [*tiny.VISION_FAMILIES, *MORE_FAMILIES])
def test_logits_gradients_and_generate_match_without_the_stock_rotation(family, forbid_stock_rotation):
    theirs = stock(family)
    cases = [tiny.batch(rows) for rows in batches(theirs, family)]
    assert_matches_stock(theirs, patched(family), cases, forbid_stock_rotation)


@pytest.mark.parametrize("family", OMNI)
def test_audio_inside_a_video_matches(family, forbid_stock_rotation):
    theirs = stock(family)
    # The second video outlasts its audio, which leaves Qwen2.5-Omni's text behind the video's last time.
    rows = [with_soundtrack(theirs, 4, 11), with_soundtrack(theirs, 3, 2)]
    cases = [tiny.batch(rows) | {"use_audio_in_video": True}]
    assert_matches_stock(theirs, patched(family), cases, forbid_stock_rotation)


@more_families
def test_the_small_models_show_mixed_up_axes_and_unpatch_is_exact(family):
    model = stock(family)
    inputs = tiny.batch(batches(model, family)[-1])
    before, ids = model(**inputs).logits, mrope.load(model.config).positions(inputs).ids
    logits = mrope.patch(model)(**inputs).logits
    for order in ([1, 0, 2], [0, 2, 1], [2, 1, 0]):
        assert (model(**inputs, position_ids=ids[order]).logits - logits).abs().max() > 0.01
    assert torch.equal(mrope.unpatch(model)(**inputs).logits, before)


@pytest.mark.parametrize("family", OMNI)
def test_get_rope_index_takes_the_omni_arguments(family):
    theirs, ours = stock(family), patched(family)
    inputs = batches(theirs, family)[0][0]
    keys = ("input_ids", "image_grid_thw", "video_grid_thw", "attention_mask")
    args = (
        *map(inputs.get, keys),
        False,
        inputs["feature_attention_mask"].sum(1),
        inputs["video_second_per_grid"],
    )
    expected = theirs.get_rope_index(*args)
    assert (expected[0] % 1).any() == (family == "qwen3_omni_moe")
    assert_same(ours.get_rope_index(*args), expected)


@pytest.mark.parametrize("family", OMNI)
def test_the_thinker_is_patched_inside_the_whole_omni_model(family, forbid_stock_rotation):
    whole = whole_omni(family)
    inputs = batches(whole.thinker, family)[0][0]
    expected = generate(whole.thinker, inputs)
    forbid_stock_rotation(mrope.patch(whole))
    assert_same_generation(generate(whole.thinker, inputs), expected)


@pytest.mark.parametrize("family", HYBRID)
def test_qwen3_5_as_a_text_model(family, forbid_stock_rotation):
    model = transformers.AutoModelForCausalLM.from_config(stock(family).config.text_config).to(DEVICE)
    model.model.load_state_dict(stock(family).model.language_model.state_dict())
    inputs = tiny.batch([tiny.sample(model, 9), tiny.sample(model, 4)])
    expected = generate(model, inputs)
    forbid_stock_rotation(mrope.patch(model))
    assert_same_generation(generate(model, inputs), expected)


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5", "self_attn"), ("qwen3_omni_moe", "self_attn"), ("glm_ocr", "attn")]
)
def test_the_norm_is_fused_unless_it_is_watched(family, name):
    model = patched(family)
    norm = next(module for path, module in model.named_modules() if path.endswith(f".{name}.q_norm"))
    inputs = tiny.sample(model, 2, IMAGE, 2)
    expected, calls = model(**inputs).logits, count_calls(type(norm).forward, lambda: model(**inputs))
    norm.register_forward_hook(lambda *call: None)
    assert_same(model(**inputs).logits, expected)
    assert count_calls(type(norm).forward, lambda: model(**inputs)) == calls + 2


@more_families
def test_packed_loss_and_gradients_equal_the_unpacked_ones(family):
    model = patched(family).train()
    for rows in batches(model, family):
        samples = [labelled(sample) for sample in (rows[0], tiny.sample(model, 5), rows[1])]
        if family in OMNI:
            samples.append(labelled(with_soundtrack(model, 4, 11)))
        expected = gradients(model, tiny.batch(samples, "right"))
        samples[1] = without(samples[1], "mm_token_type_ids", "moe_mm_token_type_ids")
        samples[0] = without(samples[0], "mm_token_type_ids")
        if family in OMNI:  # A lone sound, and shorter than the rest.
            samples[2] |= {
                key: samples[2][key][0, ..., :60] for key in ("input_features", "feature_attention_mask")
            }
        assert_same(gradients(model, mrope.PackingCollator(model.config)(samples)), expected)


@pytest.mark.parametrize("family", HYBRID)
def test_stock_recurrent_layers_fail_on_a_packed_row_and_do_not_leak(family):
    model = stock(family)
    packed = mrope.PackingCollator(model.config)([tiny.sample(model, 5), tiny.sample(model, 4)])
    with pytest.raises(TypeError, match="initial_state"):
        model(**packed)


@pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe", "cosmos3_edge", "paddleocr_vl"])
def test_under_flash_attention_the_towers_keep_their_own_bounds_in_a_packed_row(family, monkeypatch):
    def check(module, q, k, v, attention_mask, **kwargs):
        ends.append((int(kwargs["cu_seq_lens_q"][-1]), q.shape[2]))
        return sdpa_attention_forward(module, q, k, v, None)

    model, ends = patched(family), []
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", check)
    model.config._attn_implementation = "flash_attention_2"
    model(**mrope.PackingCollator(model.config)(batches(model, family)[0]))
    assert len(set(ends)) > 1
    assert all(end == tokens for end, tokens in ends)


@pytest.mark.parametrize(
    ("family", "spoil", "message"),
    [
        ("qwen2_5_vl", lambda s: s, "a model that takes audio; got 1 sounds and 0 tokens"),
        ("qwen2_5_omni", lambda s: without(s, "input_features"), "got 0 sounds and 3 tokens"),
        ("qwen2_5_omni", lambda s: without(s, "feature_attention_mask"), r"\[1, 8, 96\]; got None"),
    ],
)
def test_the_collator_never_drops_audio(family, spoil, message):
    sample = tiny.sample(stock("qwen2_5_omni"), 2, Audio(3))
    with pytest.raises(ValueError, match=rf"samples\[0\]: .*{message}"):
        mrope.PackingCollator(stock(family).config)([spoil(sample)])


@more_families
@torch.no_grad()
def test_later_turns_equal_a_full_prefill(family):
    model = patched(family)
    for second, first in batches(model, family):
        for earlier, later in ((first, second), (second, first)):
            assert_same(feed(model, cache_of(model(**earlier)), later), full_prefill(model, earlier, later))
            answered = generate(model, earlier)
            everything = joined(earlier, as_text(answered.sequences[:, -4:], earlier), later)
            warm = generate(model, everything, past_key_values=cache_of(answered))
            assert_same_generation(warm, generate(model, everything))


@pytest.mark.parametrize(
    "family", [family for family in MORE_FAMILIES if family not in (*HYBRID, "hy_v4_vl")]
)
@torch.no_grad()
def test_a_stream_in_one_layer_equals_a_prefill_of_the_surviving_tokens(family):
    layers = {"layer_types": ["full_attention"]} if family == "cohere_compass" else {}
    model = mrope.patch(tiny.model(family, num_hidden_layers=1, **layers).to(DEVICE))
    cache, prompt = mrope.StreamingCache(model, 2), tiny.sample(model, 3)
    frames = batches(model, family)[-1] * 2 + ([with_soundtrack(model, 3, 2)] * 3 if family in OMNI else [])
    feed(model, cache, prompt)
    for index, frame in enumerate(frames):
        cache.start_frame()
        assert_same(feed(model, cache, frame), full_prefill(model, prompt, *frames[: index + 1][-2:]))


@pytest.mark.parametrize("family", HYBRID)
def test_a_stream_refuses_recurrent_layers(family):
    with pytest.raises(ValueError, match="got recurrent layers"):
        mrope.StreamingCache(patched(family), 2)


@pytest.mark.parametrize("family", OMNI)
@torch.no_grad()
def test_a_video_with_audio_in_it_is_fed_whole_or_refused(family):
    model = patched(family)
    sample = with_soundtrack(model, 4, 11)
    expected, length = model(**sample).logits, sample["input_ids"].shape[1]
    fed = []
    for end in range(1, length):
        first, then, cache = cut(sample, slice(end)), cut(sample, slice(end, None)), DynamicCache()
        # The media go to the pieces that have placeholders.
        first, then = (
            (as_text(first["input_ids"], ()) if end <= 4 else first),
            (as_text(then["input_ids"], ()) if end >= length - 5 else then),
        )
        with suppress(ValueError):
            assert_same(torch.cat([feed(model, cache, first), feed(model, cache, then)], dim=1), expected)
            fed.append(end)
    assert fed == [1, 2, length - 3, length - 2, length - 1]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl"])
@torch.no_grad()
def test_padding_between_turns_is_refused_where_layers_cannot_skip_it(family):
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    model = patched(family, **({} if family in HYBRID else window))
    first = tiny.batch([tiny.sample(model, 6), tiny.sample(model, 3)], "right")
    cache, mask = cache_of(model(**first)), torch.nn.functional.pad(first["attention_mask"], (0, 1), value=1)
    with pytest.raises(ValueError, match="gap in row 1 at index 3"):
        model(first["input_ids"][:, :1], mask, past_key_values=cache)
    assert cache.get_seq_length() == 6


@torch.no_grad()
def test_a_row_does_not_go_on_after_a_lone_pad_has_entered_its_recurrent_state():
    model, batch = patched("qwen3_5"), tiny.batch([tiny.sample(stock("qwen3_5"), n) for n in (2, 3)])
    cache = cache_of(model(**cut(batch, slice(1))))
    with pytest.raises(ValueError, match="gap in row 0 at index 0"):
        model(batch["input_ids"][:, 1:], batch["attention_mask"], past_key_values=cache)
