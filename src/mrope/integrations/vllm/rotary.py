"""`Rope` behind the call that vLLM's attention makes."""

from dataclasses import replace

from torch import Tensor, nn

from mrope.rotary import Rope
from mrope.spec import UNROTATED, Spec


class RotaryEmbedding(nn.Module):
    """For the heads of one of `ranks` tensor-parallel ranks.

    It is none of vLLM's rotary classes, so no fusion pass takes it for one and reads a stock table instead.
    """

    def __init__(self, spec: Spec, rank: int = 0, ranks: int = 1) -> None:
        super().__init__()
        heads = len(spec.head_axes)
        # With more ranks than KV heads, neighbouring ranks hold copies of one.
        own = spec.head_axes[rank * heads // ranks :][: max(heads // ranks, 1)]
        self.rope = None if set(own) == {UNROTATED} else Rope(replace(spec, head_axes=own))
        self.amplitude = spec.amplitude

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """`positions` is `[3, tokens]`, or `[tokens]` for text. The others are `[tokens, heads * dim]`."""
        if self.rope is None:
            return query * self.amplitude, key * self.amplitude
        rotated: tuple[Tensor, Tensor] = self.rope(query, key, positions.expand(3, -1))
        return rotated
