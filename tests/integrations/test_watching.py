"""`watch` and `ask`, against one prefill of the video that the model's own processor writes."""

import numpy as np
import pytest
import torch
import transformers

import mrope
from examples import common, tiny
from mrope.integrations.hf.state import find_decoder
from mrope.integrations.hf.video_prompts import pictures_per_frame
from tests.integrations.models import DEVICE, assert_same, stock

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("no_grad")]
QUESTION = "What happens?"
FAMILIES = ["qwen3_vl", "qwen2_5_vl", "smolvlm"]


@pytest.fixture
def load(checkpoint):
    def load(family, layers=None, **options):
        model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint(family)).to(DEVICE)
        decoder = find_decoder(model)[1]
        if layers:
            decoder.layers, decoder.config.num_hidden_layers = decoder.layers[:layers], layers
            if getattr(decoder.config, "layer_types", None):
                decoder.config.layer_types = decoder.config.layer_types[:layers]
        return mrope.patch(model, **options), transformers.AutoProcessor.from_pretrained(checkpoint(family))

    return load


def pictures(count, first=0.0, fps=2, size=(64, 96)):
    random = np.random.default_rng(0)
    return [(first + n / fps, random.integers(0, 256, (*size, 3), np.uint8)) for n in range(count)]


def at_once(model, processor, pairs, duration=None, fps=2):
    """The logits of the answer's first token."""
    times, video = zip(*pairs, strict=True)
    timing = transformers.video_utils.VideoMetadata(
        len(pairs), fps, duration=duration, frames_indices=[round(time * fps) for time in times]
    )
    content = [{"type": "video"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    options = {"do_sample_frames": False, "add_special_tokens": False, "return_tensors": "pt"}
    inputs = processor(text=[text], videos=[[np.stack(video)]], video_metadata=[timing], **options)
    inputs.pop("video_metadata", None)
    return model(**inputs.to(DEVICE)).logits[0, -1]


def asked(cache, model, processor):
    seen = []

    def look(input_ids, scores):
        seen.append(scores[0].clone())
        return scores

    held = cache.get_seq_length()
    answer = cache.ask(model, processor, QUESTION, max_new_tokens=2, do_sample=False, logits_processor=[look])
    assert isinstance(answer, str)
    assert cache.get_seq_length() == held
    return seen[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_that_fits_its_window_is_the_processors_video(load, family):
    model, processor = load(family)
    size = pictures_per_frame(processor)
    cache, pairs = mrope.StreamingCache(model, 5), pictures(5 * size, first=61)
    for index, time in enumerate(cache.watch(model, processor, iter(pairs)), 1):
        assert time == pairs[index * size - 1][0]
        asked(cache, model, processor)
    assert_same(asked(cache, model, processor), at_once(model, processor, pairs, duration=5))


@pytest.mark.parametrize("family", FAMILIES)
def test_with_one_layer_the_window_is_a_fresh_prefill_of_its_frames(load, family):
    model, processor = load(family, layers=1)
    size = pictures_per_frame(processor)
    cache, pairs = mrope.StreamingCache(model, 3), pictures(9 * size)
    for part in (pairs[: 4 * size], pairs[4 * size :]):
        list(cache.watch(model, processor, part))
    assert_same(asked(cache, model, processor), at_once(model, processor, pairs[-3 * size :], duration=3))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "qwen3_omni_moe"])
def test_frames_keep_their_distance_in_time_however_long_the_stream(monkeypatch, family):
    """A stand-in for the processor, and a first frame that lies days before the others."""
    model = mrope.patch(stock(family, num_hidden_layers=1))
    video, rule = tiny.sample(model, 2, (3, 4, 6), 3), mrope.load(model.config).rule
    ids, frames = video["input_ids"], video["pixel_values_videos"].chunk(3)
    grid = {"video_grid_thw": torch.tensor([[1, 4, 6]]), "input_ids": ids[:, 3:9]}
    timing = {key: x for key, x in video.items() if "second" in key}
    prompts = "mrope.integrations.hf.video_prompts"
    opening = mrope.integrations.hf.video_prompts.Opening({"input_ids": ids[:, :3]}, "")
    monkeypatch.setattr(f"{prompts}.encode_opening", lambda *_: opening)
    pixels = iter([frames[1], *frames])
    monkeypatch.setattr(
        f"{prompts}.encode_frame", lambda *_: grid | timing | {"pixel_values_videos": next(pixels)}
    )
    seconds = float(video.get(rule.timing_key, 1))
    picture, cache = np.zeros((2, 2, 3), np.uint8), mrope.StreamingCache(model, 3)
    pairs = [(0, picture), *((300_000 + n * seconds, picture) for n in range(3))]
    list(cache.watch(model, type("Processor", (), {"video_processor": object()}), pairs))
    logits = model(input_ids=ids[:, -4:], past_key_values=cache).logits
    assert_same(logits, model(**video).logits[:, -4:])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pruned_stream_is_smaller_and_always_holds_a_whole_frame(load, family):
    (model, processor), sizes = load(family, prune_video=0.75), {}
    size = pictures_per_frame(processor)
    pairs = pictures(20 * size)
    cache, rule = mrope.StreamingCache(model, 6), mrope.load(model.config).rule
    for time in cache.watch(model, processor, pairs):
        sizes[time] = cache.get_seq_length() - cache.layers[-1].keys.shape[2]
        assert cache.layers[0].keys.shape == cache.layers[-1].keys.shape
    tokens = rule.tile_side**2 if rule.tile_side else 6
    dropped = list(sizes.values())
    assert dropped[0] == 0
    assert all(2 * tokens < count <= 5 * tokens for count in dropped[6:])
    assert asked(cache, model, processor).isfinite().all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_still_pruned_stream_equals_its_whole_frames(load, family):
    """In one layer, with the dropped tokens masked out of a prefill of the window."""
    model, processor = load(family, layers=1, prune_video=0.9)
    size = pictures_per_frame(processor)
    pairs = [(time, pictures(1)[0][1]) for time, _ in pictures(8 * size)]
    cache = mrope.StreamingCache(model, 3)
    list(cache.watch(model, processor, pairs))
    columns, actual = cache.layers[0].kept.up_to(cache.get_seq_length())[0], asked(cache, model, processor)
    held = cache.get_seq_length()

    def hide(decoder, args, kwargs):
        mask = torch.ones_like(kwargs["inputs_embeds"][..., 0], dtype=torch.long)
        mask[0, :held] = torch.isin(torch.arange(held, device=DEVICE), columns)
        return args, kwargs | {"attention_mask": mask}

    find_decoder(mrope.patch(model))[1].register_forward_pre_hook(hide, with_kwargs=True)
    assert len(columns) < held
    assert_same(actual, at_once(model, processor, pairs[-3 * size :], duration=3))


@pytest.mark.parametrize("family", ["qwen3_vl", "internvl"])
def test_a_file_is_read_at_its_rate(load, family):
    model, processor = load(family)
    cache = mrope.StreamingCache(model, 2)
    with common.video_file(None, seconds=3) as path:
        times = list(cache.watch(model, processor, path, fps=1, longest_side=64))
        with pytest.raises(ValueError, match="Reset the cache for another video"):
            list(cache.watch(model, processor, path))
        cache.reset()
        assert list(cache.watch(model, processor, str(path), fps=1, longest_side=64)) == times
    assert times == ([1, 2] if family == "qwen3_vl" else [0, 1, 2])


@pytest.mark.parametrize(
    ("video", "message"),
    [
        (5, "must be a file or pairs"),
        ("no-such.mp4", "no-such.mp4"),
        ([np.zeros((3, 8, 3), np.uint8)], "pairs of"),
        ([(float("nan"), None)], "each time"),
        ([(0, np.zeros((8, 8, 3)))], "uint8 RGB"),
        (pictures(2)[::-1], "times must rise"),
    ],
)
def test_bad_video_leaves_the_cache_empty(load, video, message):
    model, processor = load("qwen3_vl")
    cache = mrope.StreamingCache(model, 2)
    with pytest.raises(ValueError, match=message):
        list(cache.watch(model, processor, video))
    assert cache.get_seq_length() == 0
    with pytest.raises(ValueError, match="has had a frame"):
        cache.ask(model, processor, QUESTION)


def test_nothing_may_come_between_the_frames_of_one_long_video(load):
    model, processor = load("qwen2_5_vl")
    cache, pairs = mrope.StreamingCache(model, 3), pictures(4)
    list(cache.watch(model, processor, pairs[:2]))
    with pytest.raises(ValueError, match="only watch can add"):
        cache.start_frame()
    model(**tiny.sample(model, 2), past_key_values=cache)
    with pytest.raises(ValueError, match="nothing between its frames"):
        list(cache.watch(model, processor, pairs[2:]))
