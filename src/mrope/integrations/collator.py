"""Packing a batch of processor outputs into one row without padding."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mrope.integrations.media import AUDIO_KEYS, EXPERT_TYPES, MEDIA, token_types
from mrope.integrations.packed import ONLY_IF_PATCHED, PackedBatch
from mrope.positions.kinds import AUDIO
from mrope.schemes import Scheme, load

IGNORED = -100  # The label that the loss leaves out.
_BY_TOKEN = ("input_ids", "labels", "mm_token_type_ids", EXPERT_TYPES, "attention_mask")
_BY_ITEM = (*(key for medium in MEDIA for key in (medium.pixels, medium.grids, *medium.timing)), *AUDIO_KEYS)
_ITEM_DIMS = {medium.grids: 1 for medium in MEDIA} | dict(zip(AUDIO_KEYS, (2, 1), strict=True))


class PackingCollator:
    """A `data_collator` that joins samples into one row, in which none sees or predicts another.

    `source` is a `Scheme` or anything that `load` takes, such as `model.config`. A sample is what a processor
    returns for one conversation, with or without `labels`; without, every text token is a target.
    """

    def __init__(self, source: Any) -> None:
        self.scheme = load(source)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not isinstance(samples, Sequence) or not samples:
            raise ValueError(f"samples must be a list of at least one processor output; got {samples!r:.80}")
        parts = []
        for index, sample in enumerate(samples):
            try:
                parts.append(self._read(sample))
            except ValueError as error:
                raise ValueError(f"samples[{index}]: {error}") from None

        keys = dict.fromkeys(key for part in parts for key in part)
        batch: dict[str, Any] = {key: _join(key, parts) for key in keys}
        batch |= {key: batch[key][None] for key in _BY_TOKEN if key in batch}
        lengths = tuple(len(part["input_ids"]) for part in parts)
        positions = self.scheme.positions(batch, cu_seqlens=[0, *accumulate(lengths)])
        batch |= {
            "position_ids": positions.for_transformers(),
            **positions.varlen(),
            "packed_lengths": lengths,  # On the host, so that no layer waits for the device to learn them.
            "use_cache": False,  # With a cache, transformers would let the samples see each other.
            **ONLY_IF_PATCHED,
            **({"placed_by": describe_placement(self.scheme)} if self.scheme.rule else {}),
        }
        return PackedBatch(batch)

    def _read(self, sample: Mapping[str, Any]) -> dict[str, Tensor]:
        """One sample without its batch axis and padding, with labels, checked on its own."""
        if not isinstance(sample, Mapping) or sample.get("input_ids") is None:
            found = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
            raise ValueError(f"a sample must be a mapping with input_ids; got {found}")
        part = {
            key: _as_tensor(key, sample[key]) for key in _BY_TOKEN + _BY_ITEM if sample.get(key) is not None
        }
        mask = _flatten_tokens(part)
        real = slice(None) if mask.all() else mask
        part = {key: x[real].long() if key in _BY_TOKEN else x for key, x in part.items() if x.numel()}
        if not mask.any():
            raise ValueError("a sample must have at least one token; got none")
        # Packed, a sample that lacks a grid could take its neighbour's.
        self.scheme.positions(part)
        _check_pixels(part)

        labels = part.get("labels", part["input_ids"]).clone()
        if self.scheme.rule is not None:
            part["mm_token_type_ids"] = token_types(part, self.scheme.rule).to(labels.device)
            if "labels" not in part:
                labels[part["mm_token_type_ids"] != 0] = IGNORED
        _check_audio(part)
        labels[0] = IGNORED  # Or the last token of the sample before would be taught to predict it.
        return {**part, "labels": labels}


def describe_placement(scheme: Scheme) -> str:
    """It travels with a batch, so that a model can refuse positions that are not those it will serve with."""
    return f"{scheme.layout or 'its own layout'} under {scheme.rule}"


def _join(key: str, parts: Sequence[Mapping[str, Tensor]]) -> Tensor:
    if key == EXPERT_TYPES:
        return torch.cat([part.get(key, 0 * part["input_ids"]) for part in parts])
    values = [part[key] for part in parts if key in part]
    if key in AUDIO_KEYS:
        frames = max(value.shape[-1] for value in values)
        values = [torch.nn.functional.pad(value, (0, frames - value.shape[-1])) for value in values]
    return torch.cat(values)


def _as_tensor(key: str, value: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{key} must be an array; got: {error}") from None
    if key in _BY_TOKEN[:-1] and tensor.is_floating_point() and tensor.numel():
        raise ValueError(f"{key} must hold integers; got {tensor.dtype}")
    # A lone grid, sound or number may come without the axis that counts the items.
    return tensor[None] if tensor.dim() == _ITEM_DIMS.get(key, 0) else tensor


def _flatten_tokens(part: dict[str, Tensor]) -> Tensor:
    """Drop the batch axis of the entries by token, and take out the mask."""
    length = part["input_ids"].shape[-1]
    for key in _BY_TOKEN:
        if key in part:
            if part[key].shape not in ((length,), (1, length)):
                raise ValueError(
                    f"{key} must have shape [{length}] or [1, {length}]; got {list(part[key].shape)}"
                )
            part[key] = part[key].flatten()
    return part.pop("attention_mask", torch.ones_like(part["input_ids"])) != 0


def _check_pixels(part: Mapping[str, Tensor]) -> None:
    for medium in MEDIA:
        expected = int(part[medium.grids].prod(1).sum()) if medium.grids in part else 0
        found = len(part.get(medium.pixels, ()))
        if found != expected:
            raise ValueError(
                f"{medium.pixels} must have a row for each of the {expected} patches in {medium.grids}; "
                f"got {found}"
            )


def _check_audio(part: Mapping[str, Tensor]) -> None:
    types = part.get("mm_token_type_ids")
    tokens = 0 if types is None else int((types == AUDIO).sum())
    features, mask = (part.get(key) for key in AUDIO_KEYS)
    if (features is None) != (tokens == 0):
        raise ValueError(
            "input_features must come with audio tokens, under the scheme of a model that takes audio; "
            f"got {0 if features is None else len(features)} sounds and {tokens} tokens"
        )
    expected, found = (None if x is None else list(x.shape) for x in (features, mask))
    if found != (expected and expected[::2]):
        raise ValueError(
            f"feature_attention_mask must be [sounds, frames] of input_features, {expected}; got {found}"
        )
