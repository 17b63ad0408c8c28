"""`mrope study` as a user meets it."""

import json
import sys
from pathlib import Path

import pytest

import mrope
from mrope.cli.app import main
from mrope.study import experiment
from mrope.study.encodings import BUILT_IN
from mrope.study.plot import accuracy
from mrope.study.results import Results, Run, Settings
from mrope.study.tasks import TASKS, TESTS

SMOKE = ["study", "--preset", "smoke", "--workers", "1"]
FOLDER = Path("mrope-study-smoke")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def test_every_layout_runs_on_every_task(capsys):
    assert main([*SMOKE, "--json"]) == 0
    out, err = capsys.readouterr()
    saved = json.loads((FOLDER / "results.json").read_text())
    assert json.loads(out) == saved
    assert (saved["format"], saved["version"]) == ("mrope-study", 3)
    assert {task: tuple(scores) for task, scores in saved["scores"].items()} == dict.fromkeys(TASKS, BUILT_IN)
    assert "40/40 tracking, shared, seed 0" in err
    assert len(saved["tunings"]) == 40
    assert list(saved["scores"]["time"]["plain"])[-3:] == ["4x YaRN", "16x YaRN", "16x trained"]
    assert list(saved["scores"]["time"]["learned"])[-2:] == ["large frames", "16x trained"]
    assert (FOLDER / "accuracy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("terminal", [False, True])
def test_a_users_scheme_keeps_its_odd_name(capsys, monkeypatch, terminal):
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
    name = "_[red]$x^$.json"
    mrope.Scheme(mrope.Spec.pattern(48, "hwt-")).save(name)
    assert main([*SMOKE, name, "--tasks", "order"]) == 0
    out = capsys.readouterr().out
    assert name in out
    assert "No layout reached 90%" in out
    figure = accuracy(Results.from_json((FOLDER / "results.json").read_text()))
    assert [text.get_text() for text in figure.axes[-1].get_legend().get_texts()] == [name]


def test_each_printed_score_stands_under_its_test(capsys):
    assert main([*SMOKE, "cyclic", "--tasks", "order"]) == 0
    scores = json.loads((FOLDER / "results.json").read_text())["scores"]["order"]["cyclic"]
    cells = [f"{100 * each['mean']:.0f}" for each in scores.values()]
    rows = [row.split()[1:] for row in capsys.readouterr().out.splitlines() if "cyclic" in row]
    assert rows == [[*cells[: len(TESTS)], "1"], cells[len(TESTS) :]]


def test_the_picture_shows_the_means():
    runs = [
        Run("time", "cyclic", seed, dict(zip(TESTS, values, strict=True)), "cpu", 1)
        for seed, values in enumerate([(1, 0.8, 0.6, 0.4, 0.2, 0.9), (1, 0.6, 0.4, 0.2, 0.2, 0.7)])
    ]
    panel = accuracy(Results(Settings(1, 1, 2, 48, 1, 0), {"cyclic": {}}, tuple(runs))).axes[0]
    heights = [list(line.get_ydata()) for line in panel.lines]
    assert all(drawn in heights for drawn in ([1, 0.7, 0.5, 0.3, 0.2], [0.8], [0.125, 0.125]))


def test_the_published_study_is_complete_and_its_tasks_are_sound():
    published = Results.from_json((Path(__file__).parents[2] / "docs/study/results.json").read_text())
    full, scores = experiment.PRESETS["full"], published.scores()
    assert published.settings.steps == full.steps
    assert set(published.layouts) >= set(BUILT_IN)
    assert len(published.runs) == full.seeds * len(TASKS) * len(published.layouts)
    for name, task in TASKS.items():
        for test, control in scores[name]["none"].items():
            # Among so many blanks it often names a colour that the video lacks, and falls below chance.
            if (name, test) == ("aliasing", "large frames"):
                assert control.mean < task.chance + 0.02
            else:
                assert control.mean == pytest.approx(task.chance, abs=0.02)
        assert max(by_test["1x"].mean for by_test in scores[name].values()) > 0.9


def test_results_do_not_need_matplotlib(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mrope.analysis.plots", None)
    assert main([*SMOKE, "none", "--tasks", "order"]) == 0
    assert "No picture" in capsys.readouterr().err
    assert [path.name for path in FOLDER.iterdir()] == ["results.json"]


def test_ctrl_c_says_how_to_go_on_and_an_empty_study_binds_no_settings(capsys, monkeypatch):
    def interrupted(job):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(experiment, "tune", interrupted)
        assert main([*SMOKE, "--steps", "100000"]) == 130
    assert "the same command resumes" in capsys.readouterr().err
    assert main([*SMOKE, "none", "--tasks", "order"]) == 0


def test_no_training(capsys):
    line = ["study", "qwen2.5-vl", "interleaved", "--no-training", "--frames", "8,1000", "--side", "4"]
    assert main([*line, "--json"]) == 0
    shares = [each["share"] for each in json.loads(capsys.readouterr().out)["qwen2.5-vl"]["t"].values()]
    assert main(line) == 0
    rows = [row.split() for row in capsys.readouterr().out.splitlines()]
    assert ["t", "qwen2.5-vl", *(f"{100 * share:.3g}" for share in shares)] in rows
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "line",
    ["--no-training --seed 0", "--frames 8", "--tasks odor", "--preset huge", "nothing", "--out taken"],
)
def test_bad_input_gets_one_line(capsys, line):
    Path("taken").write_text("mine")
    assert main(["study", *line.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("taken", "mine")]
