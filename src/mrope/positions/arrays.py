"""Tensors, NumPy arrays and lists as NumPy arrays, at one transfer each."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
CPU = torch.device("cpu")
_KIND_NAMES = {"iu": "integers", "iuf": "numbers", "biuf": "zeros and ones"}


def to_array(name: str, value: object, kinds: str = "iu") -> Array:
    """`value` on the host, if its NumPy dtype kind is among `kinds`. It may share the caller's memory."""
    try:
        if isinstance(value, torch.Tensor):
            # NumPy has no bfloat16, and fp16 is too coarse to compute times in.
            narrow = value.dtype in (torch.bfloat16, torch.float16)
            array = (value.float() if narrow else value).numpy(force=True)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            return to_array(name, torch.stack(value), kinds)
        else:
            array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array, with rows of one length; got: {error}") from error
    if array.dtype.kind not in kinds:
        if not array.size:
            return array.astype(np.int64)
        raise ValueError(f"{name} must hold {_KIND_NAMES[kinds]}; got {array.dtype}")
    return array


def to_indices(name: str, value: object, high: int) -> Array:
    """`value` as int64, if all of it is from 0 to `high`."""
    array = to_array(name, value)
    outside = array[(array < 0) | (array > high)]
    if outside.size:
        raise ValueError(f"{name} must be from 0 to {high}; got {outside[0]}")
    return array.astype(np.int64)


def check_mask(name: str, mask: Array) -> None:
    if (invalid := mask[(mask != 0) & (mask != 1)]).size:
        raise ValueError(f"{name} must hold 0 or 1; got {invalid[0]}")


def to_tensor(array: Array, device: torch.device | str) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device)


def device_for(device: torch.device | str, float64: bool) -> torch.device | str:
    """Where positions that are meant for `device` go. MPS has no float64, and float32 would move them."""
    return CPU if float64 and torch.device(device).type == "mps" else device


def device_of(value: object) -> torch.device:
    return value.device if isinstance(value, torch.Tensor) else CPU
