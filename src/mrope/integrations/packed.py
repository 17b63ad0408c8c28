"""Packed rows: their check, and the modules that rotate nothing, such as recurrent layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mrope.integrations.overrides import Override

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# Stock linear attention would let packed samples leak. It passes this argument too, so it raises instead.
ONLY_IF_PATCHED = {"initial_state": None}


def check_uncut(lengths: Sequence[int] | None, inputs: Mapping[str, Any]) -> None:
    """accelerate cuts each tensor of a dispatched batch to one row. That loses bounds and pixels."""
    bounds = inputs.get("cu_seq_lens_q")
    if lengths is not None and isinstance(bounds, Tensor) and len(bounds) != len(lengths) + 1:
        raise ValueError(
            f"cu_seq_lens_q must hold {len(lengths) + 1} bounds for these samples; got {len(bounds)}. "
            "With an IterableDataset, give the Trainer accelerator_config={'dispatch_batches': False}"
        )


class PackedBatch(dict[str, Any]):
    """accelerate rebuilds a mapping through its own class, so a cut is caught before any model sees it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_uncut(self.get("packed_lengths"), self)


class Recurrent(Override):
    """Linear attention, whose state and convolution would carry one packed sample into the next."""

    def forward(
        self, hidden_states: Tensor, *args: Any, packed_lengths: Sequence[int] | None = None, **kwargs: Any
    ) -> Any:
        stock_forward = super().forward  # type: ignore[misc]
        if packed_lengths is None:
            return stock_forward(hidden_states, *args, **kwargs)
        samples = hidden_states.split(list(packed_lengths), dim=1)
        kwargs = _without(kwargs, *_BOUNDS, *ONLY_IF_PATCHED)
        return torch.cat([stock_forward(sample, *args, **kwargs) for sample in samples], dim=1)


class UnrotatedTower(Override):
    """It is handed the bounds of the packed text, which clash with its own under FlashAttention."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **_without(kwargs, *_BOUNDS))  # type: ignore[misc]


def _without(kwargs: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key not in keys}
