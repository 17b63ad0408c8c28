"""The one input that reveals a rotation.

It does not depend on any answer, so it can be written to a file and run by a program in another language.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mrope.analysis.formatting import format_error
from mrope.spec import MAX_HEAD_DIM
from mrope.spec.numbers import check_int

Array = NDArray[Any]
RotateFunction = Callable[[torch.Tensor, torch.Tensor], Any]

MAX_POSITION = 32_767  # The default. It is within the table of most multimodal models.
NEAREST, FARTHEST = 255, 2**24 - 1  # Bounds on max_position; fp32 holds every position up to the second.
MAX_VALUES = 2**24
_NEAR_TOKENS, _FAR_TOKENS = 32, 160


class Probe:
    """`x` `[seq, heads, dim]` and `ids` `[3, seq]`, in four parts. Every value is exact in bf16.

    `basis`: each channel alone, to see which other channel it rotates into.
    `sweep`: one axis at a time at positions 0, 1, 2, 4, ..., to read the angles. Each position comes once for
    every bit of a channel's index, with ones where that bit is set. Whichever two channels form a pair, one
    of these tokens has a one in exactly one of them, and its output is the bare cosine and sine.
    `near` and `far`: dense vectors with all three axes moving, to test what the first two suggest.
    """

    def __init__(self, head_dim: int, heads: int, max_position: int) -> None:
        self.head_dim = head_dim = check_int("head_dim", head_dim, 2, MAX_HEAD_DIM)
        if head_dim % 2:
            raise ValueError(f"head_dim must be even, to form pairs; got {head_dim}")
        self.max_position = max_position = check_int("max_position", max_position, NEAREST, FARTHEST)
        self.positions = np.array([0, *(2**power for power in range(max_position.bit_length()))])
        self.bits = (head_dim - 1).bit_length()
        sweep_tokens = 3 * len(self.positions) * self.bits
        ends = np.cumsum([0, head_dim, sweep_tokens, _NEAR_TOKENS, _FAR_TOKENS]).tolist()
        self.basis, self.sweep, self.near, self.far = map(slice, ends, ends[1:])
        self.heads = heads = check_int("heads", heads, 1, MAX_VALUES // (ends[-1] * head_dim))

        self.x = np.empty((ends[-1], heads, head_dim), np.float32)
        self.ids = np.empty((3, ends[-1]), np.int64)
        self.x[self.basis] = np.eye(head_dim)[:, None]
        self.ids[:, self.basis] = [[max_position // 3], [max_position // 2], [max_position]]
        ones = np.arange(head_dim) >> np.arange(self.bits)[:, None] & 1
        self.x[self.sweep] = np.tile(ones, (3 * len(self.positions), 1))[:, None]
        self.ids[:, self.sweep] = np.kron(np.eye(3, dtype=int), self.positions.repeat(self.bits))

        random = np.random.RandomState(0)  # NumPy never changes this stream, so saved probes stay valid.
        dense = self.x[self.near.start :]
        dense[:] = random.choice([-2, -1.5, -1, -0.75, 0.75, 1, 1.5, 2], dense.shape)
        self.ids[:, self.near] = random.randint(9, size=(3, _NEAR_TOKENS))
        reach = np.linspace(4, max_position.bit_length(), _FAR_TOKENS).astype(int)
        limits = np.minimum(2**reach, max_position + 1)
        self.ids[:, self.far] = limits * (1 + random.random_sample((3, _FAR_TOKENS))) // 2

    def tensors(self) -> dict[str, torch.Tensor]:
        """Copies of `x` and `ids`, with a batch axis."""
        return {"x": torch.tensor(self.x[None]), "ids": torch.tensor(self.ids[:, None])}

    def run(self, fn: RotateFunction, dtype: torch.dtype, device: torch.device | str) -> Array:
        if not callable(fn):
            raise ValueError(f"fn must be a function of (x, ids); got {type(fn).__name__}")
        if dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype must be torch's float32, float64, bfloat16 or float16; got {dtype!r}")
        try:
            x, ids = (tensor.to(device) for tensor in self.tensors().values())
        except Exception as error:  # Each absent backend fails in a way of its own.
            raise ValueError(f"device must be one that torch can use here ({format_error(error)})") from error
        try:
            with torch.no_grad():
                output = fn(x.to(dtype), ids)
        except (Exception, SystemExit) as error:  # An exit with status 0 would look like a pass.
            raise ValueError(
                f"the function failed on x of shape {list(x.shape)} and ids of shape {list(ids.shape)}, with "
                f"a max position of {self.max_position:,} ({format_error(error)})"
            ) from error
        return self.read(output)

    def read(self, output: object) -> Array:
        """An implementation's answer as float64, without its batch axis."""
        if isinstance(output, torch.Tensor):
            output = output.detach().cpu()
            output = (output.double() if output.is_floating_point() else output).numpy()
        if not isinstance(output, np.ndarray):
            raise ValueError(f"the output must be one tensor or NumPy array; got {type(output).__name__}")
        if output.shape != (1, *self.x.shape) or output.dtype.kind != "f":
            raise ValueError(
                f"the output must hold floats in the shape of x, {[1, *self.x.shape]}; "
                f"got {output.dtype} in the shape {list(output.shape)}"
            )
        answer: Array = output[0].astype(np.float64)
        return answer
