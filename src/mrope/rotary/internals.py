"""Every private name of torch and Numba that the package reads.

Each has a fallback that is slower and gives the same results, for a release in which the name is gone.
"""

import ctypes
import importlib
import math
import operator
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def _find(module: str, name: str, fallback: Any) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return fallback


def _assume_true() -> bool:
    return True


# Without these names we cannot tell whether a mode or a transform is active, and must assume that it is.
count_dispatch_modes: Callable[[], int] = _find("torch._C", "_len_torch_dispatch_stack", _assume_true)
in_func_transform: Callable[[], bool] = _find("torch._C", "_are_functorch_transforms_active", _assume_true)
# TorchScript is on its way out, and its tracer cannot be active once both names are gone.
_is_jit_tracing = _find("torch._C", "_is_tracing", getattr(torch.jit, "is_tracing", lambda: False))
_LACKS_DUAL_LEVEL = not hasattr(forward_ad, "_current_level")


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode AD or `torch.jit.trace` is active."""
    return in_func_transform() or _LACKS_DUAL_LEVEL or forward_ad._current_level >= 0 or _is_jit_tracing()


# These two serve compiled graphs. Together they take a third off a one-token call.
_TensorGuards = _find("torch._C._dynamo.guards", "TensorGuards", None)
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _find(
    "torch._C._dynamo.guards",
    "_empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)


def make_matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that its arguments are like `tensors` in all but their addresses and values.

    That covers class, dtype, device, shape, strides and dispatch keys. The fallback never finds a match.
    """
    if len({id(x) for x in tensors}) < len(tensors):  # One guard would refuse a tensor that comes twice.
        each = [make_matcher([x]) for x in tensors]
        return lambda *others: all(map(operator.call, each, others))
    try:
        sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
        return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError, TypeError):
        return lambda *others: False


_count_storage_uses = _find("torch._C", "_storage_Use_Count", None)


def has_no_tensors(storage: torch.UntypedStorage) -> bool:
    """Whether `storage` is known to be held by its Python object alone."""
    try:
        return bool(_count_storage_uses(storage._cdata) == 1)
    except (AttributeError, TypeError):
        return False


current_cuda_device: Callable[[], int] = _find("torch._C", "_cuda_getDevice", torch.cuda.current_device)
current_cuda_stream: Callable[[int], int] = _find(
    "torch._C", "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

_has_global_hooks = _find("torch.nn.modules.module", "_has_any_global_hook", _assume_true)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` would run a forward or backward hook, its own or a global one."""
    try:
        if module._forward_hooks or module._forward_pre_hooks:
            return True
        if module._backward_hooks or module._backward_pre_hooks:
            return True
    except AttributeError:
        return True
    return bool(_has_global_hooks())


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_UNKNOWN_HOOKS = {0: _assume_true}
_global_hooks = [_find("torch.nn.modules.module", f"_global{name}", _UNKNOWN_HOOKS) for name in _HOOKS]


def hooks_of(module: nn.Module) -> list[Any]:
    """The hooks that `has_hooks` looks for. The fallback is a placeholder that no caller recognizes."""
    tables = [*(vars(module).get(name, _UNKNOWN_HOOKS) for name in _HOOKS), *_global_hooks]
    return [hook for table in tables if table for hook in table.values()]


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile` made `module` around another."""
    return isinstance(module, _find("torch._dynamo", "OptimizedModule", ()))


_exclude_key = _find("torch._C", "_SetExcludeDispatchKeyGuard", None)
HAS_AUTOGRAD_IN_OPERATORS = _exclude_key is not None


@contextmanager
def autograd_in_operator() -> Iterator[None]:
    """Record gradients inside an operator, where the dispatcher has switched autograd off."""
    keys = torch.DispatchKey
    with (
        _exclude_key(keys.AutogradFunctionality, False),
        _exclude_key(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


# It also returns the log of each query's sum of weights, by which results on parts of the keys are joined.
attention_with_sums = _find("torch", "_scaled_dot_product_flash_attention_for_cpu", None)


def version_of(x: Tensor) -> float | None:
    """How often `x` was written in place, or None where nothing counts that. The fallback equals nothing."""
    if torch.compiler.is_compiling() or x.is_inference():
        return None
    return getattr(x, "_version", math.nan)


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


assert_in_graph: Callable[[Tensor, str], None] = _find("torch", "_assert_async", _assert_on_host)


def compile_error() -> type[Exception]:
    """What `torch.compile` raises when it fails. Looking it up takes a second of imports."""
    return _find("torch._dynamo.exc", "TorchDynamoException", RuntimeError)  # type: ignore[no-any-return]


def torch_library() -> ctypes.CDLL | None:
    """A handle that finds the symbols of the libraries that torch links, OpenMP among them."""
    path = _find("torch._C", "__file__", None)
    return ctypes.CDLL(path) if path else None


def numba_target() -> tuple[str, str, str]:
    """The triple, processor and features that Numba compiles for. The fallback claims no features."""
    try:
        target = _find("numba.core.registry", "cpu_target", None)
        triple, processor, features = target.target_context.codegen().magic_tuple()
    except (AttributeError, TypeError, ValueError):
        return platform.machine(), "", ""
    return triple, processor, features
