"""`trace`, against known layouts and against transformers' processors run on real pixels."""

import json

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers.video_utils import load_video

import mrope
from mrope.schemes.presets import PRESETS
from tests.schemes.stock import WITHOUT_MARKERS, smallest_config

MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def test_a_prompt_in_tokens():
    shown = mrope.trace("qwen3-vl", [2, "grid:2x3", "2"])
    assert [(each.kind, each.tokens) for each in shown.segments] == [("text", 2), ("image", 6), ("text", 2)]
    assert shown.segments[1].ranges == {"t": (2, 2), "h": (2, 3), "w": (2, 4)}
    assert (shown.tokens, shown.next, shown.delta) == (10, 7, -3)


@pytest.mark.parametrize(
    ("model", "fps", "times"),
    [
        ("qwen2-vl", 8, [0, 1, 2, 3]),
        ("qwen2.5-vl", 3, [0, 1, 2, 4]),
        ("qwen2.5-vl", 1.2, [0, 3, 6, 10]),
        ("qwen2.5-omni", 4, [0, 12, 25, 37]),
        ("qwen3-omni", 4, [0, 6.5, 13, 19.5]),
    ],
)
def test_video_time(model, fps, times):
    shown = mrope.trace(model, ["grid:4x1x1"], fps=fps)
    assert shown.positions.ids[0, 0].tolist() == times
    assert shown.next == times[-1] + 1


def test_text_between_frames():
    shown = mrope.trace("glm-4.1v", [3, "grid:2x2x2", 1], frame_gap=4)
    assert shown.positions.ids[0, 0].tolist() == [0, 1, 2, 3, 3, 3, 3, 5, 6, 7, 8, 9, 9, 9, 9, 11]
    assert (shown.segments[1].tokens, shown.segments[1].text_between, shown.delta) == (12, 4, -4)


@pytest.mark.parametrize("family", WITHOUT_MARKERS)
def test_every_family_places_an_image_and_a_video(family):
    config = smallest_config(family)
    gap = 4 if mrope.load(config).rule.video_time == "timestamps" else None
    _, image, _, video = mrope.trace(config, [2, "grid:3x5", 1, "grid:2x4x6"], frame_gap=gap).segments
    assert image.ranges == {"t": (2, 2), "h": (2, 4), "w": (2, 6)}
    last = 23 if gap else 19 if family == "hy_v4_vl" else 13
    assert (video.tokens, video.ranges["w"]) == (48 + (gap or 0), (8, last))


def write_video(path, frames=63, rate=5):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=rate, width=208, height=112)
        for _ in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((112, 208, 3), np.uint8))))
        container.mux(stream.encode())
    return path


def tokenizer(**named):
    """It splits text as Qwen's does: a token for each digit, word and run of punctuation."""
    splitter = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    splitter.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"), "isolated")
    splitter.add_special_tokens(MARKERS)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, extra_special_tokens=named)


@pytest.mark.parametrize(
    ("family", "whole", "videos", "patch"),
    [
        ("qwen2_5_vl", "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", 14),
        ("qwen3_vl", "Qwen3VLProcessor", "Qwen3VLVideoProcessor", 16),
    ],
)
def test_files_land_where_the_checkpoints_processor_puts_them(tmp_path, family, whole, videos, patch):
    sizes = {"patch_size": patch, "size": {"shortest_edge": 2000, "longest_edge": 150_000}}
    parts = {
        "image_processor": transformers.Qwen2VLImageProcessor(**sizes),
        "video_processor": getattr(transformers, videos)(**sizes),
    }
    processor = getattr(transformers, whole)(**parts, tokenizer=tokenizer())
    processor.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    Image.new("RGB", (700, 300)).save(photo := tmp_path / "photo.jpg")
    frames, metadata = load_video(str(clip := write_video(tmp_path / "clip.mp4")), backend="pyav")

    batch = processor(
        text=["a<|image_pad|>b<|video_pad|>c"],
        images=[Image.open(photo)],
        videos=[frames],
        video_metadata=[metadata],
        fps=1.3,
        do_sample_frames=True,
        return_tensors="pt",
    )
    expected = mrope.load(tmp_path).positions(batch)
    # Qwen3-VL writes six tokens of timestamp and a marker before the first frame, and one after the last.
    before, after = (8, 2) if family == "qwen3_vl" else (1, 1)
    shown = mrope.trace(tmp_path, [1, photo, before, str(clip), after], fps=1.3)
    assert shown.positions.ids.tolist() == expected.ids.tolist()
    assert len(set(shown.segments[3].grid)) == 3


@pytest.mark.parametrize(
    ("preset", "whole", "patch"),
    [("qwen2.5-omni", "Qwen2_5OmniProcessor", 14), ("qwen3-omni", "Qwen3OmniMoeProcessor", 16)],
)
def test_an_omni_processor_sets_the_size_of_video_itself(tmp_path, preset, whole, patch):
    kinds = ("image", "video", "audio", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
    processor = getattr(transformers, whole)(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=patch),
        video_processor=transformers.Qwen2VLVideoProcessor(patch_size=patch),
        feature_extractor=transformers.WhisperFeatureExtractor(),
        tokenizer=tokenizer(**{f"{kind}_token": f"<{kind}>" for kind in kinds}),
    )
    frames, metadata = load_video(str(clip := write_video(tmp_path / "clip.mp4", 21)), backend="pyav")
    sampling = {"video_metadata": [metadata], "fps": 1.3, "do_sample_frames": True}
    batch = processor(text=["<video>"], videos=[frames], **sampling, return_tensors="pt")
    batch["mm_token_type_ids"] = batch["attention_mask"] * 2
    expected = mrope.load(preset).positions(batch)
    assert mrope.trace(preset, [clip], fps=1.3).positions.ids.tolist() == expected.ids.tolist()


