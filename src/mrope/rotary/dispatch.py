"""How a call runs, forward and backward: on real memory, through an operator, or on the reference."""

import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mrope.rotary import eager, internals, operators
from mrope.rotary.checks import check_dense, check_heads, check_rotation
from mrope.rotary.kernels import angles, reference
from mrope.rotary.kernels.contract import Forward, Inputs, NormBackward, NormRotate, Options, Rotate, Tensors
from mrope.rotary.memory import is_plain

_inverted = cache(Options.inverted)


def tabulate(ids: Tensor, encoded: str, double: bool) -> Tensor:
    if _is_sharded(ids):
        from mrope.rotary import sharded

        return sharded.tabulate(ids, encoded, lambda local: tabulate(local, encoded, double))
    if double:
        return angles.tabulate(ids, encoded, torch.float64)
    if not _is_traced() and is_plain(ids):
        return eager.tabulate(ids, encoded)
    if _may_use_operators() and operators.pays_to_tabulate(ids):
        return operators.tabulate(ids, encoded)
    return angles.tabulate(ids, encoded)


def rotate(operation: type[Forward], tensors: Tensors, options: Options, inplace: bool) -> Tensors:
    """`tensors` are the fields of `operation`. Building it here would slow a one-token call by a tenth."""
    if _is_traced():
        check_rotation(operation(*tensors), options)
    elif (plan := eager.plan_for(operation, tensors, options, inplace)).plain:
        recorded = plan.requires_grad and torch.is_grad_enabled()
        if not inplace:
            return _run_recorded(plan, *tensors) if recorded else plan.run(tensors)
        plan.check_writable(tensors)
        if not recorded:
            torch.autograd.graph.increment_version(tensors[:2])
            return plan.run(tensors)
    inputs = operation(*tensors)
    if inplace:
        return _overwrite(inputs, options)
    if any(map(_is_sharded, inputs)):
        from mrope.rotary import sharded

        return sharded.rotate(inputs, options, partial(rotate, operation, options=options, inplace=False))
    return _run_traceable(inputs, options)


def rotate_keys(k: Tensor, table: Tensor, options: Options) -> Tensor:
    """Rotate one tensor, beside queries that have no heads."""
    try:
        no_heads = k.narrow(-1 if k.dim() == 2 else -3 if options.heads_first else -2, 0, 0)
        return rotate(Rotate, (no_heads, k, table), options, False)[1]
    except (AttributeError, IndexError, RuntimeError, ValueError):
        check_heads("k", check_dense("k", k), table, options)  # or the error would blame q
        raise


def _is_traced() -> bool:
    """Whether a compiler, tracer or transform is active. It would not see a write through a pointer."""
    return is_dynamo_compiling() or internals.count_dispatch_modes() > 0 or internals.is_transformed()


def _may_use_operators() -> bool:
    """Only compilers and dispatch modes take them. An export or a transform needs standard operators."""
    if is_dynamo_compiling():
        from mrope.rotary import traced

        return not traced.is_exporting() and not internals.in_func_transform()
    return _is_traced() and not torch.compiler.is_exporting() and not internals.is_transformed()


def _is_sharded(x: Tensor) -> bool:
    # Nobody holds a DTensor before its module is imported, and that import is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def _run_traceable(inputs: Inputs, options: Options) -> Tensors:
    if _may_use_operators() and operators.pays_to_run(inputs):
        return operators.run(inputs, options)
    return reference.run(inputs, options)


def _overwrite(inputs: Forward, options: Options) -> Tensors:
    """In place by way of `copy_`, which autograd and tracers understand."""
    q, k = inputs.q, inputs.k
    if isinstance(inputs, NormRotate) and torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        # The norm's backward pass needs the values that are about to be overwritten.
        inputs = NormRotate(q.clone(), k.clone(), inputs.table, inputs.q_weight, inputs.k_weight)
    new_q, new_k = rotate(type(inputs), tuple(inputs), options, False)
    if not torch.compiler.is_compiling():
        # Try empty views first, so that q is not written when k then proves unwritable.
        for name, x, result in (("q", q, new_q), ("k", k, new_k)):
            try:
                x[..., :0].copy_(result[..., :0])
            except RuntimeError as error:
                raise ValueError(f"inplace=True cannot overwrite {name}: {error}") from error
    return q.copy_(new_q), k.copy_(new_k)


def _save_for_backward(
    ctx: Any, operation: type[Inputs], tensors: Tensors, options: Options, outputs: Tensors
) -> None:
    ctx.operation, ctx.options = operation, options
    if operation is Rotate:
        q, k, table = tensors
        q_weight, k_weight = q, k
        ctx.save_for_backward(table)
    else:
        q, k, _, q_weight, k_weight = tensors
        ctx.save_for_backward(*tensors)
    # A frozen side stays frozen, which spares attention its gradient.
    q_frozen = not (q.requires_grad or q_weight.requires_grad)
    k_frozen = not (k.requires_grad or k_weight.requires_grad)
    if q_frozen or k_frozen:
        ctx.mark_non_differentiable(*compress(outputs, (q_frozen, k_frozen)))


def _backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, the table and the two weights, for eager calls and the operator alike."""
    if ctx.operation is NormRotate:
        tensors = (*ctx.saved_tensors, q_grad, k_grad)
        q_grad, k_grad, q_weight_grad, k_weight_grad = _norm_backward(tensors, ctx.options)
        return q_grad, k_grad, None, q_weight_grad, k_weight_grad
    q_grad, k_grad = rotate(Rotate, (q_grad, k_grad, *ctx.saved_tensors), _inverted(ctx.options), False)
    return q_grad, k_grad, None, None, None


def _norm_backward(tensors: Tensors, options: Options) -> Tensors:
    if torch.is_grad_enabled():  # Only the reference can be differentiated again.
        return reference.run(NormBackward(*tensors), options)
    if not _is_traced() and (plan := eager.plan_for(NormBackward, tensors, options, False)).plain:
        return plan.run(tensors)
    return _run_traceable(NormBackward(*tensors), options)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: eager.Plan, *tensors: Tensor) -> Tensors:
        outputs = plan.run(tensors)
        _save_for_backward(ctx, plan.operation, tensors, plan.options, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, q_grad, k_grad)  # Autograd ignores a surplus of None.


_run_recorded: Callable[..., Tensors] = _Rotation.apply
operators.register_autograd(_save_for_backward, _backward)
