"""Causal attention within the segments of one row, from torch's own kernels and with no mask of the row.

q, k and v are `[tokens, heads, width]`. A segment's queries are those of the last of its keys.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import causal_lower_right

from mrope.integrations.hf.segments import Segments
from mrope.rotary import internals

# A masked call also scores the keys that it hides, so it takes only so many queries.
_BLOCK = 1024
_KEY_BLOCK = 4096
Eager = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # The model's own, with heads first and a mask.


class Options(NamedTuple):
    scale: float
    dropout: float
    window: int | None


def attend(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options, eager: Eager | None
) -> Tensor:
    device = q.device.type
    if eager is None and torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        # Autocast reaches neither into an operator nor into all of torch's causal kernels.
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
    shared = segments.shared
    if not torch.compiler.is_compiling() and segments.lengths:
        key_lengths = segments.lengths if shared is None else shared.key_lengths
        return _attend_to_segments(q, k, v, segments.lengths, key_lengths, options, eager)
    key_ids = segments.sample_ids if shared is None else shared.key_ids
    if not internals.HAS_AUTOGRAD_IN_OPERATORS:
        return _attend_outside_graph(q, k, v, segments.sample_ids, key_ids, options)  # type: ignore[no-any-return]
    seed = torch.randint(2**62, (), device="cpu") if options.dropout else None
    return _operator(q, k, v, segments.sample_ids, key_ids, seed, *options)  # type: ignore[no-any-return]


def _attend_to_segments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    key_lengths: Sequence[int],
    options: Options,
    eager: Eager | None = None,
) -> Tensor:
    # Neighbours of one shape go as one batch.
    groups = [(len(list(same)), *shape) for shape, same in groupby(zip(lengths, key_lengths, strict=True))]
    query_sizes = [count * queries for count, queries, _ in groups]
    key_sizes = [count * keys for count, _, keys in groups]
    outputs = []
    for group, *qkv in zip(
        groups, _split(q, query_sizes), _split(k, key_sizes), _split(v, key_sizes), strict=True
    ):
        batch = (x.view(group[0], -1, *x.shape[1:]).transpose(1, 2) for x in qkv)
        outputs.append(_attend_to_batch(*batch, options=options, eager=eager).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _split(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return [x] if len(sizes) == 1 else torch.split(x, sizes)


def _attend_to_batch(q: Tensor, k: Tensor, v: Tensor, *, options: Options, eager: Eager | None) -> Tensor:
    """It takes heads first, and returns tokens first."""
    queries, keys = q.shape[2], k.shape[2]
    window = min(options.window or keys, keys)
    if eager is None and window == keys:
        if queries == keys:
            return _sdpa(q, k, v, None, options)
        if _has_causal_kernel(q):
            return _sdpa(q, k, v, causal_lower_right(queries, keys), options)
        if _can_join_parts(q, options):
            return _attend_by_parts(q, k, v, options.scale)

    outputs, end = [], keys - queries
    for block in q.split(_BLOCK, dim=2):
        first, end = max(end - window + 1, 0), end + block.shape[2]
        mask = _reversed_mask(block.shape[2], end - first, window, q)
        inputs = block.flip(2), k[:, :, first:end], v[:, :, first:end], mask
        outputs.append((_sdpa(*inputs, options) if eager is None else eager(*inputs)).flip(1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _has_causal_kernel(q: Tensor) -> bool:
    """One for fewer queries than keys. The object that asks for it can't be made under a dispatch mode."""
    return q.is_cuda and q.dtype != torch.float64 and not internals.count_dispatch_modes()


def _can_join_parts(q: Tensor, options: Options) -> bool:
    """The sums that join the parts have no gradient."""
    is_plain = q.is_cpu and not torch.is_grad_enabled() and not options.dropout
    return is_plain and internals.attention_with_sums is not None


def _attend_by_parts(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The queries' own keys causally, and the earlier ones in blocks, so that no part needs a mask."""
    earlier, attend = k.shape[2] - q.shape[2], partial(internals.attention_with_sums, q, scale=scale)
    output, log_sums = attend(k[:, :, earlier:], v[:, :, earlier:], is_causal=True)
    output = output.to(log_sums.dtype)
    for keys, values in zip(*(x[:, :, :earlier].split(_KEY_BLOCK, dim=2) for x in (k, v)), strict=True):
        part, own_sums = attend(keys, values)
        output.lerp_(part.to(output.dtype), (own_sums - log_sums).sigmoid().unsqueeze(-1))
        log_sums = torch.logaddexp(log_sums, own_sums)
    result: Tensor = output.to(q.dtype).transpose(1, 2)
    return result


def _reversed_mask(queries: int, keys: int, window: int, like: Tensor) -> Tensor:
    """The mask for queries in reverse order. Each row is then the one before it, moved by one key.

    So all rows are views of one vector, which the CPU kernel reads as it is.
    """
    distances = torch.arange(keys - 1, -queries, -1, device=like.device)
    vector = like.new_zeros(len(distances)).masked_fill((distances < 0) | (distances >= window), -torch.inf)
    return vector.unfold(0, keys, 1)[None, None]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Options) -> Tensor:
    is_grouped = q.shape[1] != k.shape[1]
    if is_grouped and not _takes_grouped_heads(q, k, v, mask, options.dropout):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        is_grouped = False
    output = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=is_grouped
    )
    return output.transpose(1, 2)


def _takes_grouped_heads(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> bool:
    """On a GPU only the flash kernel does, and torch would fall back to unfused code."""
    if not q.is_cuda:
        return q.is_cpu
    return type(mask) is not Tensor and can_use_flash_attention(
        SDPAParams(q, k, v, None, dropout, False, True)
    )


# Compiled code calls an operator that reads the segments when it runs, so one graph serves every batch.
@torch.library.custom_op("mrope::attend_to_segments", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sample_ids: Tensor,
    key_ids: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    with _seeded(seed, q.device):
        options = Options(scale, dropout, window)
        return _attend_to_segments(q, k, v, _lengths(sample_ids), _lengths(key_ids), options).contiguous()


@torch.library.custom_op(
    "mrope::attend_to_segments_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _backward_operator(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sample_ids: Tensor,
    key_ids: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """It runs attention again, since an operator can't keep what torch's kernels saved."""
    with _seeded(seed, q.device), internals.autograd_in_operator():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        options = Options(scale, dropout, window)
        output = _attend_to_segments(q, k, v, _lengths(sample_ids), _lengths(key_ids), options)
        q_grad, k_grad, v_grad = torch.autograd.grad(output, (q, k, v), grad)
    return q_grad.contiguous(), k_grad.contiguous(), v_grad.contiguous()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_outside_graph(
    q: Tensor, k: Tensor, v: Tensor, ids: Tensor, key_ids: Tensor, options: Options
) -> Tensor:
    return _attend_to_segments(q, k, v, _lengths(ids), _lengths(key_ids), options)


def _lengths(ids: Tensor) -> list[int]:
    return ids.unique_consecutive(return_counts=True)[1].tolist()  # type: ignore[no-any-return]


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """Both passes must drop the same weights."""
    if seed is None:
        yield
        return
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type="cuda" if is_cpu else device.type):
        state = torch.Generator(device).manual_seed(int(seed)).get_state()
        if is_cpu:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_operator(grad, *ctx.saved_tensors, *ctx.options), *[None] * 6


_operator.register_fake(lambda q, *rest: q.new_empty(q.shape))
_operator.register_autograd(_backward, setup_context=_save)
_backward_operator.register_fake(lambda grad, *rest: tuple(x.new_empty(x.shape) for x in rest[:3]))
