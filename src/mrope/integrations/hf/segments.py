"""Packed rows: where their samples are, and how attention and recurrent layers keep them apart."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mrope.integrations.hf.overrides import Override

VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# Stock recurrent layers ignore the bounds of samples. They pass this argument on beside their own of that
# name, so a model that would let the samples leak fails instead.
NEEDS_PATCH_IF_RECURRENT = {"initial_state": None}
Attend = Callable[..., tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Segments:
    """The samples of a batch whose rows are laid end to end."""

    lengths: tuple[int, ...]  # On the host, so that no layer waits for the device to learn them.
    sample_ids: Tensor  # The same for each token. Compiled code reads these, so one graph serves any count.
    placement: str | None = None  # The rule and layout by which a collator placed the tokens.
    unmasked: bool = False  # The decoder's mask does not keep the samples apart, so attention must.

    @classmethod
    def of(cls, lengths: Sequence[int], placement: str | None = None) -> "Segments":
        lengths = tuple(length for length in lengths if length)
        return cls(lengths, torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long)), placement)

    def bounds(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)

    def counts(self) -> Tensor:
        """Each token's index in its sample."""
        columns = torch.arange(len(self.sample_ids), device=self.sample_ids.device)
        return columns - torch.searchsorted(self.sample_ids, self.sample_ids)

    def position_ids(self, ids: Tensor) -> Tensor:
        """`[axes, batch, seq]` ids in the form in which transformers finds the samples."""
        return ids[0] if len(ids) == 1 else torch.cat([self.counts().to(ids.device).view_as(ids[:1]), ids])

    def varlen(self, device: torch.device) -> dict[str, Any]:
        bounds, longest = self.bounds().to(device), max(self.lengths)
        return dict(zip(VARLEN, (bounds, bounds, longest, longest), strict=True))

    def restrict(self, mask: Tensor | None, device: torch.device) -> Tensor:
        """SDPA's `mask` for one row, or a causal one, without the pairs of tokens from two samples."""
        ids = self.sample_ids.to(device)
        together = (ids[:, None] == ids)[None, None]
        if mask is None:
            return together.tril()
        return mask & together if mask.dtype == torch.bool else mask.masked_fill(~together, -torch.inf)


def check_uncut(batch: Mapping[str, Any]) -> None:
    """accelerate cuts each tensor of a dispatched batch to one row. That loses bounds and pixels."""
    segments, bounds = batch.get("segments"), batch.get("cu_seq_lens_q")
    if segments is not None and isinstance(bounds, Tensor) and len(bounds) != len(segments.lengths) + 1:
        raise ValueError(
            f"cu_seq_lens_q must hold {len(segments.lengths) + 1} bounds for these samples; got "
            f"{len(bounds)}. With an IterableDataset, give the Trainer "
            "accelerator_config={'dispatch_batches': False}"
        )


def find_lengths(position_ids: Tensor) -> list[int]:
    """The samples of `[batch, seq]` ids. As for transformers, one begins wherever they do not rise by one."""
    is_first = torch.nn.functional.pad(position_ids.diff() != 1, (1, 0), value=True)
    firsts = is_first.flatten().nonzero().flatten()
    return firsts.diff(append=firsts.new_tensor([position_ids.numel()])).tolist()


def begins_again(position_ids: Tensor) -> bool:
    """Whether `[batch, seq]` ids are those of packed samples. Pruned ids jump too, but never back."""
    steps = position_ids.diff()
    return bool(((steps < 0) | ((steps == 0) & (position_ids[:, 1:] == 0))).any() and position_ids.any())


def attend_apart(
    module: Any, attend: Attend, qkv: Sequence[Tensor], lengths: Sequence[int], options: dict[str, Any]
) -> tuple[Tensor, list[Tensor | None]]:
    """Attention within each stretch of tokens, with no mask, and each stretch's weights."""
    stretches = zip(*(x.split(list(lengths), dim=2) for x in qkv), strict=True)
    results = [attend(module, *stretch, attention_mask=None, **options) for stretch in stretches]
    parts, weights = zip(*results, strict=True)
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), list(weights)


class Recurrent(Override):
    """A module whose state or convolution would carry one packed sample into the next.

    It is split above `forward`, so that a `forward` that someone puts on the instance gets samples too.
    """

    def __call__(self, *args: Any, segments: Segments | None = None, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        return call(*args, **kwargs) if segments is None else _call_by_sample(call, segments, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_by_sample(call: Any, segments: Segments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    shape = (args[0] if args else kwargs["hidden_states"]).shape[:2]

    def split(value: Any) -> Sequence[Any]:
        if isinstance(value, Tensor) and value.shape[:2] == shape:
            return torch.split(value.flatten(0, 1)[None], list(segments.lengths), dim=1)
        return [value] * len(segments.lengths)

    positional = [split(value) for value in args]
    named = {name: split(value) for name, value in kwargs.items() if name not in VARLEN}
    outputs = [
        call(*(parts[index] for parts in positional), **{name: named[name][index] for name in named})
        for index in range(len(segments.lengths))
    ]
    return torch.unflatten(torch.cat(outputs, dim=1)[0], 0, shape)
