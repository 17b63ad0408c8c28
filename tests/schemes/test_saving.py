"""The saved format, which must stay readable for ever."""

import json
import pickle
from pathlib import Path

import pytest

import mrope
from mrope import Rule, Scheme, Spec, YaRN
from mrope.schemes.presets import PRESETS

VERSION_1 = Path(__file__).with_name("version1.json")  # Never edit it: add a file for each new version.


def test_version_1_is_read():
    scheme = mrope.load(VERSION_1)
    assert scheme.text == Spec(12, (0, 2, 1, 0), (1.0, 0.1, 0.01, 0.0), "adjacent", 1.25)
    assert scheme.vision == Spec(8, (1, 1, 2, 2), (1.0, 0.01, 1.0, 0.01))
    assert scheme.rule == Rule("seconds", 2, 7, 9, 3)


def test_version_1_is_written(tmp_path):
    mrope.load(VERSION_1).save(tmp_path / "scheme.json")
    assert json.loads((tmp_path / "scheme.json").read_bytes()) == json.loads(VERSION_1.read_bytes())


@pytest.mark.parametrize(
    "scheme",
    [*map(mrope.load, PRESETS), Scheme(Spec.shared(80, rotary_dim=48, scaling=YaRN(3, 256_000)))],
    ids=[*PRESETS, "custom"],
)
def test_round_trips_are_exact(tmp_path, scheme):
    scheme.save(str(tmp_path / "scheme.json"))
    assert {mrope.load(tmp_path / "scheme.json"), pickle.loads(pickle.dumps(scheme))} == {scheme}


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("no space left")

    path = tmp_path / "scheme.json"
    mrope.load("qwen2-vl").save(path)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="no space left"):
        mrope.load("qwen3-vl").save(path)
    assert mrope.load(path) == mrope.load("qwen2-vl")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", [".", "absent/scheme.json"])
def test_save_needs_a_place_for_a_file(tmp_path, name):
    with pytest.raises(ValueError, match="path must name a file"):
        mrope.load("qwen3").save(tmp_path / name)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda saved: saved.update(version=2, news=1), "version 2 .*reads up to 1; upgrade"),
        (lambda saved: saved.update(version="1"), "version must"),
        (lambda saved: saved.update(text=None), "text must be a Spec"),
        (lambda saved: saved.update(vision=[1]), "vision must have the keys"),
        (lambda saved: saved.pop("rule"), "must have the keys"),
        (lambda saved: saved["text"].pop("pairing"), "text must have the keys"),
        (lambda saved: saved["text"].update(offset=4), "text must have the keys"),
        (lambda saved: saved["text"]["frequencies"].pop(), "frequencies must"),
        (lambda saved: saved["rule"].update(video_time="beats"), "video_time must"),
        (lambda saved: saved["rule"].update(video_time="frames"), "tokens_per_second needs"),
        (lambda saved: saved["rule"].update(tokens_per_second=None), "tokens_per_second must"),
    ],
)
def test_altered_files_are_refused(edit, message):
    saved = json.loads(VERSION_1.read_bytes())
    edit(saved)
    with pytest.raises(ValueError, match=message):
        mrope.load(saved)
