"""Each planted fault in a position rule gets its own cause and size, and correct code gets none."""

import re
from functools import partial

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mrope
from mrope.schemes.presets import PRESETS
from tests.verification.ports import answer_probe, batched, place


def with_timing(change):
    return lambda batch: place({key: change(x) if key.endswith("_ts") else x for key, x in batch.items()})


def ignoring_the_mask(batch):
    return batched({**batch, "attention_mask": torch.ones_like(batch["attention_mask"])})


def with_padding_in_the_delta(batch):
    ids, deltas = batched(batch)
    return ids, deltas - (1 - batch["attention_mask"]).sum(1, keepdim=True)


def padded_on_the_right(batch):
    ids, mask = batched(batch)[0], batch["attention_mask"]
    return ids.gather(2, mask.argsort(dim=1, descending=True, stable=True).expand_as(ids))


@pytest.mark.parametrize("fn", [batched, ignoring_the_mask, with_padding_in_the_delta])
def test_correct_code_passes_whole(fn):
    report = mrope.verify("qwen2.5-vl", positions=fn)
    assert (report.faults, report.skipped) == ([], [])
    assert re.search("left-padded.*right-padded.*decoding offsets", report.checked[0])


def test_a_function_of_one_prompt_passes_and_the_report_says_what_is_left():
    report = mrope.verify("qwen2.5-vl", positions=place)
    assert report.ok
    left = ["the left-padded batch", "the right-padded batch", "decoding offsets"]
    assert [line.split(":")[0] for line in report.skipped] == left


# An hour's video ends at time int(383 * 9.371 * 2) = 7178, and its seconds are 9.375 in bf16.
FAULTS = [
    (partial(place, times=lambda k, step: k * step.long() * 2), "time_rounded", 7178 - 383 * 18, "383 is at"),
    (partial(place, times=lambda k, step: k), "video_time", 7178 - 383, "^wrong video time.* 6,795 steps"),
    (
        partial(place, times=lambda k, step: k * (step.double() * 2)),
        "video_time",
        1,
        "rounded in another way.* 1 of 6 frames is off by 1 step; frame 3 is at time 9, not 10",
    ),
    (with_timing(lambda x: x[:1].expand_as(x)), "shared_timing", 6 * 4 - 6, "first one's frame rate"),
    (with_timing(lambda x: x.bfloat16().float()), "time_precision", 4, "as bf16"),
    (with_timing(lambda x: x.half().float()), "time_precision", 3, "as fp16"),
    (with_timing(torch.Tensor.half), "time_precision", 4, r"as fp16.* \d+ of 384 frames"),
    (partial(place, advance=lambda t, h, w: max(h, w)), "text_inside_video", 7179 - 3, "reaches 7180.* at 5"),
    (partial(place, advance=lambda *sides: max(sides) + 1), "start", 1, r"\(6, 6, 6\), not \(5, 5, 5\)"),
    (partial(place, transposed=True), "grid", 2, "within image: 8 of 10 tokens are off by up to 2 steps"),
    (partial(batched, restart=True), "batch", 12, "row 2 of a left-padded batch"),
    (padded_on_the_right, "batch", None, "left-padded batch is not placed as it is alone"),
    (partial(batched, offset=lambda ids: ids.max() - ids.shape[-1]), "decoding_offset", 1, "1 step off"),
    (partial(batched, offset=lambda ids: ids.max() * 0), "decoding_offset", None, "the delta 0 puts"),
]


