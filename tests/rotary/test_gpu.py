"""The Triton kernels' machine code, which needs no GPU, and their conduct on a real one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from mrope import Rope, Spec
from mrope.rotary import kernels
from mrope.rotary.kernels.contract import Job, Options, Rotate, Strides
from tests.rotary.oracle import QWEN3_VL, assert_rounded_once, check_both_passes, exact_pair, make, make_norm

rope = Rope(QWEN3_VL)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.usefixtures("triton_installed")
@pytest.mark.parametrize("arch", [80, 90])
def test_machine_code_has_wide_accesses_and_no_spills(arch):
    from mrope.rotary.kernels.gpu import launches

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.rotary.compile_ahead", str(arch)]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))
    assert {entry["kernel"] for entry in report} == {
        "tabulate",
        "rotate",
        "rotate backward",
        "reduce_weight_grad",
    }
    # Spills go to the stack. The table's is an array that sin and cos need only for huge angles.
    assert [entry for entry in report if entry["stack_bytes"] > 32 * (entry["kernel"] == "tabulate")] == []
    registers = max(entry["registers"] for entry in report if entry["kernel"] == "rotate backward")
    assert 2**16 // (128 * registers) >= launches.BACKWARD_PROGRAMS_PER_PROCESSOR
    assert [entry for entry in report if not entry["repeats_alike"]] == []
    # Another length or batch size may specialise nothing: sizes of 1 and multiples of 16 would by default.
    assert [entry for entry in report if entry["compiles"] != 1] == []
    widths = {entry["case"]: entry["access_bits"] for entry in report if entry["kernel"] == "rotate"}
    # The second half of a 72-channel head starts 72 bytes in, off the 16-byte grid.
    assert widths.pop("vision-72") == [64, 128]
    assert widths == {case: [128] for case in widths}


@pytest.mark.usefixtures("triton_installed")
@pytest.mark.parametrize("width", [64, 72, 80, 96, 128])
def test_a_bare_rotation_fills_every_lane(width):
    from mrope.rotary.kernels.gpu import launches

    options, strides = Options(width, False, "", False), (Strides(0, 16 * width, width),) * 6
    job = Job(
        Rotate, options, None, torch.bfloat16, torch.bfloat16, False, 1, 9, (16, 16), width // 2, 0, strides
    )
    variant = launches.choose_variant(job)
    assert variant.lanes * variant.parts == width // 2


@pytest.mark.usefixtures("triton_installed", "fresh_plans")
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler"),
        subprocess.CalledProcessError(1, "gcc"),  # Python.h is missing.
        AssertionError("libcuda.so cannot found!"),
        FileNotFoundError("/sbin/ldconfig"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_triton_that_cannot_start_leaves_the_reference(monkeypatch, error):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("mrope.rotary.kernels.gpu.start_driver", Mock(side_effect=error))
    with pytest.warns(UserWarning, match="Triton could not start"):
        assert kernels._load.__wrapped__(torch.device("cuda", 0), torch.float32) is None


def training_step(q, k, ids, norm):
    leaves = [x.detach().requires_grad_() for x in (q, k, *norm[:2])]
    results = rope(*leaves[:2], ids, norm._replace(q_weight=leaves[2], k_weight=leaves[3]))
    return [x.detach() for x in (*results, *torch.autograd.grad(results, leaves, (q, k)))]


@needs_gpu
def test_one_launch_each_for_the_table_and_for_q_and_k():
    inputs = (*make(QWEN3_VL, "cuda"), make_norm(QWEN3_VL, "cuda"))
    training_step(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        training_step(*inputs)
        torch.cuda.synchronize()
    launched = [
        event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert sorted(launched) == ["reduce_weight_grad", "rotate", "rotate", "tabulate"]


@needs_gpu
def test_a_new_length_neither_compiles_nor_waits_for_the_card(monkeypatch):
    import triton

    norm = make_norm(QWEN3_VL, "cuda")
    training_step(*make(QWEN3_VL, "cuda"), norm)
    batches = [make(QWEN3_VL, "cuda", tokens=tokens) for tokens in ((1, 1), (16, 1), (1, 16), (3, 4099))]
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            training_step(*batch, norm)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


@needs_gpu
def test_a_cuda_graph_replays_on_new_values():
    """Capture runs on a side stream, so a launch on any other would be missing from the graph."""
    inputs, norm = make(QWEN3_VL, "cuda"), make_norm(QWEN3_VL, "cuda")
    training_step(*inputs, norm)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = training_step(*inputs, norm)
    for x, new in zip(inputs, make(QWEN3_VL, "cuda"), strict=True):
        x.copy_(new)
    graph.replay()
    assert_rounded_once(results[:2], exact_pair(QWEN3_VL, *inputs, norm))
    assert all(map(torch.equal, results, training_step(*inputs, norm)))


@needs_gpu
def test_a_variant_may_first_be_used_in_a_capture():
    spec = Spec.cyclic(54)
    q, k, ids = make(spec, "cuda")
    table = Rope(spec).table(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = Rope(spec)(q, k, table)
    graph.replay()
    assert_rounded_once(results, exact_pair(spec, q, k, ids))
    assert Rope(spec).kernel(q) == "triton"


@needs_gpu
def test_reduce_overhead_may_be_a_ropes_first_use():
    spec = Spec.interleaved(128, (24, 20, 20), base=103)
    compiled = torch.compile(Rope(spec), mode="reduce-overhead", fullgraph=True)
    for _ in ("warm up", "record", "replay"):
        inputs = make(spec, "cuda", tokens=(2, 1024))
        assert_rounded_once(compiled(*inputs), exact_pair(spec, *inputs))


@needs_gpu
def test_a_known_shape_at_an_unaligned_address():
    q, k, ids = make(QWEN3_VL, "cuda", torch.bfloat16)
    for skip in (0, 1, 0):
        moved = q.new_empty(q.numel() + 1)[skip : skip + q.numel()].view_as(q).copy_(q)
        assert_rounded_once(rope(moved, k, ids), exact_pair(QWEN3_VL, q, k, ids))


@needs_gpu
def test_the_last_token_of_a_4_gib_query():
    q = torch.randn(1, 524_289, 32, 128, dtype=torch.bfloat16, device="cuda")
    k, ids = q[:, :, :1], torch.randint(2**24, (3, 1, 524_289), device="cuda")
    assert_rounded_once(
        [x[:, -2:] for x in rope(q, k, ids)], exact_pair(QWEN3_VL, q[:, -2:], k[:, -2:], ids[..., -2:])
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_other_than_the_current_one():
    for _ in range(2):
        check_both_passes(rope, QWEN3_VL, *make(QWEN3_VL, "cuda:1"), make_norm(QWEN3_VL, "cuda:1"))
