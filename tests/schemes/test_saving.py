"""The saved format, which must stay readable for ever."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import mrope
from mrope import Dynamic, Layout, LongRoPE, Rule, Scheme, Spec, YaRN
from mrope.schemes.presets import PRESETS
from mrope.schemes.scheme import FORMAT
from mrope.schemes.variants import VARIANTS

VERSION_1 = Path(__file__).with_name("version1.json")  # Never edit these: add a file for each new version.
LATEST = Path(__file__).with_name(f"version{FORMAT.version}.json")


def test_version_1_is_read():
    scheme = mrope.load(VERSION_1)
    assert scheme.text == Spec(12, (0, 2, 1, 0), (1.0, 0.1, 0.01, 0.0), "adjacent", 1.25)
    assert scheme.vision == Spec(8, (1, 1, 2, 2), (1.0, 0.01, 1.0, 0.01))
    assert scheme.rule == Rule("seconds", 2, 7, 9, 3)
    assert scheme.layout == Layout.scaled((4, 8, 6), time_step=0.5)


def test_version_2_is_read_with_its_base_and_scaling():
    scheme = mrope.load(VERSION_1.with_name("version2.json"))
    assert scheme.text.differences(Spec.chunked(8, (2, 1, 1), base=100, scaling=YaRN(2, 16))) == []
    assert (scheme.text.origin.base, scheme.text.origin.scaling) == (100, YaRN(2, 16))
    assert scheme.rule.tile_side is None


def test_the_latest_version_is_written(tmp_path):
    mrope.load(LATEST).save(tmp_path / "scheme.json")
    assert json.loads((tmp_path / "scheme.json").read_bytes()) == json.loads(LATEST.read_bytes())


def test_a_saved_scheme_can_take_another_scaling(tmp_path):
    model = mrope.load("qwen3-vl").variant("hope")
    model.scaled(YaRN(np.float64(3), np.int64(512))).save(tmp_path / "scheme.json")
    assert mrope.load(tmp_path / "scheme.json").scaled(None) == model


def test_the_tables_prevail_over_an_origin_that_does_not_give_them():
    saved = json.loads(LATEST.read_bytes())
    saved["origin"]["base"] = 200
    assert mrope.load(saved) == mrope.load(LATEST)
    with pytest.raises(ValueError, match="base of these frequencies is unknown"):
        mrope.load(saved).scaled(None)


STRETCHED = mrope.load("qwen3-vl").replace(text=Spec.cyclic(48, scaling=Dynamic(2, 4096)))
SCHEMES = {
    **{name: mrope.load(name) for name in PRESETS},
    **{name: STRETCHED.variant(name, **({"kv_heads": 4} if name == "mhrope" else {})) for name in VARIANTS},
    "yarn": Scheme(Spec.shared(80, rotary_dim=48, scaling=YaRN(3, 256_000))),
    "longrope": Scheme(Spec.plain(4, scaling=LongRoPE([1, 1.1], [2, 7], 512, 1.2))),
    "ernie": mrope.load({"model_type": "ernie4_5_vl_moe"}),
    "paddle": mrope.load({"model_type": "paddleocr_vl"}),
}


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_round_trips_are_exact(tmp_path, scheme):
    scheme.save(str(tmp_path / "scheme.json"))
    assert json.loads((tmp_path / "scheme.json").read_bytes()) == scheme.to_dict()
    copies = (mrope.load(tmp_path / "scheme.json"), Scheme.from_dict(scheme.to_dict()))
    assert all(each.to_dict() == scheme.to_dict() for each in copies)
    assert {*copies, pickle.loads(pickle.dumps(scheme))} == {scheme}


def test_a_scheme_stored_in_a_config_outranks_the_family(tmp_path):
    config = {"model_type": "qwen3_vl", "text_config": {"rope_scaling": {"rope_type": "unknown"}}}
    config["mrope_scheme"] = SCHEMES["hope"].to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert mrope.load(config) == mrope.load(tmp_path) == SCHEMES["hope"]
    with pytest.raises(ValueError, match=r"must be a mapping .*got 'hope'"):
        mrope.load(config | {"mrope_scheme": "hope"})


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("no space left")

    path = tmp_path / "scheme.json"
    mrope.load("qwen2-vl").save(path)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(ValueError, match="cannot be written: no space left"):
        mrope.load("qwen3-vl").save(path)
    assert mrope.load(path) == mrope.load("qwen2-vl")
    assert list(tmp_path.iterdir()) == [path]


def test_save_and_load_agree_on_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mrope.load("qwen3").save("~/scheme.json")
    assert mrope.load("~/scheme.json") == mrope.load(tmp_path / "scheme.json") == mrope.load("qwen3")


@pytest.mark.parametrize("name", [".", "absent/scheme.json"])
def test_save_needs_a_place_for_a_file(tmp_path, name):
    with pytest.raises(ValueError, match="path must name a file"):
        mrope.load("qwen3").save(tmp_path / name)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda saved: saved.update(version=99, news=1), "version 99 .*reads up to .*; upgrade"),
        (lambda saved: saved.pop("origin"), "must have the key 'origin'"),
        (lambda saved: saved.update(origin=3), "origin must have the keys"),
        (lambda saved: saved["origin"].update(base=0), "base must be above 1"),
        (lambda saved: saved["origin"].update(scaling="YaRN"), "must have a known type"),
        (lambda saved: saved["origin"]["scaling"].pop("truncate"), "scaling must have the keys"),
        (lambda saved: saved.update(version="1"), "version must"),
        (lambda saved: saved.update(text=None), "text must be a Spec"),
        (lambda saved: saved.update(vision=[1]), "vision must have the keys"),
        (lambda saved: saved.pop("rule"), "must have the keys"),
        (lambda saved: saved["text"].pop("pairing"), "text must have the keys"),
        (lambda saved: saved["text"].update(offset=4), "text must have the keys"),
        (lambda saved: saved["text"]["frequencies"].pop(), "frequencies must"),
        (lambda saved: saved.update(rule=None), "a layout needs"),
        (lambda saved: saved["layout"].pop("span"), "layout must have the keys"),
        (lambda saved: saved["layout"].update(design="spiral"), "design must"),
        (lambda saved: saved["layout"].update(radius=3), "takes the settings .*got radius"),
        (lambda saved: saved["rule"].update(patch_order="columns"), "patch_order must"),
        (lambda saved: saved["rule"].update(temporal_merge_size=0), "temporal_merge_size must"),
        (lambda saved: saved["rule"].update(video_markers=[1]), "video_markers must"),
        (lambda saved: saved["rule"].update(audio_token_id=7), "must differ"),
        (lambda saved: saved["rule"].update(fractional=True), "need an audio_token_id"),
        (lambda saved: saved["rule"].update(fractional=0), "fractional must"),
        (lambda saved: saved["rule"].update(audio_token_id=8, seconds_per_chunk=0.1), "one time step"),
        (lambda saved: saved["rule"].update(video_time="beats"), "video_time must"),
        (lambda saved: saved["rule"].update(video_time="frames"), "tokens_per_second needs"),
        (lambda saved: saved["rule"].update(tokens_per_second=None), "tokens_per_second must"),
    ],
)
def test_altered_files_are_refused(edit, message):
    saved = json.loads(LATEST.read_bytes())
    edit(saved)
    with pytest.raises(ValueError, match=message):
        mrope.load(saved)
