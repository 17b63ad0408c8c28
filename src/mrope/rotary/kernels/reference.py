"""The operation in plain PyTorch. Inputs and outputs are those of `Launch`."""

import math

import torch
from torch import Tensor

from mrope.rotary.kernels.contract import Rotation, Tensors, count_rows, decode_angles
from mrope.spec.stretch import stretched


def tabulate(ids: Tensor, angles: str, dtype: torch.dtype = torch.float32) -> Tensor:
    if ids.device.type == "mps":  # it has no float64
        return tabulate(ids.cpu(), angles, dtype).to(ids.device)
    rows, rates, amplitude, stretch = decode_angles(angles, count_rows(ids))
    positions = ids.movedim(0, -1).double().index_select(-1, torch.tensor(rows, device=ids.device))
    turns = positions * torch.tensor(rates, dtype=torch.float64, device=ids.device)
    if stretch and ids.numel():
        per_pair = torch.tensor(stretch[2:], dtype=torch.float64, device=ids.device)
        turns = turns * stretch_for(ids, stretch[0], stretch[1], per_pair)
    # Dropping whole turns in float64 leaves an angle small enough for float32.
    angle = ((turns - turns.round()) * math.tau).to(dtype)
    return torch.stack((angle.cos(), angle.sin()), dim=-2) * amplitude


def stretch_for(ids: Tensor, original_length: int, factor: float, per_pair: Tensor) -> Tensor:
    """Each pair's multiplier, found without waiting for the device. `per_pair` has jumps, then powers."""
    length = ids.amax(tuple(range(ids.dim()))).double() + 1
    return stretched(length, original_length, factor, per_pair[0], per_pair[1])  # type: ignore[no-any-return]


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
    head_axis, runs = -3 if how.heads_first else -2, how.runs()
    pairs = table.shape[-1] // (len(runs) - 1)
    table = table.to(x.dtype).unflatten(-1, (len(runs) - 1, pairs)).movedim(-2, head_axis - 1)
    if how.head_axes:
        group = x.shape[head_axis] // runs[-1]
        run_of_head = [run for run in range(len(runs) - 1) for _ in range(runs[run], runs[run + 1])]
        table = table.index_select(head_axis - 1, torch.tensor(run_of_head, device=x.device))
        table = table.repeat_interleave(group, head_axis - 1)
    cos, sin = table.unbind(-2)
    if how.inverse:
        sin = -sin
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
