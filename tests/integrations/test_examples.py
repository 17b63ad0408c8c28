"""The examples run, on their defaults and on the user's own files."""

import re
import runpy
import sys

import pytest
import transformers

import mrope
from examples import tiny

pytest.importorskip("av")
pytest.importorskip("matplotlib")

from examples import common
from tests.experiments.checkpoints import save_checkpoint


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_module(f"examples.{name}", run_name="__main__")
        return capsys.readouterr().out

    verbosity = transformers.logging.get_verbosity()
    yield run_example
    transformers.logging.set_verbosity(verbosity)


def difference(output):
    return float(re.search(r"Difference from stock: at most (\S+),", output)[1])


@pytest.mark.hub
def test_demo_on_a_random_qwen(run):
    output = run("demo", "--random-qwen")
    assert "random weights" in output
    assert re.findall(r"^  (image|video) +\d+", output, re.MULTILINE) == ["image", "video", "video"]
    assert difference(output) < 1e-4
    assert re.search(r"Kernel: (numba|triton)", output)
    assert len(re.findall(r"Speed-up .*: \d+\.\d+x", output)) == 2


@pytest.mark.hub
def test_demo_on_a_model_that_takes_tiles(run, tmp_path):
    output = run("demo", "--checkpoint", save_checkpoint("smolvlm", tmp_path))
    assert re.findall(r"^  stock: +(.*)", output, re.MULTILINE) == re.findall(
        r"^  patched: +(.*)", output, re.MULTILINE
    )
    assert output.count("Question:") == 2
    own, interleaved = map(int, re.findall(r"tokens, which take (\d+):", output))
    assert own - interleaved == 4 * (9 - 3)
    assert difference(output) < 1e-4


@pytest.mark.hub
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_demo_on_the_users_files_and_checkpoint(run, tmp_path, family):
    processor = tiny.processor()
    if family == "qwen2_5_vl":
        videos = transformers.Qwen2VLVideoProcessor(patch_size=16)
        processor = transformers.Qwen2_5_VLProcessor(processor.image_processor, processor.tokenizer, videos)
    vision = {"patch_size": 16} | ({"window_size": 64} if family == "qwen2_5_vl" else {})
    model = tiny.model(family, vocab_size=len(processor.tokenizer), vision=vision)
    mrope.patch(model).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = tmp_path / "[bold]my photo.png"
    common.read_image().convert("LA").resize((90, 130)).save(image)
    with common.video_file(None, seconds=5) as video:
        output = run("demo", "--image", image, "--video", video, "--checkpoint", tmp_path)
    assert "[bold]my photo.png, read at 90x130" in output
    assert "8 frames from its first 4.0 s" in output
    assert "random weights" not in output
    assert difference(output) < 1e-4


@pytest.mark.parametrize("option", ["--image", "--video", "--checkpoint"])
@pytest.mark.parametrize("kind", ["missing", "folder", "empty", "text"])
def test_a_bad_path_gets_one_clear_line(run, tmp_path, option, kind):
    path = tmp_path / "bad\x1b[2J\nname"
    if kind == "folder":
        path.mkdir()
    elif kind != "missing":
        path.write_text("no picture" * (kind == "text"))
    with pytest.raises(SystemExit) as stop:
        run("demo", option, path)
    assert stop.value.code.startswith("error: ")
    assert stop.value.code.isprintable()
    assert r"bad\x1b[2J\nname" in stop.value.code


@pytest.mark.hub
def test_finetuning_lowers_the_loss(run):
    pytest.importorskip("accelerate")
    before, after = map(float, re.search(r"Loss: (\S+) before, (\S+) after", run("finetune")).groups())
    assert after < before / 2


@pytest.mark.hub
def test_grpo_shares_its_prompts(run):
    pytest.importorskip("trl")
    output = run("grpo", "--steps", 1)
    computed, given = map(int, re.search(r"computed (\d+) of (\d+) tokens", output).groups())
    assert computed < given / 3


@pytest.mark.hub
def test_the_stream_stops_growing(run, checkpoint):
    with common.video_file(None, seconds=12) as video:
        output = run("stream", "--checkpoint", checkpoint("qwen2_5_vl"), "--video", video)
    held = [int(tokens) for tokens in re.findall(r"(\d+) tokens in the cache", output)]
    assert len(held) == 6
    assert held[0] < held[3]
    assert set(held[3:]) == {held[3]}
    assert output.count("Answer:") == 2
