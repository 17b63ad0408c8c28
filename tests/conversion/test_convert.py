import json
import shutil
from pathlib import Path
from random import Random

import pytest
import torch
import transformers

import mrope
from examples import common, tiny
from mrope.cli.app import main
from mrope.conversion import examples, folder, samples
from mrope.integrations import from_pretrained
from mrope.integrations.hf import tower

pytestmark = pytest.mark.hub
QUICK = {"steps": 6, "examples": 8}


@pytest.fixture(autouse=True)
def _short_answers(monkeypatch):
    monkeypatch.setattr(samples, "ANSWER_TOKENS", 4)


def weights(path):
    return from_pretrained(path).state_dict()


@pytest.mark.parametrize(
    ("family", "to"),
    [
        ("smolvlm", "interleaved"),
        ("idefics3", "mrope-i"),
        ("internvl", "chunked"),
        ("qwen2_5_vl", "interleaved"),
        ("qwen3_vl", "videorope"),
    ],
)
def test_only_q_and_k_change_and_the_result_loads_on_its_scheme(checkpoint, tmp_path, family, to):
    result = mrope.convert(checkpoint(family), to, tmp_path / "new/out", **QUICK)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]
    assert mrope.describe(from_pretrained(result.folder)).scheme == mrope.load(checkpoint(family)).variant(to)
    assert transformers.AutoProcessor.from_pretrained(result.folder).chat_template
    before, after = weights(checkpoint(family)), weights(result.folder)
    changed = {
        name.split(".", 4)[-1].rpartition(".")[0]
        for name in before
        if not torch.equal(before[name], after[name])
    }
    assert changed == {"self_attn.q_proj", "self_attn.k_proj"}
    assert result.before["text"].divergence == 0
    assert result.before["pictures"].divergence > 0


def test_distillation_brings_the_model_closer_to_the_original(checkpoint, tmp_path):
    """A model for text alone, squeezed by a scaling. It is measured here on tokens of its own."""
    scheme = mrope.load(checkpoint("llama")).scaled(mrope.YaRN(1.0, 64, amplitude=1.3))
    scheme.save(tmp_path / "scheme.json")
    result = mrope.convert(
        checkpoint("llama"), tmp_path / "scheme.json", tmp_path / "out", steps=120, examples=16
    )
    assert result.after["text"].divergence < result.before["text"].divergence
    stock = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    inputs = tiny.sample(stock, 40)
    expected = stock(**inputs).logits
    untrained, trained = (
        model(**inputs).logits - expected
        for model in (mrope.patch(stock, scheme), from_pretrained(result.folder))
    )
    assert trained.norm() < untrained.norm()


def test_an_interrupted_run_resumes_to_the_same_weights(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(folder.time, "monotonic", lambda: 0)
    arguments, seen = (checkpoint("smolvlm"), "interleaved", tmp_path / "out"), []

    def stop(done, total, latest):
        seen.append(done)
        if done in (3, 11) and seen.count(done) == 1:
            raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            mrope.convert(*arguments, **QUICK, progress=stop)
        assert [path.name for path in tmp_path.iterdir()] == ["out.unfinished"]
    with pytest.raises(ValueError, match="begun with another value of seed; delete it"):
        mrope.convert(*arguments, **QUICK, seed=1)
    resumed = mrope.convert(*arguments, **QUICK, progress=stop)
    assert seen == [0, 1, 2, 3, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14]
    whole = mrope.convert(*arguments[:2], tmp_path / "whole", **QUICK)
    assert (resumed.before, resumed.after) == (whole.before, whole.after)
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), rtol=0, atol=0)


