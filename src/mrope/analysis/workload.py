"""One attention layer's rotation as work to be timed: ours, eager PyTorch's and compiled PyTorch's."""

import itertools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mrope.analysis.specs import letters
from mrope.analysis.timing import Work
from mrope.rotary import QKNorm, Rope
from mrope.spec import AXIS_NAMES, UNROTATED, Spec

Rotate = Callable[[Tensor, Tensor], Sequence[Tensor]]
_POSITIONS = 4096


def work_name(normed: bool, backward: bool) -> str:
    return ("norm + rotate" if normed else "rotate") + (", with backward" if backward else "")


@dataclass
class Workload:
    """q and k, laid out as a model's projections leave them. Every table is made beforehand.

    `gated` is Qwen3.5's layout: each head of q lies beside its gate, and the norm's gain is 1 + weight.
    """

    spec: Spec
    heads: Sequence[int]
    tokens: int
    dtype: torch.dtype
    device: torch.device | str
    normed: bool = False
    backward: bool = False
    gated: bool = False
    copies: int = 1

    def __post_init__(self) -> None:
        self.spec = self.spec.at_length(_POSITIONS)
        self.ids = torch.randint(_POSITIONS, (3, 1, self.tokens), device=self.device)
        self.inputs = [
            [x.detach().requires_grad_(self.backward) for x in self.project()] for _ in range(self.copies)
        ]
        self.upstream = [[self.random(*x.shape) for x in pair] for pair in self.inputs if self.backward]
        neutral = 0 if self.gated else 1
        gains = [neutral + self.random(self.spec.head_dim) / 16 for _ in "qk" if self.normed]
        self.weights = [torch.nn.Parameter(gain, self.backward) for gain in gains]

    @property
    def nbytes(self) -> int:
        return sum(x.numel() * x.itemsize for x in self.inputs[0])

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def project(self) -> Sequence[Tensor]:
        dim, (q_heads, k_heads) = self.spec.head_dim, self.heads
        q = self.random(1, self.tokens, q_heads, dim * (2 if self.gated else 1))[..., :dim]
        return q, self.random(1, self.tokens, k_heads, dim)

    def tables(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """cos and sin, `[..., tokens, groups, rotary_dim]`. A group is all heads, or one KV head's."""
        spec, rows = self.spec, letters(self.spec)
        axes = torch.tensor([[max(AXIS_NAMES.find(name), 0) for name in row] for row in rows])
        rotating = torch.tensor([[name != UNROTATED for name in row] for row in rows])
        rates = torch.tensor(spec.frequencies, dtype=torch.float64) * rotating
        angles = self.ids.movedim(0, -1)[..., axes] * rates.to(self.device)
        angles = angles.tile(2) if spec.pairing == "half" else angles.repeat_interleave(2, -1)
        cos, sin = ((spec.amplitude * part).to(dtype).contiguous() for part in (angles.cos(), angles.sin()))
        return cos, sin

    def mrope(self, inplace: bool = False) -> Rotate:
        rope = Rope(self.spec)
        table = rope.table(self.ids)
        norm = QKNorm(self.weights[0], self.weights[1], offset=float(self.gated)) if self.weights else None
        return lambda q, k: rope(q, k, table, norm, False, inplace)

    def eager(self) -> Rotate:
        """The operations that model code commonly uses."""
        cos, sin = (table.unsqueeze(-2) for table in self.tables(self.dtype))
        groups, width, half = cos.shape[-3], self.spec.rotary_dim, self.spec.pairing == "half"
        gated, (q_weight, k_weight) = self.gated, self.weights or (None, None)

        def rotate_one(x: Tensor, weight: Tensor | None) -> Tensor:
            if weight is not None:
                wide = x.float()
                unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
                x = (unit * (1 + weight.float())).to(x.dtype) if gated else unit.to(x.dtype) * weight
            x = x.unflatten(-2, (groups, -1))
            part = x[..., :width]
            if half:
                perpendicular = torch.cat((-part[..., width // 2 :], part[..., : width // 2]), -1)
            else:
                perpendicular = torch.stack((-part[..., 1::2], part[..., ::2]), -1).flatten(-2)
            rotated = part * cos + perpendicular * sin
            if width < x.shape[-1]:
                rotated = torch.cat((rotated, x[..., width:]), -1)
            return rotated.flatten(-3, -2)

        def rotate(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
            return rotate_one(q, q_weight), rotate_one(k, k_weight)

        return rotate

    def compiled(self) -> Rotate:
        """Compiled for this very shape, on a code object of its own so that no other shape's guards run."""
        rotate = self.eager()
        fresh = types.FunctionType(rotate.__code__.replace(), rotate.__globals__, closure=rotate.__closure__)
        return torch.compile(fresh, fullgraph=True, dynamic=False)

    def step(self, rotate: Rotate, index: int) -> Sequence[Tensor]:
        q, k = self.inputs[index]
        results = rotate(q, k)
        if self.backward:
            return torch.autograd.grad(results, (q, k, *self.weights), self.upstream[index])
        return results

    def work(self, rotate: Rotate) -> Work:
        """Check `rotate` against ours, and return one step of it that goes round the copies of the inputs."""
        expected = self.step(self.mrope(), 0)
        tolerance = 1e-4 if self.dtype == torch.float32 else 2e-2
        for result, wanted in zip(self.step(rotate, 0), expected, strict=True):
            error = (result.float() - wanted.float()).norm() / wanted.float().norm()
            if not error < tolerance:
                raise RuntimeError(f"{rotate} computes something else in {self}: relative error {error}")
        copies = itertools.cycle(range(len(self.inputs)))
        return lambda: self.step(rotate, next(copies))
