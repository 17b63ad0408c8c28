"""Checks on types, shapes, dtypes and devices. They read no data, so they also run under tracing."""

import torch
from torch import Tensor

from mrope.rotary.kernels.contract import Rotation, Tensors

NAMES = ("q", "k", "table", "norm.q_weight", "norm.k_weight", "q's gradient", "k's gradient")
MAX_TOKENS = 2**30
MAX_HEADS = 2**16
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# 16-bit floats are left out: such ids lost their low digits before they got here.
_ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.float32, torch.float64)
_FLOAT32_MAX = torch.finfo(torch.float32).max


def check_dense(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise ValueError(f"{name} must be a dense tensor; got {'a nested one' if x.is_nested else x.layout}")
    return x


def check_ids(name: str, ids: object, axes_read: str) -> Tensor:
    ids = check_dense(name, ids)
    if ids.dim() not in (2, 3) or (ids.shape[0] != 3 and ids.shape[0] != len(axes_read)):
        rows = "3 rows (t, h, w)" + (f" or {len(axes_read)} ({', '.join(axes_read)})" * (axes_read != "thw"))
        raise ValueError(
            f"{name} must be [axes, batch, seq] or [axes, tokens] with {rows}; got shape {tuple(ids.shape)}"
        )
    if ids.dtype not in _ID_DTYPES:
        raise ValueError(f"{name} must hold integers, float32 or float64; got {ids.dtype}")
    if ids.requires_grad:
        raise ValueError(f"{name} must not require grad: positions get no gradient, so detach them")
    _check_tokens(name, ids.shape[1:])
    return ids


def check_rotation(inputs: Tensors, how: Rotation) -> None:
    for name, x in zip(NAMES, inputs, strict=False):
        check_dense(name, x)
        if x.dtype not in _FLOATS:
            raise ValueError(f"{name} must be float32, bfloat16, float16 or float64; got {x.dtype}")
        if x.device != inputs[0].device:
            raise ValueError(f"{name} must be on q's device, {inputs[0].device}; got {x.device}")
    q, k, table = inputs[:3]
    if k.dtype != q.dtype:
        raise ValueError(f"k must have q's dtype, {q.dtype}; got {k.dtype}")
    _check_table(table, how)
    q_tokens = check_heads("q", q, table, how)
    if (k_tokens := check_heads("k", k, table, how)) != q_tokens:
        raise ValueError(f"k must have q's batch and length, {q_tokens}; got {k_tokens}")
    if len(inputs) > 3:
        _check_norm(inputs[3], inputs[4], how)
    for name, grad, x in zip(NAMES[5:], inputs[5:], (q, k), strict=False):
        if grad.shape != x.shape or grad.dtype != x.dtype:
            raise ValueError(
                f"{name} must be {x.dtype} {tuple(x.shape)}; got {grad.dtype} {tuple(grad.shape)}"
            )


def check_heads(name: str, x: Tensor, table: Tensor, how: Rotation) -> tuple[int, ...]:
    """Check q or k against the table's tokens, and return its own."""
    expected = tuple(table.shape[:-2])
    flat = len(expected) == 1
    if flat and x.dim() == 2 and not how.heads_first:
        heads, tokens = x.shape[1] // how.head_dim, (x.shape[0],)
        fits = x.shape[1] % how.head_dim == 0
    elif x.dim() == len(expected) + 2:
        heads, seq = (x.shape[-3], x.shape[-2]) if how.heads_first else (x.shape[-2], x.shape[-3])
        tokens = (*x.shape[:-3], seq)  # type: ignore[assignment]
        fits = x.shape[-1] == how.head_dim
    else:
        fits = False
    if not fits or tokens[-1] != expected[-1] or (expected[0] != tokens[0] and expected[0] != 1):
        batch = "" if flat else "batch, " if expected[0] == 1 else f"batch={expected[0]}, "
        length = f"{'tokens' if flat else 'seq'}={expected[-1]}"
        form = f"[{batch}{f'heads, {length}' if how.heads_first else f'{length}, heads'}, dim={how.head_dim}]"
        if flat and not how.heads_first:
            form += f" or [{length}, heads * {how.head_dim}]"
        raise ValueError(
            f"{name} must be {form} for these ids with heads_first={how.heads_first}; got {tuple(x.shape)}"
        )
    if heads > MAX_HEADS:
        raise ValueError(f"{name} may have at most {MAX_HEADS} heads; got {heads}")
    kv_heads = len(how.head_axes)
    if kv_heads and (heads != kv_heads if name == "k" else heads % kv_heads):
        count = f"{kv_heads}" if name == "k" else f"a multiple of {kv_heads}"
        raise ValueError(f"{name} must have {count} heads for head_axes={how.head_axes!r}; got {heads}")
    _check_tokens(name, tokens)
    return tokens


def _check_tokens(name: str, tokens: tuple[int, ...]) -> None:
    # Under tracing, a bound on a dynamic length would become a guard that export refuses.
    count = tokens[0] * tokens[1] if len(tokens) == 2 else tokens[0]
    if not torch.compiler.is_compiling() and count > MAX_TOKENS:
        raise ValueError(f"{name} may cover at most {MAX_TOKENS} tokens in one call; got {count}")


def _check_table(table: Tensor, how: Rotation) -> None:
    runs = len(how.runs()) - 1
    if (
        table.dim() not in (3, 4)
        or table.shape[-2] != 2
        or not 0 < 2 * table.shape[-1] <= how.head_dim * runs
        or table.shape[-1] % runs
        or table.dtype not in (torch.float32, torch.float64)
        or table.requires_grad
    ):
        raise ValueError(f"table must come from Rope.table; got {table.dtype} values of {tuple(table.shape)}")


def _check_norm(q_weight: Tensor, k_weight: Tensor, how: Rotation) -> None:
    for name, weight in zip(NAMES[3:5], (q_weight, k_weight), strict=True):
        if weight.shape != (how.head_dim,):
            raise ValueError(f"{name} must have shape ({how.head_dim},); got {tuple(weight.shape)}")
    if k_weight.dtype != q_weight.dtype:
        raise ValueError(f"norm.k_weight must have q_weight's dtype, {q_weight.dtype}; got {k_weight.dtype}")
    if not isinstance(how.eps, int | float) or not 0 <= how.eps <= _FLOAT32_MAX:
        raise ValueError(f"norm.eps must be a finite number, 0 or more; got {how.eps!r}")
    if not isinstance(how.offset, int | float) or not -_FLOAT32_MAX <= how.offset <= _FLOAT32_MAX:
        raise ValueError(f"norm.offset must be a finite number; got {how.offset!r}")
