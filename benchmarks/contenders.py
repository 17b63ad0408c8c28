"""The rotation benchmarks' cases, and each implementation as a function of (q, k)."""

import itertools
import types
from dataclasses import dataclass

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

from mrope import QKNorm, Rope, Spec

# name: spec, q heads, k heads
SHAPES = {
    "Qwen3-VL-8B": (Spec.interleaved(128, (24, 20, 20), base=5e6), 32, 8),
    "Qwen2.5-VL-7B": (Spec.chunked(128, (16, 24, 24), base=1e6), 28, 4),
    "Qwen3.5-27B": (Spec.interleaved(256, (11, 11, 10), base=1e7, rotary_dim=64), 24, 4),
    "vision 72": (Spec.axial(72), 16, 16),
    "vision 80": (Spec.axial(80), 16, 16),
}


@dataclass(frozen=True)
class Cell:
    shape: str
    tokens: int
    dtype: torch.dtype
    normed: bool = False
    backward: bool = False

    @property
    def work(self):
        return ("norm + rotate" if self.normed else "rotate") + (", with backward" if self.backward else "")


class Case:
    """A cell's tensors, laid out as the model's projections leave them. Every table is made beforehand."""

    def __init__(self, cell, device, copies=1):
        self.cell, self.device = cell, device
        self.spec, *self.heads = SHAPES[cell.shape]
        self.vision, self.gated = cell.shape.startswith("vision"), cell.shape.startswith("Qwen3.5")
        self.ids = torch.randint(
            4096, (3, cell.tokens) if self.vision else (3, 1, cell.tokens), device=device
        )
        self.inputs = [self._project() for _ in range(copies)]
        self.upstream = (
            [[self._random(*x.shape) for x in pair] for pair in self.inputs] if cell.backward else None
        )

        norm_class = qwen3_5.Qwen3_5RMSNorm if self.gated else qwen3_vl.Qwen3VLTextRMSNorm
        self.norms = [norm_class(self.spec.head_dim).to(device, cell.dtype) for _ in "qk" if cell.normed]
        self.weights = [norm.weight for norm in self.norms]
        for weight in self.weights:
            weight.data += torch.rand_like(weight) / 5 - 0.1
            weight.requires_grad_(cell.backward)

        rates = torch.tensor(self.spec.frequencies, dtype=torch.float64, device=device)
        angles = (self.ids[list(self.spec.axes)].movedim(0, -1) * rates).tile(2).contiguous()
        table_dtype = torch.float32 if self.vision else cell.dtype
        self.cos, self.sin = angles.cos().to(table_dtype), angles.sin().to(table_dtype)

    @property
    def nbytes(self):
        return sum(x.numel() * x.itemsize for x in self.inputs[0])

    def _random(self, *shape):
        return torch.randn(shape, dtype=self.cell.dtype, device=self.device)

    def _project(self):
        tokens, dim, (q_heads, k_heads) = self.cell.tokens, self.spec.head_dim, self.heads
        if self.vision:
            q, k, _ = self._random(tokens, 3, q_heads, dim).unbind(1)
        else:
            q = self._random(1, tokens, q_heads, dim * (2 if self.gated else 1))[..., :dim]
            k = self._random(1, tokens, k_heads, dim)
        return [x.detach().requires_grad_(self.cell.backward) for x in (q, k)]

    def mrope(self, inplace=False):
        rope = Rope(self.spec)
        table = rope.table(self.ids)
        norm = QKNorm(*self.weights, offset=float(self.gated)) if self.weights else None
        return lambda q, k: rope(q, k, table, norm, False, inplace)

    def eager(self):
        norms, cos, sin, vision = self.norms, self.cos, self.sin, self.vision
        apply = (qwen3_5 if self.gated else qwen3_vl).apply_rotary_pos_emb

        def rotate(q, k):
            if norms:
                q, k = norms[0](q), norms[1](k)
            if vision:
                return qwen3_vl.apply_rotary_pos_emb_vision(q, k, cos, sin)
            return apply(q, k, cos, sin, unsqueeze_dim=2)

        return rotate

    def compiled(self):
        """Compiled for this very shape, on a code object of its own so that no other cell's guards run."""
        rotate = self.eager()
        fresh = types.FunctionType(rotate.__code__.replace(), rotate.__globals__, closure=rotate.__closure__)
        return torch.compile(fresh, fullgraph=True, dynamic=False)

    def liger(self):
        """Liger overwrites q, k and the incoming gradients where their strides allow."""
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction
        from liger_kernel.ops.rope import LigerRopeFunction
        from liger_kernel.transformers.rope import liger_rotary_pos_emb_vision

        options = (1e-6, 1.0, "gemma") if self.gated else (1e-6, 0.0, "llama")

        def rotate(q, k):
            if self.weights:
                q = LigerRMSNormFunction.apply(q, self.weights[0], *options)
                k = LigerRMSNormFunction.apply(k, self.weights[1], *options)
            if self.vision:
                return liger_rotary_pos_emb_vision(q, k, self.cos, self.sin)
            q, k = LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), self.cos, self.sin)
            return q.transpose(1, 2), k.transpose(1, 2)

        return rotate

    def copy(self):
        """The floor: one `copy_` of as many bytes as q and k hold."""
        buffers = [self._random(2, self.nbytes // self.cell.dtype.itemsize).unbind() for _ in self.inputs]
        turns = itertools.cycle(buffers)
        return lambda: torch.Tensor.copy_(*next(turns))

    def step(self, rotate, index):
        q, k = self.inputs[index]
        results = rotate(q, k)
        if self.upstream:
            return torch.autograd.grad(results, (q, k, *self.weights), self.upstream[index])
        return results

    def work(self, rotate):
        """Check `rotate` against ours, and return one step of it that goes round the copies of the inputs."""
        expected = self.step(self.mrope(), 0)
        tolerance = 1e-4 if self.cell.dtype == torch.float32 else 2e-2
        for result, wanted in zip(self.step(rotate, 0), expected, strict=True):
            error = (result.float() - wanted.float()).norm() / wanted.float().norm()
            if not error < tolerance:
                raise RuntimeError(f"{rotate} computes something else in {self.cell}: relative error {error}")
        turns = itertools.cycle(range(len(self.inputs)))
        return lambda: self.step(rotate, next(turns))
