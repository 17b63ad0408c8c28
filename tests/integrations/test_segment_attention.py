"""Attention over segments equals masked attention in float64, holds no mask, and compiles once."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mrope
from examples import tiny
from mrope.integrations.hf import segment_attention
from mrope.integrations.hf.segment_attention import Options, attend
from mrope.integrations.hf.segments import Segments, Shared
from mrope.rotary import internals
from tests.integrations.conversations import turn
from tests.integrations.groups import count_distinct, training_batch, tree
from tests.integrations.models import DEVICE, assert_same, gradients, patched, stock

LENGTHS, KEY_LENGTHS = (11, 4, 4, 1, 9, 5), (11, 13, 13, 7, 10, 5)


@pytest.fixture(autouse=True)
def _fresh_graphs():
    torch.compiler.reset()


def segments_and_inputs():
    own, keys = Segments.of(LENGTHS), Segments.of(KEY_LENGTHS)
    segments = Segments(own.lengths, own.sample_ids, shared=Shared(keys.lengths, keys.sample_ids, None))
    shapes = [(sum(LENGTHS), 4, 8), (sum(KEY_LENGTHS), 2, 8), (sum(KEY_LENGTHS), 2, 8)]
    torch.manual_seed(0)
    return segments, [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def masked_attention(q, k, v, window):
    blocks = [
        torch.ones(n, m).tril(m - n).triu(m - n + 1 - (window or m))
        for n, m in zip(LENGTHS, KEY_LENGTHS, strict=True)
    ]
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * 0.3 + torch.block_diag(*blocks).log().to(DEVICE)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).float()


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize(
    "way", ["eager", "in blocks", "as on a GPU", "compiled", "compiled without private names"]
)
def test_outputs_and_gradients(way, window, monkeypatch):
    if way == "in blocks":
        monkeypatch.setattr(segment_attention, "_BLOCK", 3)
    if way == "as on a GPU":
        monkeypatch.setattr(segment_attention, "_has_causal_kernel", lambda q: True)
        monkeypatch.setattr(segment_attention, "_takes_grouped_heads", lambda *inputs: False)
    monkeypatch.setattr(internals, "HAS_AUTOGRAD_IN_OPERATORS", "private" not in way)
    run = (
        torch.compile(attend, backend="aot_eager", fullgraph=way == "compiled")
        if "compiled" in way
        else attend
    )
    segments, qkv = segments_and_inputs()
    outputs = run(*qkv, segments, Options(0.3, 0.0, window), None), masked_attention(*qkv, window)
    upstream = torch.randn_like(outputs[0])
    assert_same(*((y, torch.autograd.grad(y, qkv, upstream)) for y in outputs))


def test_both_compiled_passes_drop_the_same_weights():
    segments, (q, k, v) = segments_and_inputs()
    run = torch.compile(attend, backend="aot_eager", fullgraph=True)
    output, other = (run(q, k, v, segments, Options(0.3, 0.5, None), None) for _ in range(2))
    upstream = torch.randn_like(output)
    # The output is linear in v, so these two sums are equal only under one draw.
    assert_same((torch.autograd.grad(output, v, upstream)[0] * v).sum(), (output * upstream).sum())
    assert not torch.allclose(output, other)


class Largest(TorchDispatchMode):
    """The most elements that the memory behind any result holds."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor):
                self.elements = max(self.elements, x.untyped_storage().nbytes() // x.itemsize)
        return result


@pytest.mark.skipif(DEVICE != "cpu", reason="under a dispatch mode, a GPU takes a mask")
@pytest.mark.parametrize("batch", ["shared", "packed"])
@pytest.mark.parametrize("window", [None, 64])
def test_no_tensor_grows_with_the_square_of_the_tokens(batch, window):
    model = patched("qwen3", use_sliding_window=bool(window), sliding_window=window, max_window_layers=0)
    if batch == "shared":
        inputs = training_batch(model, [turn(model, 500) + turn(model, 500, seed=seed) for seed in (1, 2)])
    else:
        inputs = mrope.PackingCollator(model.config)([tiny.sample(model, n) for n in (1000, 400, 600)])
    with Largest() as largest:
        model(**inputs).loss.backward()
    assert largest.elements <= 2000 * model.config.vocab_size  # The logits.


def recording(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_compiled_layer_needs_one_graph_for_any_tree():
    model, theirs = patched().train(), stock().train()
    model.get_decoder().layers[0].compile(backend="aot_eager", dynamic=True, fullgraph=True)
    for count in (7, 4, 2):
        rows = tree(model)[:count]
        inputs = training_batch(model, rows)
        assert_same(gradients(model, inputs), gradients(theirs, inputs))
        assert mrope.describe(model).latest_call.startswith(f"computed {count_distinct(rows)} of")


def test_a_compiled_model_shares_a_prompt_with_pictures_and_sees_its_labels():
    small = {"num_hidden_layers": 1, "vision": {"depth": 1}}
    theirs = tiny.model("qwen3_vl", **small).to(DEVICE).train()
    model = mrope.patch(copy.deepcopy(theirs))
    rows, compiled = tree(model), torch.compile(model, backend="eager")
    inputs = training_batch(model, rows)
    assert_same(*(list(gradients(each, inputs).values()) for each in (compiled, theirs)))
    assert mrope.describe(model).latest_call.startswith(f"computed {count_distinct(rows)} of")
    inputs["labels"] = inputs["input_ids"]
    assert_same(compiled(**inputs).loss, theirs(**inputs).loss)


def test_a_model_that_is_compiled_whole_trains_on_a_padded_batch_of_text():
    model, theirs = patched("qwen3").train(), stock("qwen3").train()
    inputs = training_batch(model, tree(model))
    assert_same(torch.compile(model, backend="eager", fullgraph=True)(**inputs).loss, theirs(**inputs).loss)


@pytest.mark.parametrize("bounds", ["collator", "position_ids"])
def test_a_compiled_packed_row_builds_no_mask(bounds):
    model, graphs = patched("qwen3").train(), []
    samples = [tiny.sample(model, length, seed=length) for length in (9, 3, 25)]
    inputs = mrope.PackingCollator(model.config)(samples)
    expected = gradients(stock("qwen3").train(), inputs)
    if bounds == "position_ids":
        inputs = {key: inputs[key] for key in ("input_ids", "labels", "position_ids", "use_cache")}
    compiled = torch.compile(model, backend=recording(graphs), fullgraph=True)
    assert_same(list(gradients(compiled, inputs).values()), list(expected.values()))
    values = [node.meta.get("example_value") for node in graphs[0].graph.nodes]
    assert max(x.shape.count(37) for x in values if isinstance(x, torch.Tensor)) == 1
