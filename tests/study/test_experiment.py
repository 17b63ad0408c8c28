"""Whole studies of a few steps: repeating, resuming, and what is refused."""

import json
from functools import partial

import pytest
import torch

from mrope import Spec
from mrope.study import training
from mrope.study.experiment import run_study
from mrope.study.results import Results

study = partial(
    run_study, layouts=["none", "cyclic"], preset="smoke", tasks=["order"], steps=20, trials=1, device="cpu"
)


def accuracies(results):
    return {run.key: run.accuracy for run in results.runs}


def interrupt_after(count):
    def progress(done, total, latest):
        if done == count:
            raise KeyboardInterrupt

    return progress


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_seed_decides_a_run_whatever_runs_beside_it(tmp_path):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    together = accuracies(study(tmp_path / "a", seeds=2, workers=2))
    alone = accuracies(study(tmp_path / "b", layouts=["cyclic"], seed=1))
    assert alone == {("order", "cyclic", 1): together["order", "cyclic", 1]}
    assert together["order", "cyclic", 0] != together["order", "cyclic", 1]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_stopped_study_resumes(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        study(tmp_path / "a", seeds=2, progress=interrupt_after(3))
    saved = Results.from_json((tmp_path / "a" / "results.json").read_text()).runs
    counts = []
    resumed = study(tmp_path / "a", seeds=2, progress=lambda done, total, _: counts.append((done, total)))
    assert (len(saved), counts) == (3, [(3, 4), (4, 4)])
    assert all(run in resumed.runs for run in saved)
    assert accuracies(resumed) == accuracies(study(tmp_path / "b", seeds=2))


def test_each_layout_trains_with_the_rates_that_suit_it(tmp_path, monkeypatch):
    usual = training.CANDIDATES[0]
    monkeypatch.setattr(training, "CANDIDATES", (usual._replace(common=0), usual, usual))
    results = study(tmp_path, layouts=["cyclic"], steps=300, trials=3)
    ((frozen, learning),) = (each.percents for each in results.tunings)  # 100% spares the third.
    assert (frozen < 60, learning) == (True, 100)
    assert results.runs[0].accuracy["1x"] > 0.9


def test_a_study_that_is_stopped_while_tuning_resumes(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        study(tmp_path / "a", trials=2, progress=interrupt_after(1))
    counts = []
    resumed = study(tmp_path / "a", trials=2, progress=lambda done, *_: counts.append(done))
    assert counts == [1, 2, 0, 1, 2]
    assert resumed.tunings == study(tmp_path / "b", trials=2).tunings


def test_two_studies_in_one_folder_keep_each_others_runs(tmp_path):
    def meanwhile(done, total, latest):
        if done == 1:
            study(tmp_path, layouts=["shared"])

    assert [run.layout for run in study(tmp_path, progress=meanwhile).runs] == ["none", "cyclic", "shared"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 21}, "steps = 20, not 21"),
        ({"trials": 2}, "trials = 1, not 2"),
        ({"long_steps": 0}, "long_steps = 1, not 0"),
        ({"preset": "quick"}, "test_videos = 4, not 64"),
        ({"layouts": ["qwen3-vl"]}, "head_dim = 48, not 128"),
        ({"layouts": {"cyclic": Spec.cyclic(48, base=100)}}, "another layout under the name 'cyclic'"),
        ({"layouts": dict.fromkeys("abcdefghijk", "none")}, "13 layouts"),
    ],
)
def test_other_settings_are_never_mixed_in(tmp_path, change, message):
    study(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        study(tmp_path, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: '{"mine": 1}', "does not hold a study's results"),
        (lambda text: text[:200], "does not hold a study's results"),
        (lambda text: text.replace('"version": 3', '"version": 99'), "of version 99"),
        (lambda text: text.replace('"scheme_version": 3', '"scheme_version": 99'), "scheme version 99"),
        (lambda text: text.replace('"16x"', '"17x"'), "damaged"),
        (lambda text: text.replace('"task": "order"', '"task": "odor"'), "damaged"),
        (lambda text: json.dumps({**json.loads(text), "runs": 3}), "damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_alone(tmp_path, spoil, message):
    study(tmp_path, layouts=["none"], steps=1)
    file = tmp_path / "results.json"
    file.write_text(spoiled := spoil(file.read_text()))
    with pytest.raises(ValueError, match=message):
        study(tmp_path, steps=1)
    assert file.read_text() == spoiled


def test_someone_elses_picture_is_left_alone(tmp_path):
    (picture := tmp_path / "accuracy.png").write_bytes(b"mine")
    with pytest.raises(ValueError, match=r"accuracy\.png.*choose another folder"):
        study(tmp_path)
    assert contents(tmp_path) == {picture: b"mine"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"preset": "huge"}, "preset must be one of"),
        ({"tasks": "order"}, "tasks must be a list"),
        ({"tasks": ["odor"]}, "some of space, time"),
        ({"steps": 0}, "steps must be"),
        ({"seeds": 101}, "seeds must be"),
        ({"trials": 6}, "trials must be"),
        ({"long_steps": -1}, "long_steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"workers": 0}, "workers must be"),
        ({"device": "tpu"}, "device must be"),
        ({"layouts": []}, "1 to 12 layouts"),
        ({"layouts": "cyclic"}, "must be a list"),
        ({"layouts": ["cylic"]}, "own layouts are none, learned"),
        ({"layouts": [Spec.cyclic(48)]}, "needs a name"),
        ({"layouts": {"wide": Spec.plain(2048)}}, "at most 2048 channels"),
        ({"layouts": {"a": Spec.by_head(8, "thw"), "b": Spec.by_head(8, "tthw")}}, "agree on how many"),
    ],
)
def test_bad_arguments_leave_nothing_behind(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        study(tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()
