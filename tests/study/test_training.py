"""The models differ in their position encoding alone, and need it to learn."""

import numpy as np
import pytest
import torch

import mrope
from mrope import Layout, Spec
from mrope.analysis.specs import letters
from mrope.study.encodings import BUILT_IN, read_encodings
from mrope.study.model import Model
from mrope.study.results import Settings
from mrope.study.tasks import TASKS
from mrope.study.training import Job, perform

ENCODINGS, HEADS, HEAD_DIM = read_encodings(BUILT_IN)
TASK = TASKS["space"]


def build(name):
    torch.manual_seed(0)
    return Model(TASK, ENCODINGS[name], HEADS, HEAD_DIM)


def answer(model, videos, questions):
    return model(videos, questions, model.table(TASK.video, questions.shape[1]))[0]


def sample():
    return map(torch.as_tensor, TASK.generate(np.random.default_rng(0), 3, TASK.video)[:2])


def test_the_built_in_allocations():
    assert {name: letters(each.spec)[0] for name, each in ENCODINGS.items() if each.spec} == {
        "plain": "t" * 24,
        "chunked": "t" * 6 + "h" * 9 + "w" * 9,
        "chunked-hwt": "h" * 9 + "w" * 9 + "t" * 6,
        "interleaved": "thw" * 7 + "ttt",
        "cyclic": "thw" * 8,
        "shared": "thw" * 8,
    }
    assert len(set(ENCODINGS["shared"].spec.frequencies)) == 8
    assert [name for name, each in ENCODINGS.items() if each.layout == Layout.flat()] == ["plain"]


def test_all_models_take_the_head_of_the_widest_scheme():
    by_head = mrope.load("qwen2.5-vl").variant("mhrope", kv_heads=4)
    layouts = {"ours": "interleaved", "narrow": Spec.cyclic(12), "by head": by_head}
    encodings, heads, head_dim = read_encodings(layouts)
    assert (heads, head_dim) == (4, 128)
    assert encodings["ours"].spec == Spec.interleaved(128, (24, 20, 20))
    assert encodings["narrow"].spec == Spec.cyclic(128, rotary_dim=12)
    assert encodings["by head"].layout == by_head.layout
    assert answer(Model(TASK, encodings["by head"], heads, head_dim), *sample()).isfinite().all()


@pytest.mark.parametrize("name", BUILT_IN[1:])
def test_one_seed_gives_every_layout_the_weights_of_the_control(name):
    weights = build(name).state_dict()
    assert (weights.pop("learned.weight", None) is not None) == (name == "learned")
    torch.testing.assert_close(weights, build("none").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("name", BUILT_IN)
def test_only_the_control_is_blind_to_a_mirrored_video(name, axis):
    model, (videos, questions) = build(name), sample()
    change = (answer(model, videos, questions) - answer(model, videos.flip(axis), questions)).abs().max()
    assert (change < 2e-6) == (name == "none")


@pytest.mark.parametrize("name", ["learned", "interleaved"])
def test_a_question_is_answered_as_if_it_were_alone(name):
    model, (videos, questions) = build(name), sample()
    torch.testing.assert_close(
        answer(model, videos, questions)[:, 5:6], answer(model, videos, questions[:, 5:6])
    )


def run(task, name, steps, long_steps=0, device="cpu"):
    settings = Settings(steps, 64, HEADS, HEAD_DIM, trials=1, long_steps=long_steps)
    return perform(Job(task, name, ENCODINGS[name], settings, device, seed=0)).accuracy


def test_positions_are_needed_and_suffice():
    assert run("order", "none", 200)["1x"] == pytest.approx(0.5, abs=0.1)
    assert run("order", "cyclic", 200)["1x"] > 0.9


def test_training_at_the_long_length_teaches_that_length():
    accuracy = run("order", "chunked-hwt", 200, long_steps=200)
    assert accuracy["16x"] < 0.6
    assert accuracy["16x trained"] > 0.8


def test_yarn_stretches_the_trained_positions_over_the_tested_ones():
    videos, model = TASKS["order"].tests(), build("cyclic")
    scaled = model.with_yarn(videos["1x"], videos["4x"])
    # 16 and 64 frames lie 8 steps apart, and the question follows the last.
    assert scaled.rope.spec == Spec.cyclic(48, scaling=mrope.YaRN(506 / 122, 122))
    assert model.rope.spec == Spec.cyclic(48)
    assert build("learned").with_yarn(videos["1x"], videos["4x"]) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_learns_on_cuda():
    assert run("space", "cyclic", 800, device="cuda")["1x"] > 0.9
