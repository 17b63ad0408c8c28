"""The reference, which defines the operation, and a kernel for each kind of device that has one."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch

from mrope.rotary.kernels.contract import Backend


@cache
def select(device: torch.device, dtype: torch.dtype) -> Backend | None:
    """The kernels for such tensors, imported on first use; None where only the reference serves."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    if device.type == "cpu":
        from mrope.rotary.kernels import cpu

        return cpu if cpu.supports(dtype) else None
    if device.type == "cuda" and find_spec("triton") and torch.cuda.get_device_capability(device) >= (8, 0):
        try:
            from mrope.rotary.kernels import gpu

            gpu.start_driver()
        # Triton builds its launcher with a C compiler, Python's headers and libcuda. Slim images lack some,
        # and each fails with an error of another kind.
        except Exception as error:
            warnings.warn(f"mrope uses its slower reference: Triton could not start ({error})", stacklevel=2)
            return None
        return gpu
    return None
