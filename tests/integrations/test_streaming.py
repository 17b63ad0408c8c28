"""The cache that keeps the prompt and the latest frames."""

import pytest
import torch

import mrope
from examples import tiny
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    TALL_IMAGE,
    VIDEO,
    assert_same,
    assert_same_generation,
    generate,
    joined,
    patched,
    stock,
)
from tests.stress import evictions

pytestmark = pytest.mark.usefixtures("no_grad")


def show(model, cache, frame):
    cache.start_frame()
    return model(**frame, past_key_values=cache).logits


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("prompt_parts", [(), (3,), (2, IMAGE, 1)], ids=["none", "text", "image"])
def test_one_layer_equals_a_prefill_of_the_surviving_tokens(family, window, prompt_parts):
    model = patched(family, num_hidden_layers=1)
    cache = mrope.StreamingCache(model, window)
    prompt, frames = [tiny.sample(model, *prompt_parts)] if prompt_parts else [], []
    for inputs in prompt:
        model(**inputs, past_key_values=cache)
    for index, grid in enumerate([IMAGE, VIDEO, TALL_IMAGE] * 2 + [IMAGE]):
        frames.append(tiny.sample(model, index % 3, grid, seed=index))
        logits = show(model, cache, frames[-1])
        expected = model(**joined(*prompt, *frames[-window:])).logits
        assert cache.get_seq_length() == expected.shape[1]
        assert_same(logits, expected[:, -logits.shape[1] :])


def test_the_fractional_times_of_qwen3_omni_stay_exact_far_into_a_stream():
    model = patched("qwen3_omni_moe")
    prompt, frame = tiny.sample(model, 3), tiny.sample(model, 1, (3, 4, 6))

    def logits(start):
        cache, positions = mrope.StreamingCache(model, 2), mrope.place([mrope.Text(3)], start=start)
        model(**prompt, positions=positions, past_key_values=cache)
        return [show(model, cache, frame) for _ in range(4)]

    assert_same(logits(2**24 + 1), logits(0))


def test_evicting_six_image_tokens_closes_a_gap_of_three():
    model = patched(num_hidden_layers=1)
    whole, cache = tiny.sample(model, 1, IMAGE, 1), mrope.StreamingCache(model, 2)
    tokens, image = whole["input_ids"], {key: whole[key] for key in ("pixel_values", "image_grid_thw")}
    model(tokens[:, :2], past_key_values=cache)
    show(model, cache, {"input_ids": tokens[:, 2:8], **image})
    show(model, cache, {"input_ids": tokens[:, 8:]})
    keys = cache.layers[0].keys
    cache.start_frame()
    rope, three = mrope.Rope(mrope.load(model.config).text), torch.full((3, 1, 2), 3, device=DEVICE)
    assert_same(cache.layers[0].keys[:, :, :2], rope.shift(keys[:, :, :2], three, heads_first=True))
    assert torch.equal(cache.layers[0].keys[:, :, 2:], keys[:, :, 8:])


def test_a_question_is_answered_from_the_window_and_can_be_forgotten():
    model = patched(num_hidden_layers=1)
    cache, prompt, question = mrope.StreamingCache(model, 2), tiny.sample(model, 3), tiny.sample(model, 4)
    frames = [tiny.sample(model, 1, IMAGE, seed=seed) for seed in range(5)]
    model(**prompt, past_key_values=cache)
    for index, frame in enumerate(frames):
        show(model, cache, frame)
        length = cache.get_seq_length()
        expected = generate(model, joined(prompt, *frames[: index + 1][-2:], question))
        assert_same_generation(generate(model, question, past_key_values=cache), expected)
        cache.crop(length - cache.get_seq_length())


def test_bfloat16_error_and_memory_do_not_grow_with_evictions():
    evictions.run(300)  # `make stress` runs 10,000.


def test_empty_frames_evict_nothing_and_reset_forgets_all():
    model = patched(num_hidden_layers=1)
    cache, frame = mrope.StreamingCache(model, 2), tiny.sample(model, 1, IMAGE)
    for length in (3, 5):
        prompt = tiny.sample(model, length, seed=length)
        model(**prompt, past_key_values=cache)
        for _ in range(3):
            cache.start_frame()
            logits = show(model, cache, frame)
        assert_same(logits[:, -1], model(**joined(prompt, frame, frame)).logits[:, -1])
        cache.reset()


def test_bad_use_is_refused():
    for model in (stock(), patched("llama"), "qwen3-vl"):
        with pytest.raises(ValueError, match=r"takes images, after mrope\.patch"):
            mrope.StreamingCache(model, 2)
    with pytest.raises(ValueError, match="got a sliding window"):
        mrope.StreamingCache(patched("qwen2_5_vl", use_sliding_window=True, max_window_layers=1), 2)
    model = patched()
    with pytest.raises(ValueError, match=r"frames must be an integer from 1 .*; got 0"):
        mrope.StreamingCache(model, 0)

    cache, frame = mrope.StreamingCache(model, 2), tiny.sample(model, 3)
    model(**frame, past_key_values=cache)
    show(model, cache, frame)
    with pytest.raises(ValueError, match="one stream; got a batch of 2"):
        model(**tiny.batch([frame, frame]), past_key_values=cache)
    with pytest.raises(ValueError, match="all ones"):
        model(**frame | {"attention_mask": torch.tensor([[0, 1, 1]])}, past_key_values=cache)
    with pytest.raises(ValueError, match="tokens_to_remove must be an integer from -3 to 0; got -4"):
        cache.crop(-4)
    assert cache.get_seq_length() == 6


def test_a_second_frame_with_the_tokens_of_the_first_is_new():
    model = patched()
    cache, first = mrope.StreamingCache(model, 4), tiny.sample(model, IMAGE)
    second = tiny.sample(model, IMAGE, 4, seed=1)
    show(model, cache, first)
    cache.start_frame()
    assert_same_generation(
        generate(model, second, past_key_values=cache), generate(model, joined(first, second))
    )