@pytest.mark.parametrize(("fn", "cause", "steps", "message"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_a_planted_fault_is_named_with_its_size(fn, cause, steps, message):
    (fault,) = mrope.verify("qwen2.5-vl", positions=fn).faults
    assert (fault.cause, fault.steps) == (cause, steps or fault.steps)
    assert re.search(message, fault.message)


def prompts_of(model):
    seen, scheme = [], mrope.load(model)
    assert mrope.verify(model, positions=lambda batch: seen.append(batch) or scheme.positions(batch).ids)
    return seen


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl", "qwen3_5", "ernie4_5_vl_moe", "paddleocr_vl"])
def test_media_stand_between_the_markers_of_the_config_class(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    for batch in prompts_of({"model_type": model_type}):
        tokens, kinds = batch["input_ids"].flatten(), batch["mm_token_type_ids"].flatten()
        for code, kind in enumerate(("image", "video"), 1):
            name, inside = kind if hasattr(config, "image_start_token_id") else "vision", kinds == code
            assert (tokens[inside.roll(-1) & ~inside] == getattr(config, f"{name}_start_token_id")).all()
            assert (tokens[inside.roll(1) & ~inside] == getattr(config, f"{name}_end_token_id")).all()


def test_a_config_has_the_last_word_on_its_markers():
    config = {"model_type": "qwen2_vl", "vision_start_token_id": 77, "vision_end_token_id": 78}
    assert prompts_of(config)[0]["input_ids"][0, :9].tolist() == [0, 77, *[151_655] * 6, 78]
    with pytest.raises(ValueError, match="vision_start_token_id must be an integer"):
        prompts_of(config | {"vision_start_token_id": "start"})


def test_glm_writes_frames_as_images_inside_a_video():
    frame = [151_339, *[151_343] * 6, 151_340, 0, 0]
    tokens = prompts_of("glm-4.1v")[1]["input_ids"][0].tolist()
    assert tokens[:61] == [151_341, *(frame * 6)[:-1], 151_342]


@pytest.mark.parametrize("variant", [None, "videorope", "circlerope", "mrope-i"])
@pytest.mark.parametrize("preset", [name for name in PRESETS if mrope.load(name).rule])
def test_the_token_ids_alone_give_the_same_positions(preset, variant):
    scheme = mrope.load(preset).variant(variant) if variant else mrope.load(preset)

    def from_token_ids(batch):
        placed = scheme.positions({**batch, "mm_token_type_ids": None})
        return placed.ids, placed.deltas

    report = mrope.verify(scheme, positions=from_token_ids)
    assert (report.faults, report.skipped) == ([], [])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: place(batch) / 0, "finite, real positions"),
        (lambda batch: (place(batch), [1, 2]), r"one delta a row, 1; got \[2\]"),
    ],
)
def test_an_answer_that_is_none_is_refused(fn, message):
    with pytest.raises(ValueError, match=message):
        mrope.verify("qwen2.5-vl", positions=fn)


@pytest.fixture
def files(tmp_path):
    mrope.write_probe("qwen2.5-vl", tmp_path / "probe.safetensors", positions=True)
    return tmp_path / "probe.safetensors", tmp_path / "outputs.safetensors"


@pytest.mark.parametrize("fn", [place, batched, FAULTS[3][0], FAULTS[10][0], FAULTS[12][0]])
def test_files_give_the_report_of_the_function(files, fn):
    save_file(answer_probe(load_file(files[0]), fn), files[1])
    by_file, by_call = mrope.verify_outputs("qwen2.5-vl", *files), mrope.verify("qwen2.5-vl", positions=fn)
    assert (by_file.faults, by_file.checked) == (by_call.faults, by_call.checked)
    assert len(by_file.skipped) == len(by_call.skipped)


def test_wrong_files_are_refused(files):
    def refused(message, model="qwen2.5-vl", **options):
        with pytest.raises(ValueError, match=message):
            mrope.verify_outputs(model, *files, **options)

    probe = {name: x.clone() for name, x in load_file(files[0]).items()}
    with safe_open(files[0], "pt") as file:
        metadata = file.metadata()
    outputs = answer_probe(probe, batched)
    save_file({name: x for name, x in outputs.items() if name != "long_video.ids"}, files[1])
    refused("a tensor named 'long_video.ids'")
    save_file(outputs | {"videos.ids": outputs["videos.ids"][:, 0].clone()}, files[1])
    refused("for videos, the outputs must give ids of shape")
    refused("written for another model", "qwen3-vl")
    refused("not for the vision tower", vision=True)
    save_file(probe | {"images.input_ids": probe["images.input_ids"] + 1}, files[0], metadata)
    refused("or changed since")
    save_file(probe, files[0], metadata | {"version": "2"})
    refused("upgrade mrope")
    with pytest.raises(ValueError, match="no use in a position probe"):
        mrope.write_probe("qwen2.5-vl", files[1], positions=True, heads=2)
