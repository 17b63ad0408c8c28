"""The rotation benchmarks' cases, and each implementation as a function of (q, k)."""

import itertools
from dataclasses import dataclass

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

from mrope import Spec
from mrope.analysis.workload import Workload, work_name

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
        return work_name(self.normed, self.backward)


class Case(Workload):
    """A cell's workload, with transformers' own functions as the eager contender, and more peers."""

    def __init__(self, cell, device, copies=1):
        spec, *heads = SHAPES[cell.shape]
        self.cell, self.vision = cell, cell.shape.startswith("vision")
        gated = cell.shape.startswith("Qwen3.5")
        super().__init__(
            spec, heads, cell.tokens, cell.dtype, device, cell.normed, cell.backward, gated, copies
        )
        if self.vision:
            self.ids = self.ids[:, 0]
        self.cos, self.sin = (
            x.squeeze(-2) for x in self.tables(torch.float32 if self.vision else cell.dtype)
        )

        norm_class = qwen3_5.Qwen3_5RMSNorm if gated else qwen3_vl.Qwen3VLTextRMSNorm
        self.norms = [norm_class(spec.head_dim) for _ in self.weights]
        for norm, weight in zip(self.norms, self.weights, strict=True):
            norm.weight = weight

    def project(self):
        if self.vision:
            return self.random(self.tokens, 3, self.heads[0], self.spec.head_dim).unbind(1)[:2]
        return super().project()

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

    def liger(self):
        """Liger overwrites q, k and the incoming gradients where their strides allow."""
        from liger_kernel.ops.rope import LigerRopeFunction
        from liger_kernel.transformers.rope import liger_rotary_pos_emb_vision

        def rotate(q, k):
            if self.vision:
                return liger_rotary_pos_emb_vision(q, k, self.cos, self.sin)
            q, k = LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), self.cos, self.sin)
            return q.transpose(1, 2), k.transpose(1, 2)

        return self.after_liger_norm(rotate)

    def liger_strided(self):
        """Liger's closest kernel to ours: one launch, any strides, new outputs and an fp32 table."""
        from liger_kernel.ops.rope import LigerStridedRopeFunction

        width = self.spec.rotary_dim
        cos, sin = (
            x.view(self.tokens, width)[:, : width // 2].contiguous() for x in self.tables(torch.float32)
        )

        def rotate(q, k):
            if self.vision:
                q, k = LigerStridedRopeFunction.apply(q[None], k[None], cos, sin, width, 1)
                return q.squeeze(0), k.squeeze(0)
            return LigerStridedRopeFunction.apply(q, k, cos, sin, width, 1)

        return self.after_liger_norm(rotate)

    def after_liger_norm(self, rotate):
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        if not self.weights:
            return rotate
        norm, (q_weight, k_weight) = LigerRMSNormFunction.apply, self.weights
        options = (1e-6, 1.0, "gemma") if self.gated else (1e-6, 0.0, "llama")
        return lambda q, k: rotate(norm(q, q_weight, *options), norm(k, k_weight, *options))

    def copy(self, operation=torch.Tensor.copy_):
        """The floor: one `copy_`, or another such operation, on as many bytes as q and k hold."""
        buffers = [self.random(2, self.nbytes // self.cell.dtype.itemsize).unbind() for _ in self.inputs]
        turns = itertools.cycle(buffers)
        return lambda: operation(*next(turns))
