"""The GPU backend: tile sizes, and launches that skip Triton's per-call inspection of arguments."""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from mrope.rotary import internals
from mrope.rotary.kernels.contract import Job, Launch, Tensors
from mrope.rotary.kernels.gpu import device

NAME = "triton"
_VECTOR_BYTES = 16
# Fixed rather than read off the card, so that the order of a weight gradient's sum is too.
_BACKWARD_PROGRAMS = 1056


def start_driver() -> None:
    triton.runtime.driver.active.get_current_target()


class Kernel:
    """A Triton kernel with its grid and all its arguments but the leading tensors."""

    def __init__(self, source: Any, on: torch.device, programs: int, warps: int, *arguments: float) -> None:
        self.source, self.programs, self.warps, self.arguments = source, programs, warps, arguments
        self._index = -1 if on.index is None else on.index
        self._compiled: Any = None

    def __call__(self, *tensors: Tensor | None) -> None:
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        aligned = math.gcd(*addresses) % _VECTOR_BYTES == 0
        if self._compiled and aligned and internals.current_cuda_device() == self._index:
            self._compiled(*addresses, *self.arguments, stream=internals.current_cuda_stream(self._index))
            return
        grid = (self.programs, 1, 1)
        with torch.cuda.device(self._index):
            compiled = self.source[grid](*tensors, *self.arguments, num_warps=self.warps)
            if aligned and compiled:  # the interpreter compiles nothing
                self._compiled = compiled[grid]


def tiling(job: Job, lanes: int) -> tuple[int, int, int]:
    """Warps, heads per tile, and the most programs."""
    warps = 4
    return warps, max(1, warps * 32 * 8 // lanes), _BACKWARD_PROGRAMS if job.backward else 2**30


def prepare(job: Job) -> Launch:
    how, dim, norm = job.how, job.width, job.weight_dtype is not None
    lanes = triton.next_power_of_2(dim // 2)
    warps, rows, most_programs = tiling(job, lanes)
    group = math.gcd(rows, *job.heads)
    q_groups, k_groups = (heads // group for heads in job.heads)
    tokens = job.batch * job.seq
    tiles = min(triton.cdiv(tokens, rows // group), max(1, most_programs // (q_groups + k_groups)))
    programs = tiles * (q_groups + k_groups)
    strides = [stride for strides in job.strides for stride in strides] + [0] * (0 if job.backward else 6)
    unit = math.gcd(_VECTOR_BYTES // job.dtype.itemsize, dim, *strides)
    later_runs = how.runs()[1:]  # padded below with the end, which no head reaches
    rotate = Kernel(
        device.rotate, job.device, programs, warps,
        tokens, job.seq, job.table_rows, -1.0 if how.inverse else 1.0, float(how.eps), float(how.offset),
        *(stride // unit for stride in strides),
        unit, q_groups, k_groups, group, rows, dim, job.pairs, how.adjacent, lanes, norm, job.backward,
        len(later_runs), *(later_runs + later_runs[-1:] * 2)[:3],
    )  # fmt: skip
    if not job.backward:
        absent = (None,) * (2 if norm else 4)
        return lambda inputs, outputs: rotate(*inputs, *absent, *outputs, None)

    add_shares = Kernel(
        device.add_shares, job.device, 2 * triton.cdiv(dim, 8), 8, programs, q_groups, k_groups, dim, 1024, 8
    )

    def launch(inputs: Tensors, outputs: Tensors) -> None:
        shares = torch.empty(programs, dim, dtype=torch.float32, device=job.device)
        rotate(*inputs, *outputs[:2], shares)
        add_shares(shares, *outputs[2:])

    return launch


def tabulate(ids: Tensor, rates: Tensor, amplitude: float, table: Tensor) -> None:
    _table_kernel(ids.shape, ids.stride(), ids.dtype, ids.device, rates.shape[1], amplitude)(
        ids, rates, table
    )


@lru_cache(maxsize=256)
def _table_kernel(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    on: torch.device,
    pairs: int,
    amplitude: float,
) -> Kernel:
    """`dtype` only keeps apart kernels that were compiled for different ids."""
    lanes = triton.next_power_of_2(pairs)
    rows, tokens = max(1, 256 // lanes), shape[1] * shape[2]
    arguments = tokens, shape[2], *strides, amplitude, pairs, lanes, rows
    return Kernel(device.tabulate, on, triton.cdiv(tokens, rows), 4, *arguments)
