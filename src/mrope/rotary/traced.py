"""Functions that `torch.compile` runs while it traces, keeping their results as constants.

Marking them imports the compiler, which takes a second. So this module is imported only under tracing.
"""

import torch
from torch.compiler import assume_constant_result

from mrope.rotary import kernels
from mrope.rotary.kernels import angles


@assume_constant_result
def is_exporting() -> bool:
    """Traced in the ordinary way, torch 2.11 also answers True inside `torch.compile`."""
    return torch.compiler.is_exporting()


@assume_constant_result
def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return kernels.select(device, dtype) is not None


@assume_constant_result
def keep_constants(encoded: str, id_rows: int, device: torch.device) -> None:
    """Under "reduce-overhead", a graph's first run fails if it allocates a tensor that is then kept."""
    angles.kept_constants(encoded, id_rows, device, False)
