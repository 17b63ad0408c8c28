"""Checks on types, shapes, dtypes and devices. They read no data, so they also run under tracing."""

import torch
from torch import Tensor

from mrope.rotary.kernels.contract import Inputs, NormBackward, Options, Rotate

_NAMES = {
    "q_weight": "norm.q_weight",
    "k_weight": "norm.k_weight",
    "q_grad": "q's gradient",
    "k_grad": "k's gradient",
}
MAX_TOKENS = 2**30
MAX_HEADS = 2**16
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# 16-bit floats are left out: such ids lost their low digits before they got here.
_ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.float32, torch.float64)
_FLOAT32_MAX = torch.finfo(torch.float32).max


def name_of(field: str) -> str:
    """What the caller knows one of the inputs as."""
    return _NAMES.get(field, field)


def check_dense(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise ValueError(f"{name} must be a dense tensor; got {'a nested one' if x.is_nested else x.layout}")
    return x


def check_ids(name: str, ids: object, axes_read: str) -> Tensor:
    ids = check_dense(name, ids)
    if ids.dim() not in (2, 3) or (ids.shape[0] != 3 and ids.shape[0] != len(axes_read)):
        rows = "3 rows (t, h, w)"
        if axes_read != "thw":
            rows += f" or {len(axes_read)} ({', '.join(axes_read)})"
        raise ValueError(
            f"{name} must be [axes, batch, seq] or [axes, tokens] with {rows}; got shape {tuple(ids.shape)}"
        )
    if ids.dtype not in _ID_DTYPES:
        raise ValueError(f"{name} must hold integers, float32 or float64; got {ids.dtype}")
    if ids.requires_grad:
        raise ValueError(f"{name} must not require grad: positions get no gradient, so detach them")
    _check_tokens(name, ids.shape[1:])
    return ids


def check_rotation(inputs: Inputs, options: Options) -> None:
    q, k, table = inputs.q, inputs.k, inputs.table
    for field, x in zip(inputs._fields, inputs, strict=True):
        name = name_of(field)
        check_dense(name, x)
        if x.dtype not in _FLOATS:
            raise ValueError(f"{name} must be float32, bfloat16, float16 or float64; got {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}; got {x.device}")
    if k.dtype != q.dtype:
        raise ValueError(f"k must have q's dtype, {q.dtype}; got {k.dtype}")
    _check_table(table, options)
    q_tokens = check_heads("q", q, table, options)
    if (k_tokens := check_heads("k", k, table, options)) != q_tokens:
        raise ValueError(f"k must have q's batch and length, {q_tokens}; got {k_tokens}")
    if not isinstance(inputs, Rotate):
        _check_norm(inputs.q_weight, inputs.k_weight, options)
    if isinstance(inputs, NormBackward):
        for name, grad, x in ((name_of("q_grad"), inputs.q_grad, q), (name_of("k_grad"), inputs.k_grad, k)):
            if grad.shape != x.shape or grad.dtype != x.dtype:
                raise ValueError(
                    f"{name} must be {x.dtype} {tuple(x.shape)}; got {grad.dtype} {tuple(grad.shape)}"
                )


def check_heads(name: str, x: Tensor, table: Tensor, options: Options) -> tuple[int, ...]:
    """Check q or k against the table's tokens, and return its own."""
    expected = tuple(table.shape[:-2])
    flat = len(expected) == 1
    if flat and x.dim() == 2 and not options.heads_first:
        heads, tokens = x.shape[1] // options.head_dim, (x.shape[0],)
        fits = x.shape[1] % options.head_dim == 0
    elif x.dim() == len(expected) + 2:
        heads, seq = (x.shape[-3], x.shape[-2]) if options.heads_first else (x.shape[-2], x.shape[-3])
        tokens = (*x.shape[:-3], seq)  # type: ignore[assignment]
        fits = x.shape[-1] == options.head_dim
    else:
        fits = False
    if not fits or tokens[-1] != expected[-1] or (expected[0] != tokens[0] and expected[0] != 1):
        batch = "" if flat else "batch, " if expected[0] == 1 else f"batch={expected[0]}, "
        length = f"{'tokens' if flat else 'seq'}={expected[-1]}"
        middle = f"heads, {length}" if options.heads_first else f"{length}, heads"
        form = f"[{batch}{middle}, dim={options.head_dim}]"
        if flat and not options.heads_first:
            form += f" or [{length}, heads * {options.head_dim}]"
        raise ValueError(
            f"{name} must be {form} for these ids with heads_first={options.heads_first}; "
            f"got {tuple(x.shape)}"
        )
    if heads > MAX_HEADS:
        raise ValueError(f"{name} may have at most {MAX_HEADS} heads; got {heads}")
    kv_heads = len(options.head_axes)
    if kv_heads and (heads != kv_heads if name == "k" else heads % kv_heads):
        count = f"{kv_heads}" if name == "k" else f"a multiple of {kv_heads}"
        raise ValueError(f"{name} must have {count} heads for head_axes={options.head_axes!r}; got {heads}")
    _check_tokens(name, tokens)
    return tokens


def _check_tokens(name: str, tokens: tuple[int, ...]) -> None:
    # Under tracing, a bound on a dynamic length would become a guard that export refuses.
    count = tokens[0] * tokens[1] if len(tokens) == 2 else tokens[0]
    if not torch.compiler.is_compiling() and count > MAX_TOKENS:
        raise ValueError(f"{name} may cover at most {MAX_TOKENS} tokens in one call; got {count}")


def _check_table(table: Tensor, options: Options) -> None:
    runs = len(options.runs()) - 1
    if (
        table.dim() not in (3, 4)
        or table.shape[-2] != 2
        or not 0 < 2 * table.shape[-1] <= options.head_dim * runs
        or table.shape[-1] % runs
        or table.dtype not in (torch.float32, torch.float64)
        or table.requires_grad
    ):
        raise ValueError(f"table must come from Rope.table; got {table.dtype} values of {tuple(table.shape)}")


def _check_norm(q_weight: Tensor, k_weight: Tensor, options: Options) -> None:
    for name, weight in (("norm.q_weight", q_weight), ("norm.k_weight", k_weight)):
        if weight.shape != (options.head_dim,):
            raise ValueError(f"{name} must have shape ({options.head_dim},); got {tuple(weight.shape)}")
    if k_weight.dtype != q_weight.dtype:
        raise ValueError(f"norm.k_weight must have q_weight's dtype, {q_weight.dtype}; got {k_weight.dtype}")
    if not isinstance(options.eps, int | float) or not 0 <= options.eps <= _FLOAT32_MAX:
        raise ValueError(f"norm.eps must be a finite number, 0 or more; got {options.eps!r}")
    if not isinstance(options.offset, int | float) or not -_FLOAT32_MAX <= options.offset <= _FLOAT32_MAX:
        raise ValueError(f"norm.offset must be a finite number; got {options.offset!r}")
