"""`Rope` under torch.compile, export and other tracers."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mrope import QKNorm, Rope, Spec, YaRN
from mrope.rotary import kernels, operators
from mrope.rotary.kernels import angles
from mrope.rotary.kernels.contract import Options
from mrope.spec import Dynamic
from tests.rotary.oracle import SMALL, assert_rounded_once, check_both_passes, exact_pair, make, make_norm

rope = Rope(SMALL)
EXPORTED = Spec.interleaved(24, (4, 2, 2), rotary_dim=16, pairing="adjacent", scaling=YaRN(4, 100))


class Layer(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.rope = Rope(spec)
        self.weights = torch.nn.ParameterList(make_norm(spec)[:2])

    def forward(self, q, k, ids):
        return self.rope(q, k, self.rope.table(ids), QKNorm(*self.weights))

    def check(self, traced, length):
        q, k, ids = make(self.rope.spec, tokens=(2, length))
        ids = ids * 5000
        assert_rounded_once(traced(q, k, ids), exact_pair(self.rope.spec, q, k, ids, QKNorm(*self.weights)))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def export(layer, strict=False):
    seq = torch.export.Dim("seq")
    return torch.export.export(
        layer, make(layer.rope.spec), dynamic_shapes=({1: seq}, {1: seq}, {2: seq}), strict=strict
    )


@pytest.mark.parametrize("normed", [False, True])
def test_one_graph_serves_every_length(real_device, normed):
    compiled = torch.compile(rope, fullgraph=True, dynamic=True)
    norm = make_norm(SMALL, real_device) if normed else None
    check_both_passes(compiled, SMALL, *make(SMALL, real_device, tokens=(3, 7)), norm)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 33, 300):
            check_both_passes(compiled, SMALL, *make(SMALL, real_device, tokens=(3, length)), norm)


@pytest.mark.parametrize(("length", "dynamic", "opaque"), [(1, False, 0), (12_000, False, 2), (5, True, 2)])
def test_small_fixed_sizes_are_left_to_the_compiler(real_device, length, dynamic, opaque):
    graphs = []
    compiled = torch.compile(rope, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=dynamic)
    inputs = make(SMALL, real_device, torch.bfloat16, tokens=(2, length))
    check_both_passes(compiled, SMALL, *inputs, make_norm(SMALL, real_device))
    (graph,) = graphs
    ours = [node for node in graph.graph.nodes if getattr(node.target, "namespace", "") == "mrope"]
    assert len(ours) == opaque


@pytest.mark.parametrize("float64", [True, False], ids=["with float64", "without"])
def test_a_device_without_a_kernel_compiles_to_standard_operators(monkeypatch, fresh_plans, float64):
    monkeypatch.setattr(kernels, "select", lambda device, dtype: None)
    monkeypatch.setattr(angles, "WITHOUT_FLOAT64", () if float64 else ("cpu",))
    graphs = []
    compiled = torch.compile(
        rope, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    check_both_passes(compiled, SMALL, *make(SMALL), make_norm(SMALL))
    assert [node for node in graphs[0].graph.nodes if getattr(node.target, "namespace", "") == "mrope"] == []


@pytest.mark.parametrize(("base", "rows"), [(101, 2), (102, 3)])
def test_a_compiled_table_keeps_no_tensor_from_its_first_run(real_device, base, rows):
    """Inductor warms a CUDA graph up in a memory pool of its own, and refuses to leave a stranger there."""
    kept = []

    def backend(graph, _):
        def run(*inputs):
            before = angles.kept_constants.cache_info().currsize
            outputs = graph(*inputs)
            kept.append(angles.kept_constants.cache_info().currsize - before)
            return outputs

        return run

    unused = Rope(Spec.axial(16, base=base))
    ids = torch.randint(100, (rows, 1, 40), device=real_device)
    table = torch.compile(unused.table, backend=backend, fullgraph=True, dynamic=True)(ids)
    assert kept == [0]
    assert torch.equal(table.values, unused.table(ids).values)


def test_a_compiled_small_table_is_exact_at_far_positions(real_device):
    q, k, ids = make(SMALL, real_device, tokens=(2, 1))
    check_both_passes(
        torch.compile(rope, fullgraph=True), SMALL, q, k, ids + 2**24 - 4000, make_norm(SMALL, real_device)
    )


def test_whole_heads_and_a_stretch_compile_and_export(real_device):
    spec = Spec.by_head(16, "hw", scaling=Dynamic(2, 100))
    compiled = torch.compile(Rope(spec), fullgraph=True, dynamic=True)
    check_both_passes(compiled, spec, *make(spec, real_device), make_norm(spec, real_device))
    layer = Layer(spec)
    layer.check(export(layer).module(), 9)


@pytest.mark.parametrize("length", [1, 200])
def test_compiled_in_place_and_shift(real_device, length):
    def step(qk, table, offset):
        _, k = rope(qk[:, :, :4], qk[:, :, 4:], table, inplace=True)
        return rope.shift(k, offset)

    q, k, ids = make(SMALL, real_device, tokens=(2, length))
    qk = torch.cat((q, k), dim=2)
    unrotated = torch.compile(step, fullgraph=True)(qk, rope.table(ids), -ids)
    assert_rounded_once(
        [*qk.split((4, 2), dim=2), unrotated], [*exact_pair(SMALL, q, k, ids), k.cpu().double()]
    )


@pytest.mark.parametrize("work", ["rotate", "norm + rotate", "norm backward"])
@pytest.mark.parametrize("channels_apart", [False, True])
def test_opcheck(real_device, work, channels_apart):
    q, k, ids = make(SMALL, real_device)
    if channels_apart:
        q = q.mT.contiguous().mT
    weights = make_norm(SMALL, real_device)[:2]
    for x in (q, k, *weights):
        x.requires_grad_(work != "norm backward")
    operator, last = {
        "rotate": (torch.ops.mrope.rotate, (None, None)),
        "norm + rotate": (torch.ops.mrope.rotate, weights),
        "norm backward": (
            torch.ops.mrope.norm_backward,
            (*weights, torch.randn_like(q), torch.randn_like(k)),
        ),
    }[work]
    options = Options(16, False, "", False, eps=1e-6)
    report = torch.library.opcheck(operator.default, (q, k, rope.table(ids).values, *last, *options))
    assert set(report.values()) == {"SUCCESS"}


def test_opcheck_of_the_table(real_device):
    ids = make(SMALL, real_device)[2]
    report = torch.library.opcheck(torch.ops.mrope.tabulate.default, (ids, rope.table(ids).angles))
    assert set(report.values()) == {"SUCCESS"}


def test_eager_calls_bypass_the_operators(real_device, monkeypatch):
    for name in ("run", "tabulate"):
        monkeypatch.delattr(operators, name)
    check_both_passes(rope, SMALL, *make(SMALL, real_device), make_norm(SMALL, real_device))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_standard_operators(strict):
    layer = Layer(EXPORTED)
    program = export(layer, strict).run_decompositions()
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    layer.check(program.module(), 9)


def test_onnx_runtime_gives_the_same_numbers():
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no wheels for the newest Python")
    layer = Layer(EXPORTED).eval()
    model = torch.onnx.export(export(layer), verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(q, k, ids):
        return map(torch.from_numpy, session.run(None, {"q": q.numpy(), "k": k.numpy(), "ids": ids.numpy()}))

    layer.check(run, 9)


def test_make_fx_records_the_rotation():
    layer = Layer(SMALL)
    layer.check(make_fx(layer)(*make(SMALL)), 5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracer")
def test_jit_trace_records_the_rotation():
    layer = Layer(SMALL)
    layer.check(torch.jit.trace(layer, make(SMALL)), 5)
