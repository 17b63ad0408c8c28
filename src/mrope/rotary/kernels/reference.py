"""The operation in plain PyTorch. Inputs and outputs are those of `Launch`."""

import math

import torch
from torch import Tensor

from mrope.rotary.kernels.contract import Rotation, Tensors, decode_angles


def tabulate(ids: Tensor, angles: str, dtype: torch.dtype = torch.float32) -> Tensor:
    if ids.device.type == "mps":  # it has no float64
        return tabulate(ids.cpu(), angles, dtype).to(ids.device)
    # Spelled as constants, because the size may be symbolic.
    rows, rates, amplitude = decode_angles(angles, 3 if ids.shape[0] == 3 else 2 if ids.shape[0] == 2 else 1)
    positions = ids.movedim(0, -1).double().index_select(-1, torch.tensor(rows, device=ids.device))
    turns = positions * torch.tensor(rates, dtype=torch.float64, device=ids.device)
    # Dropping whole turns in float64 leaves an angle small enough for float32.
    angle = ((turns - turns.round()) * math.tau).to(dtype)
    return torch.stack((angle.cos(), angle.sin()), dim=-2) * amplitude


def rotate(inputs: Tensors, how: Rotation) -> tuple[Tensor, Tensor]:
    def rotate_one(side: int) -> Tensor:
        x = _widen(inputs[side], how)
        if len(inputs) > 3:
            x = x * _inverse_rms(x, how) * (inputs[3 + side].to(x.dtype) + how.offset)
        return _narrow(_turn(x, inputs[2], how), inputs[side])

    return rotate_one(0), rotate_one(1)


def norm_backward(inputs: Tensors, how: Rotation) -> Tensors:
    def differentiate(side: int) -> tuple[Tensor, Tensor]:
        x, weight = _widen(inputs[side], how), inputs[3 + side]
        grad = _turn(_widen(inputs[5 + side], how), inputs[2], how.inverted())
        scale = _inverse_rms(x, how)
        unit = x * scale
        gained = grad * (weight.to(x.dtype) + how.offset)
        x_grad = scale * (gained - unit * (gained * unit).mean(-1, keepdim=True))
        return _narrow(x_grad, inputs[side]), (grad * unit).flatten(0, -2).sum(0).to(weight.dtype)

    (q_grad, q_weight_grad), (k_grad, k_weight_grad) = differentiate(0), differentiate(1)
    return q_grad, k_grad, q_weight_grad, k_weight_grad


def _turn(x: Tensor, table: Tensor, how: Rotation) -> Tensor:
    cos, sin = table.to(x.dtype).unsqueeze(-4 if how.heads_first else -3).unbind(-2)
    if how.inverse:
        sin = -sin
    pairs = table.shape[-1]
    if how.adjacent:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        turned = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(-2)
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
    return turned if 2 * pairs == how.head_dim else torch.cat((turned, x[..., 2 * pairs :]), dim=-1)


def _inverse_rms(x: Tensor, how: Rotation) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + how.eps).rsqrt()


def _widen(x: Tensor, how: Rotation) -> Tensor:
    """To at least float32, with one head along the last axis."""
    if x.dim() == 2:
        x = x.unflatten(1, (x.shape[1] // how.head_dim, how.head_dim))
    return x if x.dtype == torch.float64 else x.float()


def _narrow(x: Tensor, like: Tensor) -> Tensor:
    return (x.flatten(1) if like.dim() == 2 else x).to(like.dtype)
