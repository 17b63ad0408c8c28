import json
import shutil
from dataclasses import replace

import pytest
import torch

import mrope
from examples import common
from mrope.cli.app import main
from mrope.evaluation import evaluate as evaluation
from mrope.evaluation.results import Answer, Results, Run, Settings
from mrope.evaluation.scoring import log_likelihoods, prefill
from mrope.evaluation.tasks import Question, _card, generated_footage
from mrope.experiments.chat import Chat, append_text
from mrope.integrations.hf import tower
from tests.schemes.stock import WRONG_VIDEO_TIME

pytestmark = pytest.mark.hub
QUICK = {"frames": [8], "tasks": ["place"], "trials": 4}


@pytest.mark.parametrize("family", ["smolvlm", "idefics3", "internvl", "qwen2_5_vl", "qwen3_vl"])
@torch.no_grad()
def test_questions_on_one_prefill_score_as_whole_prompts_on_the_stock_model(checkpoint, family):
    if family == "qwen2_5_vl" and WRONG_VIDEO_TIME:
        pytest.skip("this release of transformers misplaces the video")
    chat, video = Chat.open(checkpoint(family), "float32", torch.device("cpu")), generated_footage()[:3]
    options = ("cat", "dog", "hippopotamus", "hippodrome")
    questions = [Question("Which one?", 'It is "', options, 0, 0), Question("And now?", "A ", options, 0, 0)]
    found = log_likelihoods(chat, prefill(chat, video), questions)
    mrope.unpatch(chat.model)
    for question, scores in zip(questions, found, strict=True):
        prompt = chat.encode(question.text, frames=video)
        space = "" if chat.tokenizer.decode(prompt["input_ids"][0, -1]).isspace() else " "
        lead = chat.tokenize((space + question.lead).rstrip()).shape[1]
        for option, score in zip(options, scores, strict=True):
            tokens = chat.tokenize(space + question.lead + option)
            count = tokens.shape[1] - lead
            logits = chat.model(**append_text(prompt, tokens)).logits[0, -count - 1 : -1]
            assert score == pytest.approx(
                logits.log_softmax(-1)[range(count), tokens[0, lead:]].sum().item(), abs=1e-3
            )


def test_the_command_compares_models_and_resumes(checkpoint, tmp_path, capsys, monkeypatch):
    odd = shutil.copytree(checkpoint("smolvlm", 1), tmp_path / "[bold]$x_{$")
    monkeypatch.setenv("COLUMNS", "300")
    command = ["evaluate", checkpoint("smolvlm"), str(odd), "--out", str(tmp_path / "out"), "--frames", "8,9"]
    command += ["--trials", "4", "--tasks", "order", "--video", str(common.sample_clip())]
    perform, performed = evaluation._perform, []

    def stop_once(*args):
        performed.append(args[2:4])
        if len(performed) == 6:
            raise KeyboardInterrupt
        return perform(*args)

    monkeypatch.setattr(evaluation, "_perform", stop_once)
    assert main(command) == 130
    assert main(command) == 0
    assert len(performed) == 1 + len(set(performed)) == 1 + 2 * (4 + 4 + 4)
    output = capsys.readouterr().out
    assert "[bold]$x_{$" in output
    assert "order: not above chance even on the shortest video" in output
    assert (tmp_path / "out/accuracy.png").read_bytes().startswith(b"\x89PNG")
    saved = json.loads((tmp_path / "out/results.json").read_bytes())
    assert list(saved["scores"]["order"][str(odd)]) == ["8", "9"]
    assert list(saved["controls"]["order"][str(odd)]) == ["8"]
    assert Results.from_json(json.dumps(saved)).to_json() == (tmp_path / "out/results.json").read_text()