def test_the_command_takes_the_users_files_and_encodes_each_picture_once(
    checkpoint, tmp_path, capsys, monkeypatch
):
    (tmp_path / "data/deep").mkdir(parents=True)
    common.read_image().save(tmp_path / "data/deep/photo.JPG")
    (tmp_path / "data/notes.txt").write_text("no picture")
    kind, tiles = tower.towers_of(from_pretrained(checkpoint("smolvlm")))[0]._stock, []
    forward = kind.forward

    def counted(self, pixel_values, **options):
        tiles.extend(tile.numpy().tobytes() for tile in pixel_values)
        return forward(self, pixel_values, **options)

    monkeypatch.setattr(kind, "forward", counted)
    command = [
        "convert",
        checkpoint("smolvlm"),
        "--out",
        str(tmp_path / "out"),
        "--steps",
        "20",
        "--examples",
        "8",
    ]
    assert main([*command, "--data", str(tmp_path / "data"), "--data", str(common.sample_clip())]) == 0
    assert len(tiles) == len(set(tiles)) > 6
    agreement = json.loads((tmp_path / "out/conversion.json").read_bytes())["after"]["pictures"]
    assert f"{agreement['same_token']:.1%}" in capsys.readouterr().out


def test_up_to_two_thirds_of_the_pictures_are_the_users(tmp_path):
    photos = [tmp_path / f"{index}.png" for index in range(20)]
    for photo in photos:
        common.read_image().resize((30, 40)).save(photo)
    made = examples.make_examples(tiny.processor().tokenizer, photos, 9, 2, seed=0)
    assert sum(each.image is not None and each.image.size == (30, 40) for each in made) == 6
    assert sum(each.picture is None for each in made) == 2


def test_a_folder_is_replaced_only_on_request_and_only_if_it_is_a_checkpoint(checkpoint, tmp_path):
    source, out = checkpoint("llama"), Path(shutil.copytree(checkpoint("llama"), tmp_path / "out"))
    scheme = mrope.load(source).scaled(mrope.Linear(2))
    (tmp_path / "notes.txt").write_text("mine")
    for model, target, overwrite, message in [
        (source, out, False, "pass --force"),
        (source, tmp_path, True, "is no checkpoint"),
        (source, tmp_path / "notes.txt", True, "is no checkpoint"),
        (out, out, True, "which is read"),
    ]:
        with pytest.raises(ValueError, match=message):
            mrope.convert(model, scheme, target, **QUICK, overwrite=overwrite)
    (tmp_path / "out.unfinished").write_text("mine")
    with pytest.raises(ValueError, match="it is damaged"):
        mrope.convert(source, scheme, out, **QUICK, overwrite=True)
    assert mrope.load(out) == mrope.load(source)
    (tmp_path / "out.unfinished").unlink()
    mrope.convert(source, scheme, out, **QUICK, overwrite=True)
    assert mrope.load(out) == scheme
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "out"]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_vl", {}, "on that scheme already"),
        ("smolvlm", {"to": "woven"}, "must be one of .*interleaved"),
        ("smolvlm", {"steps": 0}, "steps must be an integer"),
        ("smolvlm", {"data": "missing"}, "must be a file that exists"),
        ("smolvlm", {"data": __file__}, "no image or video that can be read"),
        ("llama", {}, "needs the scheme of a model that takes images"),
    ],
)
def test_bad_input_leaves_nothing_behind(checkpoint, tmp_path, family, options, message):
    with pytest.raises(ValueError, match=message):
        mrope.convert(checkpoint(family), **{"to": "interleaved", "out": tmp_path / "out", **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variant", ["interleaved", "mrope-i"])
def test_spreading_moves_whole_frames_and_stays_within_reach(variant):
    model = tiny.model("smolvlm")
    scheme, inputs = mrope.load(model.config).variant(variant), tiny.sample(model, 2, (2, 0, 0), 3)
    spread = samples.spread_out(scheme, inputs, Random(0), 500)
    moved = (spread.ids - scheme.positions(inputs).ids)[:, 0]
    first, second = moved[0, 13].item(), moved[0, -1].item()
    assert moved[0].tolist() == [0] * 13 + [first] * 11 + [second] * 3
    assert 0 < first < second
    assert moved[1, 14:23].tolist() == [0 if variant == "mrope-i" else first] * 9
    assert spread.next == spread.ids.max() + 1 <= 500
