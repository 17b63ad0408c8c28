"""What `bench` runs and reports. No test depends on a time."""

import pytest
import torch

import mrope
from mrope import Spec
from mrope.analysis import timing
from mrope.analysis.workload import Workload
from mrope.schemes.presets import PRESETS
from tests.verification.ports import port

QUICK = {"compiled": False, "seconds": 1e-3, "dtype": torch.float32, "device": "cpu"}


def test_race_gives_each_contender_its_median():
    costs = {"steady": iter([2.0] * 99), "jittery": iter([9.0, 9.0, 1.0, 50.0, 1.0, 1.0, 3.0])}
    contenders = {name: costs[name].__next__ for name in costs}
    assert timing.race(contenders, 1e-9, lambda work, calls: work() * calls) == {"steady": 2, "jittery": 1}


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
def test_the_eager_contender_is_the_rotation(pairing):
    workload = Workload(
        Spec.pattern(16, "thwwht", pairing=pairing, rotary_dim=12), (4, 2), 5, torch.float32, "cpu"
    )
    workload.ids %= 50
    rotate = port("thwwht", 1e4, adjacent=pairing == "adjacent")
    expected = tuple(rotate(x, workload.ids) for x in workload.inputs[0])
    torch.testing.assert_close(workload.eager()(*workload.inputs[0]), expected)


def test_a_contender_that_computes_something_else_is_not_timed():
    with pytest.raises(RuntimeError, match="computes something else"):
        Workload(Spec.plain(8), (2, 1), 5, torch.float32, "cpu").work(lambda q, k: (q, k))


@pytest.mark.parametrize(
    ("model", "options", "work", "heads"),
    [
        ("qwen3-vl-2b", {}, "norm + rotate", [16, 8]),
        ("qwen3.5", {"backward": True}, "norm + rotate, with backward", [24, 4]),
        ({"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 2}, {}, "rotate", [32, 2]),
        (Spec.by_head(32, "thw-"), {"heads": (8, 4)}, "rotate", [8, 4]),
        (Spec.plain(128, scaling=mrope.Dynamic(2, 64)), {"heads": (1, 1)}, "rotate", [1, 1]),
    ],
)
def test_the_models_own_shape_is_timed(model, options, work, heads):
    steps = []
    result = mrope.bench(model, [1, 3], **QUICK, **options, progress=lambda *step: steps.append(step[:2]))
    assert (result.work, result.heads) == (work, heads)
    assert [each.tokens for each in result.timings] == [1, 3]
    assert all(each.speed_up == each.seconds["eager"] / each.seconds["mrope"] for each in result.timings)
    assert steps == [(done, 6) for done in range(6)]


def test_every_preset_with_a_config_has_head_counts():
    for name in (name for name, preset in PRESETS.items() if preset.heads):
        with pytest.raises(ValueError, match="each of tokens"):
            mrope.bench(name, [0])


def test_the_compiled_contender_and_a_compiler_that_fails(monkeypatch):
    def compile_with(backend):
        monkeypatch.setattr(torch, "compile", lambda fn, **options: real(fn, backend=backend, **options))
        return mrope.bench("qwen2", [2], **QUICK | {"compiled": True})

    real, graphs = torch.compile, []
    (result,) = compile_with(lambda graph, inputs: graphs.append(graph) or graph).timings
    assert len(graphs) == 1
    assert (
        result.speed_up == min(result.seconds["eager"], result.seconds["compiled"]) / result.seconds["mrope"]
    )
    with pytest.raises(ValueError, match="--no-compiled"):
        compile_with(lambda graph, inputs: 1 / 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": [10**6]}, "each of tokens must be an integer from 1 to 26214"),
        ({"seconds": 3600}, "at most 60"),
        ({"device": "abacus"}, "device must be one of"),
        ({"model": "flux"}, "--heads"),
        ({"model": Spec.by_head(32, "thw"), "heads": (4, 2)}, "to fit 'thw'"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        mrope.bench(**{"model": "qwen3-vl", **arguments})
