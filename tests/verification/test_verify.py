"""Each planted fault gets its own cause and no other, and correct code gets none."""

import math
import os
import re
import sys
from functools import partial

import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import load_file, save_file

import mrope
from mrope import Spec
from mrope.schemes.presets import PRESETS
from tests.verification.ports import CHUNKED, chunked, correct, place, port, table

DTYPES = [torch.float32, torch.bfloat16]
YARN_AMPLITUDE = 1 + 0.1 * math.log(3)


def causes(*arguments, **options):
    return [fault.cause for fault in mrope.verify(*arguments, **options).faults]


def qwen3_vl(scaling):
    return Spec.interleaved(128, (24, 20, 20), base=5e6, scaling=scaling)


def yarn_table(base):
    """Factor 3 past 256,000 steps. For base 5e6, pairs to 29 stay and those from 45 on are slowed fully."""
    start, end = (64 * math.log(256_000 / math.tau / rotations, base) for rotations in (32, 1))
    ramp = ((torch.arange(64) - math.floor(start)) / (math.ceil(end) - math.floor(start))).clamp(0, 1)
    return table(base) * (1 - ramp + ramp / 3)


YARN = qwen3_vl(mrope.YaRN(3, 256_000))
GLM = partial(port, "t" * 8 + "h" * 12 + "w" * 12, 1e4, adjacent=True)
QWEN3_5 = partial(port, "thw" * 10 + "th", 1e7)


def without(*pairs, base=5e6):
    return table(base).index_fill(0, torch.tensor(pairs), 0)


def only(*rows):
    return lambda ids: ids * torch.tensor(rows)[:, None, None]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.float64])
@pytest.mark.parametrize(
    ("model", "fn"),
    [
        ("qwen3-vl", correct),
        ("qwen3-vl", port(dtype=torch.bfloat16)),
        ("qwen2.5-vl", port(CHUNKED, 1e6)),
        ("qwen3.5", QWEN3_5()),
        ("glm-4.1v", GLM()),
        ("llama-2", port("t" * 64, 1e4)),
        (
            "llama-2",
            port("t" * 64, frequencies=torch.full((64,), 1e4 ** (-1 / 64)).cumprod(0) * 1e4 ** (1 / 64)),
        ),
        (YARN, port(frequencies=yarn_table(5e6), amplitude=YARN_AMPLITUDE)),
        (Spec.pattern(16, "hwhwhw--", pairing="adjacent"), port("hwhwhw", 1000, adjacent=True)),
    ],
)
def test_correct_code_passes(model, fn, dtype):
    assert mrope.verify(model, fn, dtype=dtype).faults == []


