"""Choosing how a call runs: straight on a kernel, through an operator, or on the reference."""

import sys

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling

from mrope.rotary import eager, internals, operators
from mrope.rotary.checks import NAMES, check_dense, check_heads, check_rotation
from mrope.rotary.kernels import reference
from mrope.rotary.kernels.contract import Rotation, Tensors

# TorchScript is on its way out of torch.
_is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)


def tabulate(ids: Tensor, angles: str, double: bool) -> Tensor:
    if _is_sharded(ids):
        from mrope.rotary import sharded

        return sharded.tabulate(ids, angles, lambda local: tabulate(local, angles, double))
    if double:
        return reference.tabulate(ids, angles, torch.float64)
    if not _is_observed() and type(ids) in eager.PLAIN_TYPES:
        return eager.tabulate(ids, angles)
    if not _needs_standard_ops() and operators.pays_to_tabulate(ids):
        return operators.tabulate(ids, angles)
    return reference.tabulate(ids, angles)


def rotate(inputs: Tensors, how: Rotation, inplace: bool) -> tuple[Tensor, Tensor]:
    """Rotate (q, k, table) or (q, k, table, q_weight, k_weight)."""
    if _is_observed():
        check_rotation(inputs, how)
        return _rotate_visibly(inputs, how, inplace)
    plan = eager.plan_for(inputs, how, inplace)
    if plan.guard:
        plan.guard.check(inputs)
    if not plan.has_kernel:
        return _rotate_visibly(inputs, how, inplace)
    if torch.is_grad_enabled():
        for x in inputs:
            if x.requires_grad:
                if inplace:
                    return _overwrite(inputs, how)
                return _Rotate.apply(plan, *inputs)  # type: ignore[no-any-return]
    if inplace:
        torch.autograd.graph.increment_version(inputs[:2])
    return plan.run(inputs)  # type: ignore[return-value]


def rotate_keys(k: Tensor, table: Tensor, how: Rotation) -> Tensor:
    """Rotate one tensor, beside queries that have no heads."""
    try:
        no_heads = k.narrow(-1 if k.dim() == 2 else -3 if how.heads_first else -2, 0, 0)
        return rotate((no_heads, k, table), how, False)[1]
    except (AttributeError, IndexError, RuntimeError, ValueError):
        check_heads("k", check_dense("k", k), table, how)  # or the error would blame q
        raise


def _is_observed() -> bool:
    """Whether a compiler, tracer or transform is watching. It would not see a write through a pointer."""
    return is_dynamo_compiling() or internals.count_dispatch_modes() > 0 or _is_transformed()


def _is_transformed() -> bool:
    return internals.in_func_transform() or internals.in_forward_ad() or _is_jit_tracing()


def _needs_standard_ops() -> bool:
    if is_dynamo_compiling():
        from mrope.rotary import traced

        return traced.is_exporting() or internals.in_func_transform()
    return torch.compiler.is_exporting() or _is_transformed()


def _is_sharded(x: Tensor) -> bool:
    # Nobody holds a DTensor before its module is imported, and that import is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def _rotate_visibly(inputs: Tensors, how: Rotation, inplace: bool) -> tuple[Tensor, Tensor]:
    if inplace:
        return _overwrite(inputs, how)
    if any(_is_sharded(x) for x in inputs):
        from mrope.rotary import sharded

        return sharded.rotate(inputs, how, lambda local: rotate(local, how, False))
    if _is_observed() and not _needs_standard_ops() and operators.pays_to_rotate(*inputs[:2]):
        return operators.rotate(inputs, how)
    return reference.rotate(inputs, how)


def _overwrite(inputs: Tensors, how: Rotation) -> tuple[Tensor, Tensor]:
    """In place by way of `copy_`, which autograd and tracers understand."""
    q, k = inputs[:2]
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    # The norm's backward pass needs the values that are about to be overwritten.
    sources = (q.clone(), k.clone()) if recorded and len(inputs) > 3 else (q, k)
    results = rotate((*sources, *inputs[2:]), how, False)
    if not _is_observed():
        # Rehearse on empty views, so that q is not written when k then proves unwritable.
        for name, x, result in zip(NAMES, (q, k), results, strict=False):
            try:
                x[..., :0].copy_(result[..., :0])
            except RuntimeError as error:
                raise ValueError(f"inplace=True cannot overwrite {name}: {error}") from error
    return q.copy_(results[0]), k.copy_(results[1])


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, plan: eager.Plan, *inputs: Tensor) -> Tensors:
        outputs = plan.run(inputs)
        operators.remember(ctx, inputs, plan.how, outputs)
        return outputs

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, how = ctx.saved_tensors, ctx.how  # type: ignore[attr-defined]
        if len(saved) == 1:
            return None, *rotate((*grads, *saved), how.inverted(), False), None
        inputs = (*saved, *grads)
        if (
            torch.is_grad_enabled()
            or _is_observed()
            or not (plan := eager.plan_for(inputs, how, False)).has_kernel
        ):
            results = reference.norm_backward(inputs, how)
        else:
            results = plan.run(inputs)
        return None, results[0], results[1], None, results[2], results[3]
