"""What `patch` touches, what survives it, and what it refuses."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import mrope
from tests.integrations import models
from tests.integrations.models import (
    assert_same,
    count_calls,
    generate,
    mixed_batch,
    patched,
    stock,
    structure,
)

every_family = pytest.mark.parametrize("family", models.FAMILIES)


@every_family
def test_unpatch_restores_everything(family):
    model = stock(family)
    inputs = mixed_batch(model)
    logits, before = model(**inputs).logits, structure(model)
    assert mrope.patch(mrope.patch(model)) is model
    model(**inputs)
    assert structure(model) != before
    assert mrope.unpatch(mrope.unpatch(model)) is model
    assert structure(model) == before
    assert torch.equal(model(**inputs).logits, logits)


@every_family
def test_other_instances_state_dict_and_config_are_untouched(family):
    model, other = stock(family), stock(family)
    inputs = mixed_batch(model)
    logits, config, printed = other(**inputs).logits, model.config.to_dict(), repr(model)
    state = model.state_dict(keep_vars=True)
    mrope.patch(model)(**inputs)
    assert torch.equal(other(**inputs).logits, logits)
    assert {k: id(v) for k, v in model.state_dict(keep_vars=True).items()} == {
        k: id(v) for k, v in state.items()
    }
    assert (model.config.to_dict(), repr(model)) == (config, printed)


@every_family
@pytest.mark.parametrize("ends", [("q_proj", "k_proj", "qkv"), ("q_norm", "k_norm", "qkv", "k_proj")])
def test_hooks_run_and_keep_their_tensors(family, ends):
    def held_by_hooks(model):
        held = []
        for name, module in model.named_modules():
            if name.endswith(ends):
                module.register_forward_hook(lambda *call, name=name: held.append((name, call[2])))
        with torch.no_grad():
            model(**mixed_batch(model))
        return [tensor for _, tensor in sorted(held, key=lambda item: item[0])]

    expected = held_by_hooks(stock(family))
    assert expected
    assert_same(held_by_hooks(patched(family)), expected)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl"])
def test_the_norm_is_fused_only_while_nobody_watches_it(family):
    model = patched(family, deduplicate=False)  # A hook would turn that off too, and so change the padding.
    inputs, norm = mixed_batch(model), model.get_decoder().layers[0].self_attn.q_norm
    expected, fused = model(**inputs).logits, count_calls(type(norm).forward, lambda: model(**inputs))
    assert fused == 2 * 2 + 1  # Around each layer's attention, and at the end.
    for register in (
        norm.register_forward_pre_hook,
        norm.register_full_backward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda *call: None):
            assert_same(model(**inputs).logits, expected)
            assert count_calls(type(norm).forward, lambda: model(**inputs)) >= fused + 2


@pytest.mark.parametrize("change", ["class", "forward", "eps"])
@models.with_and_without_deduplication
def test_a_changed_norm_is_obeyed(change, deduplicate):
    def changed(model):
        attention = model.model.layers[0].self_attn
        if change == "class":
            attention.q_norm = nn.Identity()
        elif change == "forward":
            attention.k_norm.forward = torch.tanh
        else:
            attention.k_norm.variance_epsilon = 0.5
        return model(**mixed_batch(model)).logits[models.compared(mixed_batch(model), deduplicate)]

    assert_same(changed(patched("qwen3", deduplicate)), changed(stock("qwen3")))


@every_family
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stay_patched_and_use_their_own_weights(family, duplicate, forbid_stock_rotation):
    model = patched(family)
    inputs = mixed_batch(model)
    expected, twin = model(**inputs).logits, duplicate(model)
    for weight in mrope.unpatch(model).parameters():
        nn.init.zeros_(weight)
    forbid_stock_rotation(twin)
    assert torch.equal(twin(**inputs).logits, expected)


@every_family
def test_a_saved_model_is_a_stock_checkpoint(family, tmp_path):
    theirs, ours = stock(family), patched(family)
    theirs.save_pretrained(tmp_path / "stock")
    ours.save_pretrained(tmp_path / "patched")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()
    reloaded = type(theirs).from_pretrained(tmp_path / "patched").to(models.DEVICE)
    inputs = mixed_batch(ours)
    assert_same(mrope.patch(reloaded)(**inputs).logits, ours(**inputs).logits)


@pytest.mark.parametrize("patch_first", [True, False])
@models.with_and_without_deduplication
def test_offloading_with_accelerate(patch_first, deduplicate, forbid_stock_rotation, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    model = stock()
    inputs = mixed_batch(model)
    with torch.no_grad():
        expected = model(**inputs).logits
        accelerate.cpu_offload(mrope.patch(model) if patch_first else model, torch.device(models.DEVICE))
        forbid_stock_rotation(mrope.patch(model, deduplicate=deduplicate))
        shown = models.compared(inputs, deduplicate)
        assert_same(model(**inputs).logits[shown], expected[shown])
        monkeypatch.undo()
        assert_same(mrope.unpatch(model)(**inputs).logits, expected)


@models.with_and_without_deduplication
def test_a_model_without_its_head_can_be_patched(deduplicate, forbid_stock_rotation):
    model = stock().model
    inputs = mixed_batch(model)
    expected = model(**inputs).last_hidden_state
    forbid_stock_rotation(mrope.patch(model, deduplicate=deduplicate))
    shown = models.compared(inputs, deduplicate)
    assert_same(model(**inputs).last_hidden_state[shown], expected[shown])


def test_a_dropped_model_and_its_cache_are_freed_at_once():
    model = patched()
    cache = models.cache_of(generate(model, mixed_batch(model)))
    gc.collect()
    gc.disable()
    try:
        watched = [weakref.ref(cache), *map(weakref.ref, model.modules())]
        del model, cache
        assert not any(reference() for reference in watched)
    finally:
        gc.enable()


def another_family():
    return transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=8))


def unknown_scaling():
    model = stock("llama")
    model.config.rope_parameters["rope_type"] = "foo"
    return model


def foreign_forward():
    model = stock()
    model.model.language_model.forward = lambda *args, **kwargs: None
    return model


def foreign_rotary():
    model = stock()
    rotary = model.model.language_model.rotary_emb
    rotary.__class__ = type("Mine", (type(rotary),), {"forward": lambda self: None})
    return model


def no_rotary():
    model = stock()
    del model.model.language_model.rotary_emb
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (another_family, r"llama, qwen2, .*; got 'gpt2'"),
        (unknown_scaling, "rope_type must be .*; got 'foo'"),
        (foreign_forward, r"model\.model\.language_model\.forward must be"),
        (foreign_rotary, r"Mine\.forward must be transformers' own"),
        (no_rotary, "one decoder with embed_tokens, layers and rotary_emb; got 0"),
        (lambda: nn.Linear(2, 2), "one transformers model; got Linear with 0"),
        (lambda: nn.ModuleList([stock(), stock()]), "one transformers model; got ModuleList with 2"),
    ],
)
def test_an_unsupported_model_is_refused_unchanged(build, message):
    model = build()
    before = structure(model)
    with pytest.raises(ValueError, match=message):
        mrope.patch(model)
    assert structure(model) == before


@pytest.mark.parametrize("function", ["patch", "unpatch"])
def test_a_name_is_no_model(function):
    with pytest.raises(ValueError, match="model must be a transformers model; got str"):
        getattr(mrope, function)("qwen3-vl")


@pytest.mark.parametrize("version", ["4.57.1", "5.9.0", "5.16.1", "6.0.0.dev0"])
def test_an_unsupported_release_is_refused_unchanged(version, monkeypatch):
    model = stock()
    before = structure(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ImportError, match=f"from 5.17 and below 6; got {version}"):
        mrope.patch(model)
    assert structure(model) == before


def test_unpatch_refuses_a_class_that_was_wrapped_since():
    model = patched()
    model.__class__ = type("Sharded", (type(model),), {})
    before = structure(model)
    with pytest.raises(ValueError, match="unpatched before it is sharded"):
        mrope.unpatch(model)
    assert structure(model) == before


def test_the_loader_that_the_notice_names_needs_no_import_of_its_own():
    script = "import mrope; print(mrope.integrations.from_pretrained.__name__)"
    source = str(Path(mrope.__file__).parents[1])
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=source, text=True) == "from_pretrained\n"
    )


def test_without_transformers_the_error_names_the_extra():
    script = """
import sys
sys.modules["transformers"] = None
from mrope import *
for use in (lambda: patch(None), lambda: StreamingCache(None, 2)):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    source = str(Path(mrope.__file__).parents[1])
    result = subprocess.run([sys.executable, "-c", script], cwd=source, capture_output=True, text=True)
    assert result.stdout.count("mrope[hf]") == 2, result.stderr
