"""The kernels as PyTorch operators, for `torch.compile` and dispatch modes. Eager calls bypass them."""

from typing import Any

import torch
from torch import Tensor

from mrope.rotary import eager
from mrope.rotary.checks import check_ids
from mrope.rotary.kernels import reference
from mrope.rotary.kernels.contract import Rotation, Tensors, count_rows, decode_angles

_OPTIONS = ", ".join(f"{kind.__name__} {name}" for name, kind in Rotation.__annotations__.items())
# Up to these sizes, calling an operator costs more than the kernel gains on fused code.
_FUSED_ELEMENTS, _FUSED_TOKENS = 2**21, 16
_HAVE_KERNELS = ("cpu", "cuda")
_library = torch.library.Library("mrope", "DEF")
_library.define("tabulate(Tensor ids, str angles) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.define(
    f"rotate(Tensor[] inputs, {_OPTIONS}) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def tabulate(ids: Tensor, angles: str) -> Tensor:
    if torch.compiler.is_dynamo_compiling() and ids.device.type in _HAVE_KERNELS:
        from mrope.rotary import traced

        traced.make_constants(angles, count_rows(ids), ids.device)
    return torch.ops.mrope.tabulate.default(ids, angles)  # type: ignore[no-any-return]


def rotate(inputs: Tensors, how: Rotation) -> tuple[Tensor, Tensor]:
    q, k = torch.ops.mrope.rotate.default(list(inputs), *how)
    return q, k


def pays_to_rotate(q: Tensor, k: Tensor) -> bool:
    """Whether the kernel gains more than it loses by being opaque to the compiler."""
    return q.device.type in _HAVE_KERNELS and not _is_compiled_small(q.numel() + k.numel(), _FUSED_ELEMENTS)


def pays_to_tabulate(ids: Tensor) -> bool:
    return ids.device.type not in _HAVE_KERNELS or not _is_compiled_small(ids[0].numel(), _FUSED_TOKENS)


def _is_compiled_small(size: int, most: int) -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow, but loaded by now

    # A plain comparison would guard on a dynamic length, and recompile when it is crossed.
    return statically_known_true(size <= most)


def remember(ctx: Any, inputs: Tensors, how: Rotation, outputs: Tensors) -> None:
    """Keep what the backward pass needs: the table, and with a norm every input."""
    ctx.how = how
    ctx.save_for_backward(*(inputs if len(inputs) > 3 else inputs[2:]))
    if inputs[0].requires_grad and inputs[1].requires_grad:
        return
    # A frozen side stays frozen, which spares attention its gradient.
    for side in (0, 1):
        if not (inputs[side].requires_grad or (len(inputs) > 3 and inputs[3 + side].requires_grad)):
            ctx.mark_non_differentiable(outputs[side])


def _tabulate(ids: Tensor, angles: str) -> Tensor:
    axes = decode_angles(angles, 3)[0]
    check_ids("ids", ids, "".join("thw"[axis] for axis in sorted(set(axes))))
    return eager.tabulate(ids, angles).contiguous()


def _fake_table(ids: Tensor, angles: str) -> Tensor:
    return ids.new_empty(*ids.shape[1:], 2, len(decode_angles(angles, 3)[0]), dtype=torch.float32)


def _rotate(inputs: list[Tensor], *options: Any) -> list[Tensor]:
    """Three or five inputs rotate; seven run the norm's backward pass. See `Launch`."""
    tensors, how = tuple(inputs), Rotation(*options)
    plan = eager.plan_for(tensors, how, False)
    if plan.launch:
        return list(plan.run(tensors))
    fallback = reference.norm_backward if len(inputs) > 5 else reference.rotate
    results = plan.run(tensors) if plan.has_kernel else fallback(tensors, how)
    return [output.copy_(result) for output, result in zip(_allocate(inputs), results, strict=True)]


def _allocate(inputs: list[Tensor], *options: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in inputs[:2] + (inputs[3:5] if len(inputs) > 5 else [])]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    remember(ctx, tuple(inputs[0]), Rotation(*inputs[1:]), tuple(output))


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor | None] | None, ...]:
    saved, how = ctx.saved_tensors, ctx.how
    if len(saved) == 1:
        results = list(rotate((*grads, *saved), how.inverted()))
    elif torch.is_grad_enabled():
        results = list(reference.norm_backward((*saved, *grads), how))
    else:
        results = torch.ops.mrope.rotate.default([*saved, *grads], *how)
    return [*results[:2], None, *results[2:]], *[None] * len(how)


_library.impl("tabulate", _tabulate, "CompositeExplicitAutograd")
_library.impl("rotate", _rotate, "CompositeExplicitAutograd")
torch.library.register_fake("mrope::tabulate", _fake_table, lib=_library)
torch.library.register_fake("mrope::rotate", _allocate, lib=_library)
torch.library.register_autograd("mrope::rotate", _backward, setup_context=_setup_context, lib=_library)
