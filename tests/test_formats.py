"""What earlier releases stored still opens, and a format cannot change without a version and a migration.

The files in `released/` were written by commit 6540601. Never write them again.
"""

import json
import shutil
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from pathlib import Path
from typing import get_args

import pytest
from safetensors.torch import load_file

import mrope
from mrope import Layout, Rule, Scheme, Spec, YaRN
from mrope.evaluation import results as evaluated
from mrope.schemes import scheme as scheme_module
from mrope.schemes.formats import Format
from mrope.spec import DynamicScaling, Scaling
from mrope.spec.scaling import Origin
from mrope.study import results
from mrope.study.encodings import Encoding
from mrope.study.experiment import run_study
from mrope.verification import position_probe
from tests.released.schemes_of_every_kind import SCHEMES

RELEASED = Path(__file__).with_name("released")
STORED = {
    "mrope-scheme": (
        scheme_module.FORMAT,
        [Scheme, Spec, DynamicScaling, Rule, Layout, Origin, *get_args(Scaling)],
    ),
    "mrope-study": (
        results.FORMAT,
        [results.Results, results.Settings, results.Run, results.Tuning, Encoding],
    ),
    "mrope-evaluation": (
        evaluated.FORMAT,
        [evaluated.Results, evaluated.Settings, evaluated.Run, evaluated.Answer],
    ),
}
# The fields that each version added. Never edit an entry: raise the format's version, write its migration,
# and add an entry.
ADDED = {
    "mrope-scheme": {
        1: {
            "Scheme": "text vision rule layout",
            "Spec": "head_dim axes frequencies pairing amplitude head_axes stretch",
            "DynamicScaling": "original_length factor jumps powers",
            "Rule": "video_time merge_size image_token_id video_token_id tokens_per_second "
            "temporal_merge_size patch_order video_markers audio_token_id seconds_per_chunk fractional",
            "Layout": "design time_step scales radius alpha step span",
        },
        2: {
            "Spec": "origin",
            "Origin": "base scaling",
            "YaRN": "factor original_length beta_fast beta_slow truncate amplitude",
            "Linear": "factor",
            "Llama3": "factor original_length low_turns high_turns",
            "Proportional": "share factor",
            "Dynamic": "factor original_length",
            "LongRoPE": "short_factors long_factors original_length amplitude",
        },
        3: {"Rule": "tile_side row_ends image_markers canvas_markers"},
    },
    "mrope-study": {
        1: {
            "Results": "settings layouts runs",
            "Settings": "steps test_videos heads head_dim",
            "Run": "task layout seed accuracy device seconds",
            "Encoding": "spec layout learned",
        },
        2: {},
        3: {"Results": "tunings", "Settings": "trials long_steps", "Tuning": "task layout percents"},
    },
    "mrope-evaluation": {
        1: {
            "Results": "settings models runs",
            "Settings": "seed dtype footage",
            "Run": "task model frames control trial answers seconds",
            "Answer": "log_likelihoods right depth",
        },
    },
}
# A probe is judged by making its batches again. Other batches need a new version, and the old ones must stay.
PROBES = {
    1: {
        "qwen2.5-vl": "1c0bcc2f3656",
        "qwen3-vl": "ab364af39c4f",
        "glm-4.1v": "c31fbb5491fb",
        "qwen3": "1bc40332f52d",
    }
}
LAYOUTS = {name: name for name in ("none", "learned", "chunked")}
LAYOUTS |= {"mine": RELEASED / "schemes/videorope.json", "dynamic": RELEASED / "schemes/dynamic.json"}


@pytest.mark.parametrize("name", STORED)
def test_each_stored_field_came_with_a_version_and_a_migration(name):
    stored, classes = STORED[name]
    versions = ADDED[name]
    known = {(kind, field) for added in versions.values() for kind in added for field in added[kind].split()}
    assert {(kind.__name__, field.name) for kind in classes for field in fields(kind)} == known
    assert list(versions) == [*stored.migrations, stored.version] == list(range(1, stored.version + 1))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_released_scheme_opens_whole(name):
    file = RELEASED / "schemes" / f"{name}.json"
    saved, scheme = json.loads(file.read_bytes()), mrope.load(file)
    assert SCHEMES[name].differences(scheme) == []  # Not equality: a power's last bit depends on the machine.
    written = scheme.to_dict()
    for part in ("text", "vision", "rule", "layout"):
        assert (saved[part] or {}).items() <= (written[part] or {}).items()
    assert mrope.load(written) == scheme


