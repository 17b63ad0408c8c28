"""The reference on devices without a kernel: what it allocates and uploads, and angles without float64."""

from collections import Counter

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

from mrope import QKNorm, Rope, Spec, YaRN
from mrope.rotary.kernels import angles
from mrope.spec import Dynamic
from tests.rotary.oracle import QWEN3_VL, SMALL, assert_rounded_once, exact, exact_pair, make

pytestmark = pytest.mark.parametrize("device", ["reference"], indirect=True)


class Watch(TorchFunctionMode):
    """Notes each torch function that is called, and the tensor that it returns."""

    def __enter__(self):
        self.calls = []
        return super().__enter__()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.calls.append((function, result))
        return result


def allocated(work):
    """Bytes in all, and at the peak, less the copies in which a CPU converts dtypes. A GPU makes none."""
    work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = run.profiler.kineto_results.events()
    arithmetic = [(e.start_ns(), e.end_ns()) for e in events if e.name() in ("aten::mul", "aten::addcmul")]
    steps = Counter()
    for event in events:
        if event.name() == "[memory]":
            time = event.start_ns()
            steps[next((start for start, end in arithmetic if start <= time <= end), time)] += event.nbytes()
    sizes = [steps[time] for time in sorted(steps)]
    return sum(size for size in sizes if size > 0), torch.tensor(sizes).cumsum(0).max().item()


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "with backward"])
@pytest.mark.parametrize("normed", [False, True], ids=["bare", "normed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_allocates_no_more_than_transformers(device, dtype, normed, backward):
    q, k, ids = make(QWEN3_VL, dtype=dtype, tokens=(1, 64), heads=(32, 8))
    rope, norms = Rope(QWEN3_VL), [qwen3_vl.Qwen3VLTextRMSNorm(128).to(dtype) for _ in "qk"]
    table, weights = rope.table(ids), [norm.weight for norm in norms if normed]
    cos, sin = table.values.tile(2).to(dtype).unbind(-2)
    leaves = [x.requires_grad_(backward) for x in (q, k, *weights)]

    def ours():
        return rope(q, k, table, QKNorm(*weights) if normed else None)

    def theirs():
        given = (norms[0](q), norms[1](k)) if normed else (q, k)
        return qwen3_vl.apply_rotary_pos_emb(*given, cos, sin, unsqueeze_dim=2)

    def measure(rotate):
        return allocated(lambda: torch.autograd.grad(rotate(), leaves, (q, k)) if backward else rotate())

    torch.testing.assert_close(ours(), theirs(), rtol=0, atol=0.1 if dtype == torch.bfloat16 else 1e-5)
    (our_total, our_peak), (their_total, their_peak) = measure(ours), measure(theirs)
    assert q.nbytes < our_total <= their_total
    assert our_peak <= their_peak


@pytest.mark.parametrize("float64", [True, False], ids=["with float64", "without"])
@pytest.mark.parametrize(
    "spec", [SMALL, Spec.by_head(16, "hw"), Spec.plain(16, scaling=Dynamic(2, 9))], ids=repr
)
def test_a_second_call_uploads_nothing(device, monkeypatch, spec, float64):
    monkeypatch.setattr(angles, "WITHOUT_FLOAT64", () if float64 else ("cpu",))
    Rope(spec)(*make(spec))
    inputs = make(spec, tokens=(1, 7))
    with Watch() as watch:
        results = Rope(spec)(*inputs)
    assert_rounded_once(results, exact_pair(spec, *inputs))
    assert torch.addcmul in dict(watch.calls)
    assert torch.tensor not in dict(watch.calls)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize(
    "spec", [QWEN3_VL, Spec.plain(128, scaling=YaRN(4, 512)), Spec(4, (1, 2), (40.0, 7.0))]
)
def test_whole_positions_are_exact_without_float64(device, monkeypatch, spec, dtype):
    monkeypatch.setattr(angles, "WITHOUT_FLOAT64", ("cpu",))
    ids = ((torch.rand(3, 2000) * 2 - 1) * 2 ** torch.linspace(0, 24, 2000)).to(dtype)
    ids[:, :2] = torch.tensor([2**24, -(2**24)])
    x = torch.tensor([1.0, 0.0]).repeat_interleave(spec.head_dim // 2).expand(2000, 1, -1)
    with Watch() as watch:
        q, _ = Rope(spec)(x, x, ids)
    assert torch.float64 not in {result.dtype for _, result in watch.calls}
    assert (q - exact(spec, x, ids)).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("spec", [SMALL, Spec.plain(16, scaling=Dynamic(2, 9))], ids=repr)
def test_no_float64_is_put_on_mps(device, spec, dtype):
    with FakeTensorMode(), Watch() as watch:
        table = Rope(spec).table(torch.empty(3, 2, 5, dtype=dtype, device="mps"))
    assert table.values.device.type == "mps"
    assert torch.float64 not in {result.dtype for _, result in watch.calls if result.device.type == "mps"}
    assert any(result.is_cpu for _, result in watch.calls) == (dtype == torch.float32 or spec is not SMALL)
