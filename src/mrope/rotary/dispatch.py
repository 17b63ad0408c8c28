"""How a call runs, forward and backward: on real memory, through an operator, or on the reference."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mrope.rotary import eager, internals, operators
from mrope.rotary.checks import check_dense, check_heads, check_rotation
from mrope.rotary.kernels import angles, reference
from mrope.rotary.kernels.contract import Forward, NormBackward, NormRotate, Options, Rotate, Tensors
from mrope.rotary.memory import is_plain


def tabulate(ids: Tensor, encoded: str, double: bool) -> Tensor:
    if _is_sharded(ids):
        from mrope.rotary import sharded

        return sharded.tabulate(ids, encoded, lambda local: tabulate(local, encoded, double))
    if double:
        return angles.tabulate(ids, encoded, torch.float64)
    if not _is_observed() and is_plain(ids):
        return eager.tabulate(ids, encoded)
    if _may_use_operators() and operators.pays_to_tabulate(ids):
        return operators.tabulate(ids, encoded)
    return angles.tabulate(ids, encoded)


def rotate(inputs: Forward, options: Options, inplace: bool) -> Tensors:
    if _is_observed():
        check_rotation(inputs, options)
        return _rotate_visibly(inputs, options, inplace)
    plan = eager.plan_for(inputs, options, inplace)
    if not plan.plain:
        return _rotate_visibly(inputs, options, inplace)
    if plan.guard:
        plan.guard.check(inputs)
    if torch.is_grad_enabled():
        for x in inputs:
            if x.requires_grad:
                return _overwrite(inputs, options) if inplace else _Rotation.apply(plan, inputs, *inputs)
    if inplace:
        torch.autograd.graph.increment_version((inputs.q, inputs.k))
    return plan.run(inputs)


def rotate_keys(k: Tensor, table: Tensor, options: Options) -> Tensor:
    """Rotate one tensor, beside queries that have no heads."""
    try:
        no_heads = k.narrow(-1 if k.dim() == 2 else -3 if options.heads_first else -2, 0, 0)
        return rotate(Rotate(no_heads, k, table), options, False)[1]
    except (AttributeError, IndexError, RuntimeError, ValueError):
        check_heads("k", check_dense("k", k), table, options)  # or the error would blame q
        raise


def _is_observed() -> bool:
    """Whether a compiler, tracer or transform is watching. It would not see a write through a pointer."""
    return is_dynamo_compiling() or internals.count_dispatch_modes() > 0 or internals.is_transformed()


def _may_use_operators() -> bool:
    """Only compilers and dispatch modes take them. An export or a transform needs standard operators."""
    if is_dynamo_compiling():
        from mrope.rotary import traced

        return not traced.is_exporting() and not internals.in_func_transform()
    return _is_observed() and not torch.compiler.is_exporting() and not internals.is_transformed()


def _is_sharded(x: Tensor) -> bool:
    # Nobody holds a DTensor before its module is imported, and that import is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def _rotate_visibly(inputs: Forward, options: Options, inplace: bool) -> Tensors:
    if inplace:
        return _overwrite(inputs, options)
    if any(_is_sharded(x) for x in inputs):
        from mrope.rotary import sharded

        return sharded.rotate(inputs, options, partial(rotate, options=options, inplace=False))
    if _may_use_operators() and operators.pays_to_rotate(inputs):
        return operators.rotate(inputs, options)
    return reference.run(inputs, options)


def _overwrite(inputs: Forward, options: Options) -> Tensors:
    """In place by way of `copy_`, which autograd and tracers understand."""
    q, k = inputs.q, inputs.k
    if isinstance(inputs, NormRotate) and torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        # The norm's backward pass needs the values that are about to be overwritten.
        inputs = NormRotate(q.clone(), k.clone(), inputs.table, inputs.q_weight, inputs.k_weight)
    new_q, new_k = rotate(inputs, options, False)
    if not torch.compiler.is_compiling():
        # Rehearse on empty views, so that q is not written when k then proves unwritable.
        for name, x, result in (("q", q, new_q), ("k", k, new_k)):
            try:
                x[..., :0].copy_(result[..., :0])
            except RuntimeError as error:
                raise ValueError(f"inplace=True cannot overwrite {name}: {error}") from error
    return q.copy_(new_q), k.copy_(new_k)


def _save_for_backward(ctx: Any, inputs: Forward, options: Options, outputs: Tensors) -> None:
    ctx.options, ctx.normed = options, type(inputs) is NormRotate
    if ctx.normed:
        ctx.save_for_backward(*inputs)
    else:
        ctx.save_for_backward(inputs.table)
    if inputs.q.requires_grad and inputs.k.requires_grad:
        return
    # A frozen side stays frozen, which spares attention its gradient.
    weights = (inputs.q_weight, inputs.k_weight) if isinstance(inputs, NormRotate) else (inputs.q, inputs.k)
    sides = zip((inputs.q, inputs.k), weights, outputs, strict=True)
    ctx.mark_non_differentiable(*(out for x, w, out in sides if not (x.requires_grad or w.requires_grad)))


def _backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, the table and the two weights, for eager calls and the operator alike."""
    options = ctx.options
    if not ctx.normed:
        q_grad, k_grad = rotate(Rotate(q_grad, k_grad, *ctx.saved_tensors), options.inverted(), False)
        return q_grad, k_grad, None, None, None
    inputs = NormBackward(*ctx.saved_tensors, q_grad, k_grad)  # type: ignore[call-arg]
    q_grad, k_grad, q_weight_grad, k_weight_grad = _norm_backward(inputs, options)
    return q_grad, k_grad, None, q_weight_grad, k_weight_grad


def _norm_backward(inputs: NormBackward, options: Options) -> Tensors:
    if torch.is_grad_enabled():  # Only the reference can be differentiated again.
        return reference.run(inputs, options)
    if not _is_observed() and (plan := eager.plan_for(inputs, options, False)).plain:
        return plan.run(inputs)
    if _may_use_operators() and operators.pays_to_rotate(inputs):
        return operators.norm_backward(inputs, options)
    return reference.run(inputs, options)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: eager.Plan, inputs: Forward, *tensors: Tensor) -> Tensors:
        """Autograd does not look into `inputs`, so its tensors are passed again."""
        outputs = plan.run(inputs)
        _save_for_backward(ctx, inputs, plan.options, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, q_grad, k_grad)  # Autograd ignores a surplus of None.


operators.register_autograd(_save_for_backward, _backward)
