"""The model's own attention on our angles, wherever ours may not or need not stand in."""

import sys

import pytest
import torch
import transformers

import mrope
from examples import tiny
from mrope.rotary import kernels
from tests.integrations.models import (
    IMAGE,
    assert_same,
    assert_same_generation,
    generate,
    gradients,
    labelled,
    mixed_batch,
    on_variant,
    patched,
    stock,
    structure,
)


@pytest.fixture
def without_kernels(monkeypatch):
    """As on a T4, a V100, Windows or MPS."""
    monkeypatch.setattr(kernels, "select", lambda device, dtype: None)


def allocated_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "ernie4_5_vl_moe"])
def test_without_a_kernel_the_stock_attention_runs(family):
    theirs, ours = stock(family), patched(family)
    inputs = tiny.sample(theirs, *((9,) if family == "llama" else (2, IMAGE, 3)))
    assert "no kernel" in mrope.describe(ours).fast_paths["text attention"].reason
    assert_same(gradients(ours, labelled(inputs)), gradients(theirs, labelled(inputs)))
    assert_same_generation(generate(ours, inputs), generate(theirs, inputs))


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_without_a_kernel_a_prefill_allocates_no_more_than_stock(dtype):
    theirs = tiny.model("qwen3_vl", head_dim=128).to(dtype)
    ours, inputs = mrope.patch(tiny.twin(theirs)), tiny.sample(theirs, 200, (1, 16, 24), 200)
    ours(**inputs)
    assert allocated_bytes(lambda: ours(**inputs)) <= allocated_bytes(lambda: theirs(**inputs))


@pytest.mark.usefixtures("without_kernels")
def test_without_a_kernel_packed_samples_stay_apart():
    model = on_variant("circlerope")
    samples = [tiny.sample(model, 2, IMAGE, 3), tiny.sample(model, 7)]
    expected = torch.cat([model(**sample).logits for sample in samples], dim=1)
    assert_same(model(**mrope.PackingCollator(model.config)(samples)).logits, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", ["in place", "swapped"])
def test_a_hook_that_edits_cos_and_sin_is_obeyed(mode, change):
    def edit(_, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        if change == "in place":
            sin[:, ::2] = 0
            return None
        return args, kwargs | {"position_embeddings": (sin, cos)}

    def logits(model):
        model.get_decoder().layers[1].register_forward_pre_hook(edit, with_kwargs=True)
        with mode():
            return model(**mixed_batch(model)).logits

    assert_same(logits(patched()), logits(stock()))


def test_attention_code_that_we_do_not_know_is_left_to_run(monkeypatch):
    model = stock("llama")
    kind = type(model.model.layers[0].self_attn)
    modeling, inputs = vars(sys.modules[kind.__module__]), mixed_batch(model)
    monkeypatch.setitem(modeling, "earlier_forward", kind.forward)
    # A later release, whose attention has a step more.
    source = "lambda self, **kwargs: (earlier_forward(self, **kwargs)[0].tanh(), None)"
    monkeypatch.setattr(kind, "forward", eval(source, modeling))
    expected = model(**inputs).logits
    assert_same(mrope.patch(model)(**inputs).logits, expected)
    assert "tanh" in mrope.describe(model).fast_paths["text attention"].reason


@pytest.mark.parametrize(
    "method",
    [
        "_prepare_position_ids_for_generation",
        "_update_model_kwargs_for_generation",
        "_expand_inputs_for_generation",
        "_get_candidate_generator",
        "_validate_model_kwargs",
        "get_rope_index",
        "permute_input_for_window_attn",
    ],
)
def test_a_method_that_transformers_has_renamed_is_noticed(method, monkeypatch):
    model = stock("qwen2_5_vl")
    owners = {kind for module in model.modules() for kind in type(module).__mro__ if method in vars(kind)}
    for kind in owners:
        monkeypatch.delattr(kind, method)
    before = structure(model)
    with pytest.raises(ValueError, match=f"must have the method {method}"):
        mrope.patch(model)
    assert structure(model) == before


def test_a_scheme_that_needs_our_attention_is_refused_where_that_cannot_run(monkeypatch):
    model = stock(num_key_value_heads=4)
    scheme = mrope.load(model.config).variant("mhrope", kv_heads=4)
    inputs, kind = mixed_batch(model), type(model.get_decoder().layers[0].self_attn)
    mrope.patch(model, scheme)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: forward(*args, **kwargs))
    with pytest.raises(ValueError, match="needs mrope's attention"):
        model(**inputs)
    with pytest.raises(ValueError, match="give no heads to an axis"):
        mrope.patch(stock(num_key_value_heads=4), scheme)


def test_a_model_built_from_the_class_of_a_patched_one_is_stock():
    model = patched()
    built = type(model)(model.config)
    assert type(built) is transformers.Qwen3VLForConditionalGeneration
    assert not mrope.describe(built).patched
