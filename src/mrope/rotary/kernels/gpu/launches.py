"""Tile sizes, and launches that skip Triton's per-call inspection of arguments."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from mrope.rotary import internals
from mrope.rotary.kernels.contract import Job, Launch, Rotate, Tensors
from mrope.rotary.kernels.gpu import device

VECTOR_BYTES = 16
_WARPS = 4
_PAIRS_PER_TILE = _WARPS * 32 * 8
# So many programs of the backward pass fit in a multiprocessor's registers: 660 on an H100. With more, some
# would wait for a second wave.
BACKWARD_PROGRAMS_PER_PROCESSOR = 5


class Kernel:
    """A Triton kernel with its grid and all its arguments but the leading tensors."""

    def __init__(self, source: Any, on: torch.device, programs: int, warps: int, *arguments: float) -> None:
        self.source, self.programs, self.arguments = source, programs, arguments
        # Triton 3.10 stops fusing multiplications with additions unless it is asked to.
        self.options = {"num_warps": warps, "enable_fp_fusion": True}
        self._index = -1 if on.index is None else on.index
        self._compiled: Any = None

    def __call__(self, *tensors: Tensor | None) -> None:
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        aligned = math.gcd(*addresses) % VECTOR_BYTES == 0
        if self._compiled and aligned and internals.current_cuda_device() == self._index:
            self._compiled(*addresses, *self.arguments, stream=internals.current_cuda_stream(self._index))
            return
        grid = (self.programs, 1, 1)
        with torch.cuda.device(self._index):
            compiled = self.source[grid](*tensors, *self.arguments, **self.options)
            if aligned and compiled:  # the interpreter compiles nothing
                self._compiled = compiled[grid]


class Variant(NamedTuple):
    """The compile-time arguments of `device.rotate`, in its order."""

    stride_unit: int
    q_groups: int
    k_groups: int
    group: int
    rows: int
    parts: int
    dim: int
    pairs: int
    adjacent: bool
    lanes: int
    norm: bool
    backward: bool
    runs: int
    second_run: int
    third_run: int
    fourth_run: int


def choose_variant(job: Job) -> Variant:
    dim = job.width
    lanes, parts = triton.next_power_of_2(dim // 2), 1
    # Lanes come in powers of two, so 36 or 40 pairs would leave many of 64 idle. Such a head is cut into
    # parts that fill their lanes, unless a norm needs it whole.
    if not job.norm and dim == 2 * job.pairs and job.pairs % 4 == 0:
        lanes = math.gcd(lanes, job.pairs)
        parts = job.pairs // lanes
    rows = max(1, _PAIRS_PER_TILE // lanes)
    group = math.gcd(rows, *job.heads)
    strides = [stride for strides in job.strides for stride in strides]
    later_runs = job.options.runs()[1:]
    second, third, fourth = (later_runs + later_runs[-1:] * 2)[
        :3
    ]  # padded with the end, which no head reaches
    return Variant(
        math.gcd(VECTOR_BYTES // job.dtype.itemsize, dim, *strides),
        job.heads[0] // group, job.heads[1] // group, group, rows, parts,
        dim, job.pairs, job.options.adjacent, lanes, job.norm, job.backward,
        len(later_runs), second, third, fourth,
    )  # fmt: skip


def count_processors(on: torch.device) -> int:
    return torch.cuda.get_device_properties(on).multi_processor_count


def prepare(job: Job, variant: Variant) -> Launch:
    options, tokens, groups = job.options, job.batch * job.seq, variant.q_groups + variant.k_groups
    most = count_processors(job.device) * BACKWARD_PROGRAMS_PER_PROCESSOR if job.backward else 2**30
    tiles = min(triton.cdiv(tokens, variant.rows // variant.group), max(1, most // (groups * variant.parts)))
    programs = tiles * groups * variant.parts
    rotate = Kernel(
        device.rotate, job.device, programs, _WARPS,
        tokens, job.seq, job.table_rows,
        -1.0 if options.inverse else 1.0, float(options.eps), float(options.offset),
        *(stride // variant.stride_unit for strides in job.strides for stride in strides), *variant,
    )  # fmt: skip
    if not job.backward:
        absent = (None,) * (4 if job.operation is Rotate else 2)

        def forward(inputs: Tensors, outputs: Tensors) -> None:
            rotate(*inputs, *absent, *outputs, None)

        return forward

    reduce_weight_grad = Kernel(
        device.reduce_weight_grad, job.device, 2 * triton.cdiv(variant.dim, 8), 8,
        programs, variant.q_groups, variant.k_groups, variant.dim, 1024, 8,
    )  # fmt: skip

    def backward(inputs: Tensors, outputs: Tensors) -> None:
        q_out, k_out, *weight_grads = outputs
        partials = torch.empty(programs, variant.dim, dtype=torch.float32, device=job.device)
        rotate(*inputs, q_out, k_out, partials)
        reduce_weight_grad(partials, *weight_grads)

    return backward


def tokens_per_table_tile(pairs: int) -> int:
    return max(1, 256 // triton.next_power_of_2(pairs))


def prepare_table(
    shape: torch.Size, strides: tuple[int, ...], on: torch.device, pairs: int, amplitude: float
) -> Kernel:
    """For ids of this shape and these strides. It takes the ids, each pair's row and rate, and the table."""
    rows, tokens = tokens_per_table_tile(pairs), shape[1] * shape[2]
    arguments = tokens, shape[2], *strides, amplitude, pairs, triton.next_power_of_2(pairs), rows
    return Kernel(device.tabulate, on, triton.cdiv(tokens, rows), _WARPS, *arguments)
