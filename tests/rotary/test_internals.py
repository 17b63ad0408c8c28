"""torch's and Numba's private names: what they tell, and that the package does without each."""

import ast
import importlib
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from mrope import Rope
from mrope.rotary import allocator, internals, kernels
from mrope.rotary.kernels import cpu
from tests.rotary.oracle import (
    QWEN3_VL,
    SMALL,
    assert_rounded_once,
    check_both_passes,
    exact_pair,
    make,
    make_norm,
)

PRIVATE_NAMES = [
    ("torch", "_assert_async"),
    ("torch._C", "_len_torch_dispatch_stack"),
    ("torch._C", "_are_functorch_transforms_active"),
    ("torch._C", "_is_tracing"),
    ("torch._C", "_storage_Use_Count"),
    ("torch._C", "_cuda_getDevice"),
    ("torch._C", "_cuda_getCurrentRawStream"),
    ("torch._C", "__file__"),
    ("torch._C._dynamo.guards", "TensorGuards"),
    ("torch._C._dynamo.guards", "_empty_strided_cpu"),
    ("torch._dynamo.exc", "TorchDynamoException"),
    ("torch.autograd.forward_ad", "_current_level"),
    ("torch.nn.modules.module", "_has_any_global_hook"),
    ("numba.core.registry", "cpu_target"),
]


@pytest.fixture
def remove(monkeypatch, fresh_plans):
    """Hide a name from the package alone: a release that drops it would no longer need it itself."""

    def load():
        importlib.reload(internals)
        importlib.reload(cpu.threads)
        kernels._load.cache_clear()
        allocator._pool.clear()
        torch.compiler.reset()

    def hide(module, name):
        with monkeypatch.context() as patch:
            patch.delattr(importlib.import_module(module), name, raising=False)
            load()
        # Some are looked up only when they are needed.
        find = internals._find
        monkeypatch.setattr(internals, "_find", lambda *path: path[2] if path[1] == name else find(*path))

    yield hide
    monkeypatch.undo()
    load()


@pytest.mark.parametrize(("module", "name"), PRIVATE_NAMES, ids=[name for _, name in PRIVATE_NAMES])
def test_results_stay_right_without_a_private_name(remove, real_device, module, name):
    remove(module, name)
    rope, (q, k, ids) = Rope(SMALL), make(SMALL, real_device)
    norm = make_norm(SMALL, real_device)
    expected = exact_pair(SMALL, q, k, ids, norm)
    assert_rounded_once(rope(q.clone(), k.clone(), ids, norm, inplace=True), expected)
    assert_rounded_once(torch.func.vmap(lambda *inputs: rope(*inputs, norm), (0, 0, 1))(q, k, ids), expected)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(rope(forward_ad.make_dual(q, q), k, ids)[0]).tangent
    assert_rounded_once([tangent], exact_pair(SMALL, q, k, ids)[:1])
    traced = make_fx(lambda *inputs: rope(*inputs, norm))(*make(SMALL, real_device))
    assert_rounded_once(traced(q, k, ids), expected)
    for rotate in (rope, torch.compile(rope, backend="aot_eager", fullgraph=True, dynamic=True)):
        check_both_passes(rotate, SMALL, q, k, ids, norm)
    check_both_passes(rope, SMALL, *make(SMALL, real_device, torch.float16))

    large = [make(QWEN3_VL, real_device, tokens=(1, 1031), heads=(16, 1)) for _ in range(2)]
    for inputs, results in [(inputs, Rope(QWEN3_VL)(*inputs)) for inputs in large]:
        assert_rounded_once([x[:, -3:] for x in results], exact_pair(QWEN3_VL, *last_tokens(*inputs)))
    with pytest.raises(RuntimeError, match="untrue"):
        internals.assert_in_graph(torch.tensor(False), "untrue")
    assert internals.has_hooks(rope) == (name == "_has_any_global_hook")
    assert issubclass(torch._dynamo.exc.BackendCompilerFailed, internals.compile_error())


def last_tokens(q, k, ids):
    return q[:, -3:], k[:, -3:], ids[..., -3:]


def test_an_object_without_its_private_attributes():
    module = nn.Identity()
    del module._forward_pre_hooks
    assert internals.has_hooks(module)
    assert internals.hooks_of(module)
    assert not internals.has_no_tensors(object())
    uncounted = SimpleNamespace(is_inference=lambda: False)
    assert internals.version_of(uncounted) != internals.version_of(uncounted)


def test_this_torch_has_the_names_that_speed_rests_on():
    x = torch.ones(2, 3)
    assert internals.make_matcher([x])(x.clone())
    assert internals.has_no_tensors(torch.UntypedStorage(8))
    assert not internals.count_dispatch_modes()
    assert not internals.is_transformed()
    assert not internals.hooks_of(nn.Identity())
    assert internals.HAS_AUTOGRAD_IN_OPERATORS


@pytest.mark.usefixtures("fresh_plans")
def test_a_numba_that_cannot_be_imported_leaves_the_reference(monkeypatch):
    monkeypatch.delattr(kernels, "cpu")
    monkeypatch.setitem(sys.modules, cpu.__name__, None)
    monkeypatch.setattr(kernels, "_load", kernels._load.__wrapped__)
    with pytest.warns(UserWarning, match="Numba could not start") as caught:
        check_both_passes(Rope(SMALL), SMALL, *make(SMALL), make_norm(SMALL))
    assert len(caught) == 1


def private_names(source):
    """Dotted names, read or imported, that go through a private part of torch or Numba."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute():
                names = [ast.unparse(node)]
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases):
                names = [f"{module}.{alias.name}" for alias in aliases]
            case _:
                names = []
        yield from filter(re.compile(r"(torch|nn|numba)(\.\w+)*\._[^_]|numba\.core").match, names)


def test_no_other_module_names_them():
    assert len(list(private_names("from torch._dynamo import exc; torch.nn._x; import numba.core"))) == 3
    paths = set(Path(internals.__file__).parents[1].rglob("*.py")) - {Path(internals.__file__)}
    assert [(path.name, name) for path in paths for name in private_names(path.read_text("utf-8"))] == []


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_full_backward_pre_hook(hook),
    ],
)
def test_each_kind_of_hook_is_seen(register, compiled):
    def seen():
        def ask(x):
            return x + internals.has_hooks(module)

        torch.compiler.reset()
        return (torch.compile(ask, backend="eager", fullgraph=True) if compiled else ask)(torch.zeros(()))

    module = nn.Identity()
    assert not seen()
    with register(module, lambda *arguments: None):
        assert seen()
    assert not seen()
