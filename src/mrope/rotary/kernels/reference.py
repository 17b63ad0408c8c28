"""The operations in plain PyTorch. They define what the kernels compute, and serve where there is none."""

import torch
from torch import Tensor

from mrope.rotary.kernels.contract import Inputs, NormBackward, NormRotate, Options, Tensors


def run(inputs: Inputs, options: Options, *, direct: bool = False) -> Tensors:
    """`direct` writes straight into the outputs, which saves memory but hides the work from autograd."""
    table = inputs.table
    if isinstance(inputs, NormBackward):
        q_grad, q_weight_grad = _norm_backward(
            inputs.q, table, inputs.q_weight, inputs.q_grad, options, direct
        )
        k_grad, k_weight_grad = _norm_backward(
            inputs.k, table, inputs.k_weight, inputs.k_grad, options, direct
        )
        return q_grad, k_grad, q_weight_grad, k_weight_grad
    q_weight, k_weight = (
        (inputs.q_weight, inputs.k_weight) if isinstance(inputs, NormRotate) else (None, None)
    )
    return (
        _forward(inputs.q, table, q_weight, options, direct),
        _forward(inputs.k, table, k_weight, options, direct),
    )


def _forward(x: Tensor, table: Tensor, weight: Tensor | None, options: Options, direct: bool) -> Tensor:
    heads = _split_heads(x, options)
    # Widened once, so that autograd rounds a gradient once too. Without it, each product widens its factors.
    if weight is not None or not direct:
        heads = _widen(heads)
    if weight is not None:
        unit, gain = heads * _inverse_rms(heads, options), weight.to(heads.dtype) + options.offset
        heads = unit.mul_(gain) if direct else unit * gain
    out = torch.empty_like(x) if direct else None
    rotated = _rotate(heads, table, options, None if out is None else _split_heads(out, options))
    return _narrow(rotated, x) if out is None else out


def _norm_backward(
    x: Tensor, table: Tensor, weight: Tensor, grad: Tensor, options: Options, direct: bool
) -> tuple[Tensor, Tensor]:
    heads, grad = _widen(_split_heads(x, options)), _widen(_split_heads(grad, options))
    grad = _rotate(grad, table, options.inverted(), torch.empty_like(grad) if direct else None)
    scale, gain = _inverse_rms(heads, options), weight.to(heads.dtype) + options.offset
    unit = heads * scale
    weight_grad = (grad * unit).reshape(-1, options.head_dim).sum(0)
    grad = grad.mul_(gain) if direct else grad * gain
    along = (grad * unit).mean(-1, keepdim=True)
    x_grad = torch.addcmul(grad, unit, along, value=-1, out=grad if direct else None) * scale
    return _narrow(x_grad, x), weight_grad.to(weight.dtype)


def _rotate(x: Tensor, table: Tensor, options: Options, out: Tensor | None) -> Tensor:
    cos, sin = _by_head(table.to(torch.promote_types(x.dtype, torch.float32)), x, options).unbind(-2)
    width, sign = 2 * cos.shape[-1], -1 if options.inverse else 1
    a, b = _split_pairs(x, width, options)
    a_out, b_out = (None, None) if out is None else _split_pairs(out, width, options)
    new_a = torch.addcmul(a * cos, b, sin, value=-sign, out=a_out)
    new_b = torch.addcmul(b * cos, a, sin, value=sign, out=b_out)
    if out is not None:
        if width < options.head_dim:
            out[..., width:] = x[..., width:]
        return out
    if options.adjacent:
        rotated = torch.stack((new_a, new_b), dim=-1).reshape(*x.shape[:-1], width)
    else:
        rotated = torch.cat((new_a, new_b), dim=-1)
    return rotated if width == options.head_dim else torch.cat((rotated, x[..., width:]), dim=-1)


def _by_head(table: Tensor, x: Tensor, options: Options) -> Tensor:
    """The table with an axis for the heads, which is of size 1 if they all rotate alike."""
    axis, runs = -4 if options.heads_first else -3, options.runs()
    table = table.unsqueeze(axis)
    if len(runs) == 2:
        return table
    group = x.shape[axis + 1] // runs[-1]
    parts = []
    for run, part in enumerate(table.chunk(len(runs) - 1, -1)):
        shape = [-1] * part.dim()
        shape[axis] = (runs[run + 1] - runs[run]) * group
        parts.append(part.expand(shape))
    return torch.cat(parts, axis)


def _split_pairs(x: Tensor, width: int, options: Options) -> tuple[Tensor, Tensor]:
    if options.adjacent:
        return x[..., 0:width:2], x[..., 1:width:2]
    return x[..., : width // 2], x[..., width // 2 : width]


def _inverse_rms(x: Tensor, options: Options) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + options.eps).rsqrt()


def _split_heads(x: Tensor, options: Options) -> Tensor:
    """A view with one head along the last axis."""
    return x.view(x.shape[0], x.shape[1] // options.head_dim, options.head_dim) if x.dim() == 2 else x


def _widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _narrow(x: Tensor, like: Tensor) -> Tensor:
    return (x.reshape(like.shape) if like.dim() == 2 else x).to(like.dtype)