def test_a_released_scheme_can_be_scaled():
    scheme = mrope.load(RELEASED / "schemes/qwen3-vl.json").scaled(YaRN(3, 256_000))
    assert scheme.differences(mrope.load("qwen3-vl").scaled(YaRN(3, 256_000))) == []


def test_released_spec_dicts_open():
    for name, saved in json.loads((RELEASED / "specs.json").read_bytes()).items():
        assert Spec.from_dict(saved).differences(SCHEMES[name].text) == []


def test_a_released_probe_and_its_outputs_are_judged():
    files = RELEASED / "probe/inputs.safetensors", RELEASED / "probe/outputs.safetensors"
    assert mrope.verify_outputs(SCHEMES["yarn"], *files)
    assert not mrope.verify_outputs(SCHEMES["linear"], *files)


@pytest.mark.parametrize(("preset", "digest"), PROBES[position_probe.FORMAT.version].items())
def test_a_position_probe_changes_only_with_its_version(tmp_path, preset, digest):
    mrope.write_probe(preset, tmp_path / "probe.safetensors", positions=True)
    tensors = sorted(load_file(tmp_path / "probe.safetensors").items())
    assert sha256(repr([(name, x.tolist()) for name, x in tensors]).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize(("folder", "finished"), [("finished", 5), ("stopped", 2)])
def test_a_released_study_resumes_and_keeps_its_runs(tmp_path, folder, finished):
    file = shutil.copytree(RELEASED / "study" / folder, tmp_path / "study") / "results.json"
    before, counts = json.loads(file.read_bytes()), []
    options = {"preset": "smoke", "tasks": ["order"], "steps": 2, "device": "cpu"}
    run_study(file.parent, LAYOUTS, progress=lambda done, *_: counts.append(done), **options)
    after = json.loads(file.read_bytes())
    assert counts == list(range(finished, 6))
    assert after["runs"][:finished] == before["runs"]
    assert (after["version"], len(after["runs"])) == (results.FORMAT.version, 5)
    assert (after["settings"]["trials"], after["settings"]["long_steps"], after["tunings"]) == (1, 0, [])


def test_a_new_field_of_layout_reaches_old_schemes_and_studies_through_one_migration(monkeypatch):
    @dataclass(frozen=True)
    class Later(Layout):
        mirror: bool | None = True  # Its default is not what older files mean.

        def __post_init__(self):
            pass

    def add_mirror(saved):
        return {**saved, "layout": saved["layout"] and {**saved["layout"], "mirror": False}}

    now = scheme_module.FORMAT
    later = replace(now, version=now.version + 1, migrations={**now.migrations, now.version: add_mirror})
    monkeypatch.setitem(scheme_module._PARTS, "layout", Later)
    with pytest.raises(ValueError, match="layout must have the keys"):
        mrope.load(RELEASED / "schemes/videorope.json")
    monkeypatch.setattr(scheme_module, "FORMAT", later)
    assert mrope.load(RELEASED / "schemes/videorope.json").layout == Later("diagonal", False, time_step=2)
    study = results.Results.from_json((RELEASED / "study/stopped/results.json").read_bytes())
    assert study.layouts["mine"]["layout"]["mirror"] is False


def test_migrations_run_in_order_from_the_files_own_version():
    steps = {1: lambda saved: {"n": saved["n"] + 1}, 2: lambda saved: {"n": saved["n"] * 10}}
    stored = Format("test", 3, steps)
    assert [stored.upgrade({"format": "test", "version": v, "n": 1})["n"] for v in (1, 2, 3)] == [20, 10, 1]
    with pytest.raises(ValueError, match=r"damaged \(KeyError"):
        stored.upgrade({"format": "test", "version": 1})
