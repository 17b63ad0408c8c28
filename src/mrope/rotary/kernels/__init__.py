"""The reference, which defines the operations, and a kernel for each kind of device that has one."""

from functools import cache
from importlib.util import find_spec

import torch

from mrope.rotary.kernels.contract import Backend
from mrope.rotary.kernels.fallback import give_up, has_given_up


def select(device: torch.device, dtype: torch.dtype) -> Backend | None:
    """The kernels for such tensors, imported on first use; None where only the reference serves."""
    return None if has_given_up(device) else _load(device, dtype)


@cache
def _load(device: torch.device, dtype: torch.dtype) -> Backend | None:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    try:
        if device.type == "cpu":
            from mrope.rotary.kernels import cpu

            return cpu if cpu.supports(dtype) else None
        if (
            device.type == "cuda"
            and find_spec("triton")
            and torch.cuda.get_device_capability(device) >= (8, 0)
        ):
            from mrope.rotary.kernels import gpu

            gpu.start_driver()
            return gpu
    # Numba refuses a NumPy that is newer than itself. Triton builds its launcher with a C compiler, Python's
    # headers and libcuda; slim images lack some, and each fails with an error of another kind.
    except Exception as error:
        give_up(device, f"{'Numba' if device.type == 'cpu' else 'Triton'} could not start ({error})")
    return None
