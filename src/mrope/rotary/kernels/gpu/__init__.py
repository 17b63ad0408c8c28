"""The GPU backend. No variant of a kernel sees a caller's tensors before it has passed a check."""

from functools import lru_cache

import torch
import triton
from torch import Tensor

from mrope.rotary.kernels import angles, reference
from mrope.rotary.kernels.contract import Job, Launch, Tensors
from mrope.rotary.kernels.gpu import first_use, launches

NAME = "triton"


def start_driver() -> None:
    triton.runtime.driver.active.get_current_target()


def prepare(job: Job) -> Launch:
    variant = launches.choose_variant(job)
    launch = launches.prepare(job, variant)
    passed = first_use.passed(job.device, job.dtype, job.weight_dtype, job.inplace, variant)

    def launch_if_checked(inputs: Tensors, outputs: Tensors) -> None:
        # Triton also compiles anew for each pattern of addresses that are off its grid.
        unaligned = tuple([x.data_ptr() % launches.VECTOR_BYTES != 0 for x in inputs])
        if unaligned not in passed and first_use.try_rotation(job, variant, unaligned):
            passed.add(unaligned)
        if unaligned in passed:
            launch(inputs, outputs)
            return
        results = reference.run(job.operation(*inputs), job.options, direct=True)
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)

    return launch_if_checked


def tabulate(ids: Tensor, rows: Tensor, rates: Tensor, amplitude: float, table: Tensor) -> None:
    variant = ids.dtype, rates.shape[0]
    passed = first_use.passed(ids.device)
    if variant not in passed and first_use.try_table(ids.device, *variant):
        passed.add(variant)
    if variant in passed:
        _table_kernel(ids.shape, ids.stride(), ids.device, *variant, amplitude)(ids, rows, rates, table)
    else:
        table.copy_(angles.cos_and_sin(ids, angles.Constants(rows, rates, amplitude)).view_as(table))


@lru_cache(maxsize=256)
def _table_kernel(
    shape: torch.Size,
    strides: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype,
    pairs: int,
    amplitude: float,
) -> launches.Kernel:
    """`dtype` only keeps apart kernels that were compiled for different ids."""
    return launches.prepare_table(shape, strides, device, pairs, amplitude)
