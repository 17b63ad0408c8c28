"""Checking a kernel variant against the reference, on a small input, the first time that a device uses it.

The reference runs on the host, and the inputs come from a generator of their own.
"""

import math
from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor

from mrope.rotary.kernels import angles, fallback, reference
from mrope.rotary.kernels.contract import Job, Strides, Tensors
from mrope.rotary.kernels.gpu import launches

_BATCH = 3
# What float32 arithmetic in another order may cost, as a share of the largest value.
_ARITHMETIC_ERROR = 1e-5


@cache
def passed(*kernel: Hashable) -> set[Hashable]:
    """Where the caller notes which forms of `kernel` have passed."""
    return set()


def try_rotation(job: Job, variant: launches.Variant, unaligned: tuple[bool, ...]) -> bool:
    return _try(job.device, "rotation", lambda: _check_rotation(job, variant, unaligned))


def try_table(device: torch.device, dtype: torch.dtype, pairs: int) -> bool:
    return _try(device, "table", lambda: _check_table(device, dtype, pairs))


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":  # under Triton's interpreter
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _try(device: torch.device, name: str, check: Callable[[], None]) -> bool:
    # A check waits for the card, which a CUDA graph's capture forbids. It is left to a later call.
    if fallback.has_given_up(device) or is_capturing(device):
        return False
    try:
        check()
    except torch.OutOfMemoryError:  # no fault of the kernel's
        raise
    except Exception as error:
        fallback.give_up(
            device, f"the Triton {name} kernel failed its check ({type(error).__name__}: {error})"
        )
        return False
    return True


def _check_rotation(job: Job, variant: launches.Variant, unaligned: tuple[bool, ...]) -> None:
    generator = torch.Generator("cpu").manual_seed(0)

    def random(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, device="cpu", generator=generator).to(dtype)

    # Sizes and strides are no part of the variant, so a small dense job runs the same machine code.
    dim = variant.dim
    options = job.options._replace(head_dim=dim, heads_first=False, eps=0.25, offset=0.5)
    seq = _length_for(variant.rows // variant.group)
    heads = [(_BATCH, seq, count, dim) for count in job.heads]
    samples = {
        "q": random(job.dtype, *heads[0]),
        "k": random(job.dtype, *heads[1]),
        "table": random(torch.float32, _BATCH, seq, 2, variant.runs * job.pairs),
        "q_weight": random(job.weight_dtype, dim),
        "k_weight": random(job.weight_dtype, dim),
        "q_grad": random(job.dtype, *heads[0]),
        "k_grad": random(job.dtype, *heads[1]),
    }
    on_host = job.operation(*(samples[field] for field in job.operation._fields))
    expected = reference.run(on_host, options)
    strides = tuple(Strides(seq * count * dim, count * dim, dim) for count in job.heads)
    small = job._replace(options=options, batch=_BATCH, seq=seq, table_rows=seq, strides=strides * 3)
    launch = launches.prepare(small, variant)

    def run() -> Tensors:
        inputs = job.operation(
            *(_upload(x, job.device, skip) for x, skip in zip(on_host, unaligned, strict=True))
        )
        outputs = (inputs.q, inputs.k) if job.inplace else _blank_like(expected, job.device)
        launch(inputs, outputs)
        return outputs

    _compare(run, expected)


def _check_table(device: torch.device, dtype: torch.dtype, pairs: int) -> None:
    generator = torch.Generator("cpu").manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator)

    largest = 2**24 if dtype.is_floating_point else min(2**24, torch.iinfo(dtype).max)
    ids = (uniform(3, _BATCH, _length_for(launches.tokens_per_table_tile(pairs))) * largest).to(dtype)
    constants = angles.Constants(torch.arange(pairs, device="cpu") % 3, uniform(pairs) / math.tau, 1.25)
    expected = (angles.cos_and_sin(ids, constants),)
    kernel = launches.prepare_table(ids.shape, ids.stride(), device, pairs, constants.amplitude)

    def run() -> Tensors:
        outputs = _blank_like(expected, device)
        kernel(ids.to(device), constants.rows.to(device), constants.rates.to(device), *outputs)
        return outputs

    _compare(run, expected)


def _length_for(tokens_per_tile: int) -> int:
    """Enough to need several tiles, and odd, so that the last is only partly filled."""
    return max(3, tokens_per_tile // 2 | 1)


def _compare(run: Callable[[], Tensors], expected: Tensors) -> None:
    for launcher in ("Triton's launcher", "the cached launcher"):  # A `Kernel` uses them in this order.
        for result, wanted in zip(run(), expected, strict=True):
            found, exact = result.cpu().float(), wanted.float()
            largest = exact.abs().max() if exact.numel() else 0
            allowed = exact.abs() * torch.finfo(wanted.dtype).eps + largest * _ARITHMETIC_ERROR
            if wrong := exact.numel() - int(((found - exact).abs() <= allowed).sum()):
                raise ArithmeticError(f"{wrong} of {exact.numel()} values are wrong through {launcher}")


def _upload(x: Tensor, device: torch.device, unaligned: bool) -> Tensor:
    buffer = torch.empty(x.numel() + unaligned, dtype=x.dtype, device=device)
    return buffer[int(unaligned) :].view(x.shape).copy_(x)


def _blank_like(tensors: Tensors, device: torch.device) -> Tensors:
    """NaN shows up whatever a kernel leaves unwritten."""
    return tuple(torch.full(x.shape, math.nan, dtype=x.dtype, device=device) for x in tensors)
