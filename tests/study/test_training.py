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


def test_positions_are_needed_and_suffice():
    def accuracy(name):
        job = Job("order", name, 0, ENCODINGS[name], Settings(200, 64, HEADS, HEAD_DIM), "cpu")
        return perform(job).accuracy["1x"]

    assert accuracy("none") == pytest.approx(0.5, abs=0.1)
    assert accuracy("cyclic") > 0.9


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_learns_on_cuda():
    job = Job("space", "cyclic", 0, ENCODINGS["cyclic"], Settings(800, 64, HEADS, HEAD_DIM), "cuda")
    assert perform(job).accuracy["1x"] > 0.9