def test_a_model_that_sees_is_right_and_its_control_is_at_chance(checkpoint, monkeypatch):
    def look(chat, video, questions):
        return [[float(_card(word) in video) for word in question.options] for question in questions]

    monkeypatch.setattr(evaluation, "prefill", lambda chat, video: video)
    monkeypatch.setattr(evaluation, "log_likelihoods", look)
    results = mrope.evaluate(
        {"seer": checkpoint("smolvlm")}, **QUICK | {"frames": [8, 50], "tasks": ["needle"]}
    )
    assert [score.mean for score in results.scores()["needle"]["seer"].values()] == [1, 1]
    assert results.scores(control=True)["needle"]["seer"][8].mean == 0.25
    assert results.warnings() == []


def test_pruned_and_streamed_runs_stand_beside_the_plain_one(checkpoint, tmp_path):
    models = {"tiny": checkpoint("qwen2_5_vl")}
    for way in ({}, {"prune_video": 0.5}, {"stream_after": 9}):
        results = mrope.evaluate(models, tmp_path, **QUICK, **way)
    assert list(results.models) == ["tiny", "tiny pruned 0.5", "tiny after 9 frames"]
    firsts = [run.answers[0].log_likelihoods for run in results.runs if run.trial == 0 and not run.control]
    assert len(set(map(tuple, firsts))) == 3


def test_each_distinct_frame_is_encoded_once_for_all_models_with_that_tower(
    checkpoint, tmp_path, monkeypatch
):
    other = mrope.patch(mrope.integrations.from_pretrained(checkpoint("smolvlm")), "interleaved")
    other.save_pretrained(shutil.copytree(checkpoint("smolvlm"), tmp_path / "other"))
    kind, tiles = tower.towers_of(other)[0]._stock, []
    forward = kind.forward

    def counted(self, pixel_values, **options):
        tiles.append(len(pixel_values))
        return forward(self, pixel_values, **options)

    monkeypatch.setattr(kind, "forward", counted)
    common.read_image().save(tmp_path / "still.png")
    results = mrope.evaluate(
        [checkpoint("smolvlm"), tmp_path / "other"], **QUICK, video=tmp_path / "still.png"
    )
    assert sum(tiles) == 1 + 4
    assert results.runs[0].answers != results.runs[8].answers


def test_a_folder_is_not_mixed_with_other_weights_or_settings(checkpoint, tmp_path):
    mrope.evaluate({"mine": checkpoint("smolvlm")}, tmp_path, **QUICK)
    before = (tmp_path / "results.json").read_bytes()
    with pytest.raises(ValueError, match="another model under the name 'mine'"):
        mrope.evaluate({"mine": checkpoint("smolvlm", 1)}, tmp_path, **QUICK)
    with pytest.raises(ValueError, match="its runs have seed = 0, not 1"):
        mrope.evaluate({"mine": checkpoint("smolvlm")}, tmp_path, **QUICK, seed=1)
    assert (tmp_path / "results.json").read_bytes() == before
    (tmp_path / "results.json").write_bytes(before.replace(b'"right": 1', b'"right": 7'))
    with pytest.raises(ValueError, match="it is damaged"):
        mrope.evaluate({"mine": checkpoint("smolvlm")}, tmp_path, **QUICK)


def test_a_control_above_chance_is_reported():
    run = Run("order", "a", 8, False, 0, [Answer([0, -1], 0, 0.5)], 1)
    runs = [replace(run, trial=trial, control=control) for trial in range(16) for control in (False, True)]
    (warning,) = Results(Settings(0, "float32", None), {"a": ""}, tuple(runs)).warnings()
    assert "the control of a is not at chance" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": [4]}, "each of frames must be an integer from 8 to 4096"),
        ({"trials": 6}, "trials must divide by 4"),
        ({"tasks": ["space"]}, "tasks must be a list of some of needle"),
        ({"video": "missing.mp4"}, "must be a file that exists"),
        ({"video": __file__}, "no image or video that can be read"),
        ({"dtype": "float16"}, "dtype must be 'float32' or 'bfloat16'"),
        ({"models": "qwen3-vl"}, "with weights"),
        ({"models": []}, "models must be 1 to 16"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(checkpoint, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        mrope.evaluate(**{"models": checkpoint("smolvlm"), "out": tmp_path / "out", **options})
    assert not list(tmp_path.iterdir())
