"""A fast path bypasses nobody's hook or wrapper, and `describe` says which paths are on."""

import functools

import pytest
import torch

import mrope
from examples import tiny
from tests.integrations.conversations import DISTINCT
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    assert_same,
    count_calls,
    mixed_batch,
    on_variant,
    patched,
    stock,
)

PATHS = {
    "text attention",
    "vision attention",
    "qk norm",
    "packed attention",
    "dropped padding",
    "shared prefixes",
    "equal frames",
    "prefill in pieces",
}
both_orders = pytest.mark.parametrize("patch_first", [True, False])

pytestmark = pytest.mark.usefixtures("no_grad")


def is_on(model, name):
    path = mrope.describe(model).fast_paths[name]
    assert path.on == (path.reason == "")
    assert path.reason in str(mrope.describe(model))
    return path.on


def attention_of(model, part):
    return model.get_decoder().layers[-1].self_attn if part == "text" else model.model.visual.blocks[0].attn


def test_every_fast_path_is_on_by_default():
    model = patched()
    assert mrope.describe(model).scheme == mrope.load(stock().config)
    assert {name for name in mrope.describe(model).fast_paths if is_on(model, name)} == PATHS
    assert mrope.describe(mrope.patch(model, "hope")).scheme == mrope.load(stock().config).variant("hope")


@both_orders
@pytest.mark.parametrize(
    ("family", "part"),
    [
        *((family, "text") for family in ("llama", "qwen3", *tiny.VISION_FAMILIES, "qwen3_5")),
        *((family, "vision") for family in tiny.VISION_FAMILIES),
    ],
)
def test_a_wrapper_on_the_attention_class_is_called(family, part, patch_first, monkeypatch):
    model, theirs = patched(family) if patch_first else stock(family), stock(family)
    kind, inputs = type(attention_of(theirs, part)), mixed_batch(model, "right")
    forward, unwrapped = kind.forward, theirs(**inputs).logits

    @functools.wraps(forward)
    def halved(*args, **kwargs):
        output = forward(*args, **kwargs)
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    monkeypatch.setattr(kind, "forward", halved)
    expected, real = theirs(**inputs).logits, inputs["attention_mask"] == 1
    assert not torch.allclose(expected, unwrapped, atol=1e-3)
    if not patch_first:
        mrope.patch(model)
    assert_same(model(**inputs).logits[real], expected[real])
    assert not is_on(model, f"{part} attention")


@pytest.mark.parametrize("variant", ["hope", "circlerope"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "glm4v"])
def test_a_wrapped_attention_stays_on_the_models_scheme(family, variant, monkeypatch):
    model, kind, calls = on_variant(variant, family), type(attention_of(stock(family), "text")), []
    inputs, forward = tiny.sample(model, 2, IMAGE, 3), kind.forward
    expected = model(**inputs).logits
    wrapper = functools.wraps(forward)(lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    monkeypatch.setattr(kind, "forward", wrapper)
    assert_same(model(**inputs).logits, expected)
    assert len(calls) == 2


@both_orders
@pytest.mark.parametrize("family", ["llama", "qwen3", *DISTINCT])
def test_a_layer_hook_prunes_tokens_with_their_cos_and_sin(family, patch_first):
    def prune(_, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        seen.append((cos, sin))
        pruned = {"position_embeddings": (cos[..., ::2, :], sin[..., ::2, :]), "position_ids": None}
        if kwargs.get("moe_mm_token_type_ids") is not None:
            pruned["moe_mm_token_type_ids"] = kwargs["moe_mm_token_type_ids"][:, ::2]
        return (args[0][:, ::2], *args[1:]), kwargs | pruned

    def logits(model):
        parts = (12,) if family in tiny.TEXT_FAMILIES else (2, IMAGE, 2)
        sample = tiny.sample(model, *parts)
        return model(**sample, use_cache=False).logits

    seen, model, theirs = [], patched(family) if patch_first else stock(family), stock(family)
    for each in (model, theirs):
        each.get_decoder().layers[1].register_forward_pre_hook(prune, with_kwargs=True)
    assert_same(logits(mrope.patch(model)), logits(theirs))
    if seen[1][0].dim() == 3:  # Older releases hand some families a table for each axis.
        assert_same(seen[0], seen[1])


@both_orders
@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl"])
@pytest.mark.parametrize("hooks", ["device_map", "offload"])
def test_the_norm_is_fused_under_accelerates_hooks_where_that_is_safe(family, hooks, patch_first):
    accelerate = pytest.importorskip("accelerate")
    model, theirs = patched(family) if patch_first else stock(family), stock(family)
    inputs, norm = mixed_batch(model, "right"), type(attention_of(theirs, "text").q_norm)
    if hooks == "offload":
        accelerate.cpu_offload(model, torch.device(DEVICE))
    else:
        accelerate.dispatch_model(model, {"": 0 if DEVICE == "cuda" else "cpu"}, force_hooks=True)
    assert hasattr(attention_of(model, "text").q_norm, "_hf_hook")
    mrope.patch(model)
    real = inputs["attention_mask"] == 1
    assert_same(model(**inputs).logits[real], theirs(**inputs).logits[real])

    ours, stock_calls = (count_calls(norm.forward, functools.partial(m, **inputs)) for m in (model, theirs))
    assert ours < stock_calls or hooks == "offload"
    assert is_on(model, "qk norm") == (ours < stock_calls)


def test_describe_follows_a_hook_on_a_norm():
    model = patched()
    with attention_of(model, "text").q_norm.register_forward_hook(lambda *_: None):
        assert not is_on(model, "qk norm")
    assert is_on(model, "qk norm")
