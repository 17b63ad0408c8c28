"""Functions that `torch.compile` runs while it traces, keeping their results as constants.

Marking them imports the compiler, which takes a second. So this module is imported only under tracing.
"""

from typing import Any

import torch
from torch.compiler import assume_constant_result

from mrope.rotary import eager
from mrope.rotary.kernels import contract


@assume_constant_result
def is_exporting() -> bool:
    """Traced in the ordinary way, torch 2.11 also answers True inside `torch.compile`."""
    return torch.compiler.is_exporting()


@assume_constant_result
def decode_angles(angles: str, id_rows: int) -> Any:
    return contract.decode_angles(angles, id_rows)


@assume_constant_result
def make_constants(angles: str, id_rows: int, device: torch.device) -> None:
    """Under "reduce-overhead", a graph's first run fails if it allocates a tensor that is then kept."""
    eager.constants(angles, id_rows, device)