@pytest.mark.parametrize("preset", [name for name in PRESETS if mrope.load(name).rule])
def test_every_preset_that_takes_images_knows_its_processor(preset):
    gap = 4 if preset.startswith("glm") else None
    image, video = mrope.trace(preset, ["image:896x448", "video:896x448:4s"], frame_gap=gap).segments
    assert image.grid in [(1, 16, 32), (1, 14, 28)]
    assert video.grid == (4, *image.grid[1:])


def test_presets_resize_as_published():
    def grids(model):
        return [each.grid for each in mrope.trace(model, ["image:1920x1080", "video:640x360:10s"]).segments]

    assert grids("qwen2.5-vl") == [(1, round(1080 / 28), round(1920 / 28)), (10, 13, 23)]
    assert grids("qwen3-vl") == [(1, round(1080 / 32), 60), (10, 11, 20)]


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (280, 112)).save(tmp_path / "photo.jpg", exif=exif)
    assert mrope.trace("qwen2-vl", [tmp_path / "photo.jpg"]).segments[0].grid == (1, 10, 4)


def test_a_video_whose_header_has_no_frame_count(tmp_path):
    clip = write_video(tmp_path / "clip.mkv", frames=40)
    assert mrope.trace("qwen2-vl", [clip]).segments[0].grid == (8, 4, 7)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.png", b""),
        ("empty.mp4", b""),
        ("words.mp4", b"no video" * 99),
        ("list.ffconcat", b"ffconcat version 1.0\nfile clip.mp4\n"),
    ],
)
def test_files_that_are_no_media(tmp_path, monkeypatch, name, content):
    monkeypatch.chdir(tmp_path)
    write_video("clip.mp4", frames=8)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}': the file is no image or video"):
        mrope.trace("qwen2-vl", [name])


@pytest.mark.parametrize(
    ("model", "parts", "options", "message"),
    [
        ("qwen3-vl", [], {}, "1 to 1,024 parts"),
        ("qwen3-vl", [0], {}, "text tokens must be an integer from 1"),
        ("qwen3-vl", ["2x3"], {}, "no such file, and a part must be"),
        ("qwen3-vl", ["grid:0x3"], {}, "each side must be"),
        ("qwen3-vl", ["grid:99999x99999x9"], {}, "at most 4,194,304 tokens"),
        ("qwen3-vl", [2**22, 1], {}, "at most 4,194,304 tokens"),
        ("qwen3-vl", ["image:99999x9"], {}, "each side in pixels"),
        ("qwen3-vl", ["image:9000x9"], {}, "processor refuses it.*aspect ratio"),
        ("qwen3-vl", ["video:64x64:0s"], {}, "seconds must be above 0"),
        ("qwen3-vl", ["video:64x64:99999s"], {}, "at most 86,400 s"),
        ("qwen3-vl", [1], {"fps": 0}, "fps must be from"),
        ("qwen2-vl", [1], {"frame_gap": 3}, "only for families that put a timestamp"),
        ("glm-4.1v", ["grid:2x2x2"], {}, "--frame-gap"),
        ({"model_type": "qwen3_vl"}, ["image:64x64"], {}, "processor is not known"),
        ("llama-2", ["grid:2x3"], {}, "no rule for images"),
    ],
)
def test_refusals(model, parts, options, message):
    with pytest.raises(ValueError, match=message):
        mrope.trace(model, parts, **options)


def test_a_processor_that_is_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "glm_ocr"}')
    (tmp_path / "preprocessor_config.json").write_text(
        '{"auto_map": {"AutoImageProcessor": "own.Processor"}}'
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="no image processor could be loaded"):
        mrope.trace(tmp_path, ["image:64x64"])
    assert not (tmp_path / "ran").exists()


def test_the_processor_comes_from_the_configs_revision(tmp_path, monkeypatch):
    def processor(name, revision, **options):
        return transformers.Qwen2VLImageProcessor(patch_size={("owner/model", "v2"): 8}[name, revision])

    (tmp_path / "fetched").write_text('{"model_type": "qwen2_vl"}')
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda url: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name, revision: str(tmp_path / "fetched"))
    monkeypatch.setattr(transformers.AutoImageProcessor, "from_pretrained", processor)
    assert mrope.trace("owner/model@v2", ["image:160x96"]).segments[0].grid == (1, 6, 10)


def test_a_model_that_takes_tiles_counts_them_or_places_them_as_grids():
    scheme = mrope.load(smallest_config("smolvlm"))
    assert mrope.trace(scheme, [2, "grid:4x4", 1]).positions.next.item() == 19
    assert mrope.trace(scheme.variant("interleaved"), [2, "grid:4x4", 1]).positions.next.item() == 7
    for part, message in (("grid:3x5", "tiles of 4x4 tokens; got 3x5"), ("640x480", "give grid:4x4")):
        with pytest.raises(ValueError, match=message):
            mrope.trace(scheme, [part])


@pytest.mark.parametrize("part", ["image:640x480", "video:1280x720:30s"])
def test_a_default_device_changes_nothing(part):
    expected = mrope.trace("qwen3-vl", [part]).segments
    with torch.device("cpu"):
        assert mrope.trace("qwen3-vl", [part]).segments == expected
