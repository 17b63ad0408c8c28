"""The kernels as PyTorch operators, for `torch.compile` and dispatch modes. Eager calls bypass them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mrope.rotary import eager, kernels
from mrope.rotary.checks import check_ids
from mrope.rotary.kernels import angles, reference
from mrope.rotary.kernels.contract import Forward, Inputs, NormBackward, NormRotate, Options, Rotate, Tensors
from mrope.rotary.memory import is_plain

# Up to these sizes, calling an operator costs more than the kernel gains on fused code.
_FUSED_ELEMENTS, _FUSED_TOKENS = 2**21, 16
_OPTIONS = ", ".join(f"{kind.__name__} {name}" for name, kind in Options.__annotations__.items())
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_library = torch.library.Library("mrope", "DEF")
_library.define("tabulate(Tensor ids, str angles) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.define(
    f"rotate(Tensor q, Tensor k, Tensor table, Tensor? q_weight, Tensor? k_weight, {_OPTIONS})"
    " -> (Tensor, Tensor)",
    tags=_TAGS,
)
_library.define(
    "norm_backward(Tensor q, Tensor k, Tensor table, Tensor q_weight, Tensor k_weight, Tensor q_grad,"
    f" Tensor k_grad, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


def tabulate(ids: Tensor, encoded: str) -> Tensor:
    if is_dynamo_compiling():
        from mrope.rotary import traced

        traced.keep_constants(encoded, angles.count_rows(ids), ids.device)
    return torch.ops.mrope.tabulate.default(ids, encoded)  # type: ignore[no-any-return]


def run(inputs: Inputs, options: Options) -> Tensors:
    if isinstance(inputs, NormBackward):
        return tuple(torch.ops.mrope.norm_backward.default(*inputs, *options))
    no_weights = (None, None) if isinstance(inputs, Rotate) else ()
    return tuple(torch.ops.mrope.rotate.default(*inputs, *no_weights, *options))


def pays_to_run(inputs: Inputs) -> bool:
    """Whether there is a kernel, and it gains more than it loses by being opaque to the compiler."""
    q, k = inputs.q, inputs.k
    return not _is_compiled_small(q.numel() + k.numel(), _FUSED_ELEMENTS) and _has_kernel(q.device, q.dtype)


def pays_to_tabulate(ids: Tensor) -> bool:
    tokens = ids.numel() // ids.shape[0]
    return not _is_compiled_small(tokens, _FUSED_TOKENS) and _has_kernel(ids.device, torch.float32)


def register_autograd(save: Callable[..., None], backward: Callable[..., tuple[Tensor | None, ...]]) -> None:
    """Give `rotate` the backward pass of eager calls."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        tensors, options = _read_forward(*inputs)
        save(ctx, type(tensors), tensors, options, output)

    def differentiate(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(ctx, q_grad, k_grad), *[None] * len(Options._fields)

    torch.library.register_autograd("mrope::rotate", differentiate, setup_context=setup_context, lib=_library)


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    if is_dynamo_compiling():
        from mrope.rotary import traced

        return traced.has_kernel(device, dtype)  # type: ignore[no-any-return]
    return kernels.select(device, dtype) is not None


def _is_compiled_small(size: int, most: int) -> bool:
    if not is_dynamo_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow, but loaded by now

    # A plain comparison would guard on a dynamic length, and recompile when it is crossed.
    return statically_known_true(size <= most)


def _read_forward(
    q: Tensor, k: Tensor, table: Tensor, q_weight: Any, k_weight: Any, *options: Any
) -> tuple[Forward, Options]:
    bare = q_weight is None and k_weight is None
    return Rotate(q, k, table) if bare else NormRotate(q, k, table, q_weight, k_weight), Options(*options)


def _read_backward(*arguments: Any) -> tuple[NormBackward, Options]:
    count = len(NormBackward._fields)
    return NormBackward(*arguments[:count]), Options(*arguments[count:])


def _run(inputs: Inputs, options: Options) -> Tensors:
    plan = eager.plan_for(type(inputs), inputs, options, False)
    if plan.has_launch:
        return plan.run(inputs)
    results = plan.run(inputs) if plan.plain else reference.run(inputs, options)
    # The compiler was promised these strides.
    return tuple(output.copy_(result) for output, result in zip(_allocate(inputs), results, strict=True))


def _allocate(inputs: Inputs) -> Tensors:
    weights = (inputs.q_weight, inputs.k_weight) if isinstance(inputs, NormBackward) else ()
    return tuple(torch.empty_like(x) for x in (inputs.q, inputs.k, *weights))


def _tabulate(ids: Tensor, encoded: str) -> Tensor:
    check_ids("ids", ids, "".join("thw"[axis] for axis in sorted(set(angles.decode(encoded).rows))))
    return (eager.tabulate(ids, encoded) if is_plain(ids) else angles.tabulate(ids, encoded)).contiguous()


def _fake_table(ids: Tensor, encoded: str) -> Tensor:
    return ids.new_empty(*ids.shape[1:], 2, len(angles.decode(encoded).rows), dtype=torch.float32)


def _implement(name: str, real: Callable[..., object], fake: Callable[..., object]) -> None:
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mrope::{name}", fake, lib=_library)


_implement("tabulate", _tabulate, _fake_table)
_implement(
    "rotate", lambda *given: _run(*_read_forward(*given)), lambda *given: _allocate(_read_forward(*given)[0])
)
_implement(
    "norm_backward",
    lambda *given: _run(*_read_backward(*given)),
    lambda *given: _allocate(_read_backward(*given)[0]),
)