@pytest.mark.parametrize("max_position", [255, 1000, 2**20, 2**24 - 1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_fp32_angles_pass_at_any_reach(max_position, dtype):
    assert causes("qwen3-vl", correct, max_position=max_position, dtype=dtype) == []


FAULTS = [
    (
        "qwen3-vl",
        port("t" * 24 + "h" * 20 + "w" * 20),
        "allocation",
        "chunked where.* interleaved; 43 of 64",
    ),
    ("qwen2.5-vl", port(base=1e6), "allocation", "interleaved where the model is chunked"),
    ("qwen2.5-vl", port(CHUNKED[16:] + CHUNKED[:16], 1e6), "allocation", "sections are right"),
    (
        "qwen2.5-vl",
        port("t" * 24 + "h" * 20 + "w" * 20, 1e6),
        "sections",
        r"\(24, 20, 20\), not \(16, 24, 24\)",
    ),
    (
        "qwen3-vl",
        port(on_ids=lambda ids: ids[[0, 2, 1]]),
        "axes_swapped",
        "w in place of h and h in place of w",
    ),
    ("qwen3-vl", port(on_ids=lambda ids: ids[[0, 0, 0]]), "axis_dropped", "h and w can change"),
    ("qwen3-vl", port(on_ids=lambda ids: ids[[0, 1, 1]]), "axis_dropped", ": w can change"),
    ("qwen3-vl", port(on_ids=only(0, 1, 1)), "axis_dropped", ": t can change"),
    ("glm-4.1v", GLM(on_ids=only(1, 1, 0)), "axis_dropped", ": w can change"),
    ("qwen3-vl", port(adjacent=True), "pairing", r"channel 1 \(adjacent\).*channel 64 \(half\)"),
    ("glm-4.1v", GLM(adjacent=False), "pairing", r"channel 32 \(half\)"),
    ("qwen3.5", port("thw" * 10 + "t" * 98, 1e7), "width", "256 channels rotate, not 64"),
    ("qwen3-vl", port(base=5e5), "base", "500,000, not 5,000,000"),
    ("qwen3-vl", port(base=5.2e6), "base", "5,200,000, not 5,000,000"),
    ("qwen3.5", QWEN3_5(frequencies=table(1e7, 128)[:32]), "base", "56.2, not 10,000,000"),
    (YARN, port(frequencies=yarn_table(1e6), amplitude=YARN_AMPLITUDE), "base", "1,000,000, not 5,000,000"),
    (YARN, port(), "scaling_ignored amplitude", "unscaled frequencies of base 5,000,000"),
    (YARN, port(frequencies=yarn_table(5e6)), "amplitude", "by 1, not by 1.1099"),
    (qwen3_vl(mrope.Linear(4)), port(), "scaling_ignored", "base 5,000,000"),
    (qwen3_vl(mrope.Linear(4)), port(base=1e4), "scaling_ignored base", "base 10,000"),
    (qwen3_vl(mrope.Llama3(8, 8192)), port(), "scaling_ignored", "base 5,000,000"),
    (qwen3_vl(mrope.Dynamic(2, 65_536)), port(), "scaling_ignored", "past 65,536 steps"),
    (qwen3_vl(mrope.LongRoPE([1] * 64, [2] * 64, 4096)), port(), "scaling_ignored", "past 4,096 steps"),
    ("qwen3-vl", port(frequencies=yarn_table(5e6)), "frequencies", "34 of 64 pairs: the first is pair 30"),
    ("qwen3-vl", port(frequencies=table(5e6).bfloat16()), "rounded_frequencies", "rounded to bf16"),
    ("qwen3-vl", port(frequencies=table(5e6).half()), "rounded_frequencies", "rounded to fp16"),
    ("qwen3-vl", port(frequencies=table(1e6).bfloat16()), "base rounded_frequencies", "1,000,000, not"),
    ("qwen3-vl", port(on_ids=lambda ids: ids.bfloat16()), "precision", r"from position [2-9]\d\d on"),
    ("qwen3-vl", port(on_ids=lambda ids: ids.half()), "precision", r"from position [2-4],\d\d\d on"),
    ("qwen3-vl", port(on_ids=lambda ids: ids.clamp(max=8191)), "precision", r"from position [89],\d\d\d on"),
    ("qwen3-vl", port(on_angles=torch.Tensor.bfloat16), "rounded_frequencies precision", "or the angles"),
    (
        "qwen3-vl",
        port(frequencies=without(61, 62)),
        "unrotated_pairs",
        "^pairs 61 and 62 never rotate.* of t$",
    ),
    ("qwen3-vl", port(frequencies=without(1)), "unrotated_pairs", "^pair 1 never rotates.* of h$"),
    ("qwen3-vl", port(frequencies=without(*range(50, 64))), "unrotated_pairs", "56, 57 and 6 more never"),
    ("qwen3-vl", port(frequencies=without(61, base=1e6)), "unrotated_pairs base", "pair 61"),
    ("glm-4.1v", GLM(frequencies=table(1e4, 32) * (torch.arange(32) < 31)), "unrotated_pairs", "pair 31"),
    ("qwen3-vl", port(frequencies=-table(5e6)), "direction", "wrong way"),
    ("qwen3-vl", port(CHUNKED, 1e4, adjacent=True), "pairing allocation base", "wrong pairing"),
    ("qwen3-vl", lambda x, ids: x, "not_a_rotation", "no channel rotates"),
    (
        "flux",
        port("t" * 8 + "h" * 28 + "w" * 28, 1e4, adjacent=True),
        "frequencies",
        "its own table",
    ),
    (Spec.by_head(128, "th", base=5e6), correct, "allocation", "interleaved where the model is by head"),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("model", "fn", "expected", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_planted_fault_is_named(model, fn, expected, message, dtype):
    report = mrope.verify(model, fn, dtype=dtype)
    assert [fault.cause for fault in report.faults] == expected.split()
    assert re.search(message, report.faults[0].message)
    assert not report


def test_the_vision_tower():
    tower = partial(port, "h" * 18 + "w" * 18)
    assert causes("qwen3-vl", tower(frequencies=table(1e4, 18).tile(2)), vision=True) == []
    assert causes("qwen3-vl", tower(frequencies=table(100, 18).tile(2)), vision=True) == ["base"]


def own_rotation(spec):
    return lambda x, ids: mrope.Rope(spec)(x, x, ids)[0]


@pytest.mark.parametrize(
    "model",
    [
        *PRESETS,
        Spec.by_head(32, "tthhww-"),
        Spec.by_head(32, "tt"),
        Spec.shared(48),
        qwen3_vl(mrope.Dynamic(2, 4096)),
        Spec.plain(2),
    ],
    ids=str,
)
def test_our_own_kernels_pass(model):
    spec = model if isinstance(model, Spec) else mrope.load(model).text
    assert causes(model, own_rotation(spec)) == []
    if not spec.stretch:  # One call shows the frequencies of one length.
        found = mrope.identify(own_rotation(spec), spec.head_dim, heads=len(spec.head_axes) or 2)
        # Heads that all read one axis can't be told from pairs that do.
        assert (Spec.plain(32) if spec.head_axes == "tt" else spec).differences(found) == []
        assert found.origin.base == spec.origin.base


def test_heads_given_to_the_wrong_axes():
    report = mrope.verify(Spec.by_head(32, "tthhww"), own_rotation(Spec.by_head(32, "thhhww")))
    assert [fault.cause for fault in report.faults] == ["sections"]
    assert "thhhww, not tthhww" in report.faults[0].message


def onnx_rotation(sections, base, interleaved):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no wheels for the newest Python")
    angles = torch.arange(32_768)[:, None] * table(base)
    caches = [numpy_helper.from_array(getattr(angles, name)().numpy(), name) for name in ("cos", "sin")]
    settings = {"num_heads": 2, "mrope_section": sections, "mrope_layout": int(interleaved)}
    node = helper.make_node(
        "MRotaryEmbedding", ["x", "ids", "cos", "sin"], ["y"], domain="com.microsoft", **settings
    )
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, None)
    graph = helper.make_graph([node], "rotate", [x, ids], [y], caches)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("com.microsoft", 1)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda x, ids: session.run(None, {"x": x.flatten(2).numpy(), "ids": ids.numpy()})[0].reshape(
        x.shape
    )


def test_onnx_runtime_passes_when_it_is_set_up_right():
    assert causes("qwen3-vl", onnx_rotation([24, 20, 20], 5e6, interleaved=True)) == []
    assert causes("qwen2.5-vl", onnx_rotation([16, 24, 24], 1e6, interleaved=False)) == []
    assert causes("qwen3-vl", onnx_rotation([24, 20, 20], 5e6, interleaved=False)) == ["allocation"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"positions": lambda batch: batch["input_ids"]}, r"ids of shape \[3, 1, 25\]; got \[1, 25\]"),
        ({"positions": lambda batch: batch["pixels"]}, "KeyError"),
        ({"positions": lambda batch: sys.exit(0)}, "SystemExit"),
        ({"fn": lambda x, ids: sys.exit(0)}, "SystemExit"),
        ({"positions": place, "vision": True}, "not for the vision tower"),
        ({"model": Spec.by_head(128, "thw"), "fn": correct, "heads": 2}, "heads must be 3"),
        ({"model": "llama-2", "vision": True}, "no vision tower"),
        ({"model": Spec.pattern(2, "-"), "fn": correct}, "no rotation to check"),
        ({"fn": correct, "device": "abacus"}, "device must be one that torch can use"),
        ({"model": "flux"}, "no class in transformers"),
        ({"model": {"model_type": "llama", "mrope_scheme": mrope.load("flux").to_dict()}}, "own scheme"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        mrope.verify(**{"model": "qwen2.5-vl", **arguments})


@pytest.fixture
def files(tmp_path):
    probe, outputs = tmp_path / "probe.safetensors", tmp_path / "outputs.safetensors"
    mrope.write_probe("qwen3-vl", probe, heads=3, max_position=5000)
    return probe, outputs


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("fn", "expected"), [(correct, []), (chunked, ["allocation"])])
def test_outputs_that_come_back_in_a_file(files, fn, expected, dtype):
    given = load_file(files[0])
    assert given["x"].shape[2:] == (3, 128)
    assert given["ids"].max() == 5000
    save_file({"y": fn(given["x"].to(dtype), given["ids"])}, files[1])
    assert [fault.cause for fault in mrope.verify_outputs("qwen3-vl", *files).faults] == expected


def test_wrong_files_are_refused(files):
    probe, outputs = files
    given = load_file(probe)

    def refused(message, model="qwen3-vl"):
        with pytest.raises(ValueError, match=message):
            mrope.verify_outputs(model, probe, outputs)

    refused("the outputs must be a file that exists")
    outputs.write_bytes(probe.read_bytes()[:-9])
    refused("cannot be read as safetensors")
    os.truncate(outputs, 2**29)
    refused("at most 256 MiB")
    save_file({"out": given["x"]}, outputs)
    refused(r"a tensor named 'y'; got \['out'\]")
    save_file({"y": given["x"][0]}, outputs)
    refused("in the shape of x")
    refused("for heads of 256 channels", "qwen3.5")
    save_file({"x": given["x"] + 1, "ids": given["ids"].clone()}, probe)
    refused("changed after it was written")


def test_a_probe_never_replaces_a_file_unasked(tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(b"weights")
    with pytest.raises(ValueError, match="exists"):
        mrope.write_probe("qwen3-vl", weights)
    assert weights.read_bytes() == b"weights"
    mrope.write_probe("qwen3-vl", weights, overwrite=True)
    assert set(load_file(weights)) == {"x", "ids"}
    assert list(tmp_path.iterdir()) == [weights]
