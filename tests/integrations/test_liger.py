"""Beside Liger's patch, in both orders. Without a GPU its kernels run under Triton's interpreter."""

import sys

import pytest
import transformers

import mrope
from examples import tiny
from tests.integrations.models import DEVICE, IMAGE, assert_same, gradients, labelled

liger = pytest.importorskip("liger_kernel.transformers")
tl = pytest.importorskip("triton.language")
SMALL = {"num_hidden_layers": 1, "vision": {"depth": 1}}  # The interpreter is slow.


@pytest.fixture
def apply_liger(monkeypatch):
    """Liger changes a family's module and its classes for the whole process, so they are put back."""
    if DEVICE == "cpu":  # The interpreter has no libdevice.
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: 1 / tl.sqrt(x))

    def apply(model, family, to_instance):
        kind = getattr(transformers, type(model).__name__)
        modeling = sys.modules[kind.__module__]
        for name, value in list(vars(modeling).items()):
            monkeypatch.setattr(modeling, name, value)
        monkeypatch.setattr(kind, "forward", kind.forward)
        swiglu = DEVICE == "cuda"  # That kernel fails under the interpreter.
        getattr(liger, f"apply_liger_kernel_to_{family}")(model=model if to_instance else None, swiglu=swiglu)

    return apply


def small(family):
    return tiny.model(family, **SMALL).to(DEVICE).train()


@pytest.mark.parametrize(
    ("family", "variant"), [("qwen3", None), ("qwen2_5_vl", None), ("qwen3_vl", None), ("qwen3_vl", "hope")]
)
@pytest.mark.parametrize("order", ["mrope first", "Liger first", "Liger before the model is built"])
def test_loss_and_gradients_are_those_without_liger(family, variant, order, apply_liger):
    def patch(model):
        return mrope.patch(model, variant and mrope.load(model.config).variant(variant))

    plain = patch(small(family)) if variant else small(family)
    scripts = [(5,), (3,)] if family in tiny.TEXT_FAMILIES else [(1, IMAGE, 2), (3,)]
    samples = [labelled(tiny.sample(plain, *parts, seed=seed)) for seed, parts in enumerate(scripts)]
    expected, model = gradients(plain, tiny.batch(samples, "right")), small(family)

    if order == "mrope first":
        apply_liger(patch(model), family, to_instance=True)
    elif order == "Liger first":
        apply_liger(model, family, to_instance=True)
        patch(model)
    else:
        apply_liger(model, family, to_instance=False)
        model = patch(small(family))
        model.load_state_dict(plain.state_dict())

    for batch in (tiny.batch(samples, "right"), mrope.PackingCollator(model.config)(samples)):
        assert_same(gradients(model, batch), expected)
    assert model(**samples[1]).logits is None  # Liger's fused loss still runs.
