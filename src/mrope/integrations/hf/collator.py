"""Packing a batch of processor outputs into one row without padding."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mrope.integrations.hf import tiles
from mrope.integrations.hf.head import IGNORED
from mrope.integrations.hf.media import (
    AUDIO_KEYS,
    EXPERT_TYPES,
    GRID_KEYS,
    MEDIA,
    PIXEL_KEYS,
    TYPES,
    Medium,
    check_placeholders,
)
from mrope.integrations.hf.media_positions import positions_of
from mrope.integrations.hf.segments import (
    NEEDS_PATCH_IF_RECURRENT,
    Segments,
    begins_again,
    check_uncut,
    find_lengths,
)
from mrope.integrations.hf.state import describe_placement
from mrope.positions.arrays import Array
from mrope.positions.kinds import AUDIO, kinds_of_tokens
from mrope.positions.rule import Rule
from mrope.schemes import load

_JOINED = ("input_ids", "labels", TYPES, EXPERT_TYPES)
_TARGET_MASKS = ("assistant_masks", "completion_mask")
_BY_TOKEN = (*_JOINED, "attention_mask", *_TARGET_MASKS)
_BY_ITEM = (*PIXEL_KEYS, *GRID_KEYS, *AUDIO_KEYS)
_ITEM_DIMS = {medium.grids: 1 for medium in MEDIA} | dict(zip(AUDIO_KEYS, (2, 1), strict=True))
_ADVICE = "; if a length limit cut the sample there, raise the limit or give it fewer or smaller pictures"


class PackedBatch(dict[str, Any]):
    """accelerate rebuilds a mapping through its own class, so a cut is caught before any model sees it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_uncut(self)


class _Part(NamedTuple):
    """One or more samples end to end, without padding."""

    values: dict[str, Tensor]
    lengths: list[int]


class PackingCollator:
    """A `data_collator` that joins samples into one row, in which none sees or predicts another.

    `source` is a `Scheme` or anything that `load` takes, such as `model.config`. A sample is what a processor
    returns for one conversation, with or without `labels`; without, every text token is a target. With
    `collator`, the samples go to that first, and the padded batch that it returns is packed.
    """

    def __init__(self, source: Any, collator: Callable[[Any], Mapping[str, Any]] | None = None) -> None:
        if collator is not None and not callable(collator):
            raise ValueError(
                f"collator must be a function of a list of samples; got {type(collator).__name__}"
            )
        self.scheme, self.collator = load(source), collator
        if self.scheme.rule and self.scheme.rule.reads_markers:
            raise ValueError("source must be a model whose tokens mrope places; got one that places its own")
        self._placement = describe_placement(self.scheme) if self.scheme.rule else None

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not isinstance(samples, Sequence) or not samples:
            raise ValueError(f"samples must be a list of at least one processor output; got {samples!r:.80}")
        parts = self._each(self._read, samples if self.collator is None else [self.collator(samples)])
        values = [part.values for part in parts]
        batch: dict[str, Any] = {key: _join(key, values) for key in dict.fromkeys(chain(*values))}
        segments = Segments.of([length for part in parts for length in part.lengths], self._placement)
        bounds = [0, *accumulate(segments.lengths)]
        try:
            ids = self._place(_Part(batch, list(segments.lengths)))
        except ValueError:  # Placed alone, the sample that is at fault gets named.
            ids = torch.cat(self._each(self._place, parts), dim=2)
        batch["labels"][bounds[:-1]] = IGNORED  # Or the end of one sample would learn to predict the next.
        batch |= {key: batch[key][None] for key in _JOINED if key in batch}
        device = batch["input_ids"].device
        batch |= {
            "position_ids": segments.position_ids(ids),
            "segments": segments,
            # The rest is for a model that is not patched.
            **segments.varlen(device),
            "use_cache": False,
            **NEEDS_PATCH_IF_RECURRENT,
        }
        return PackedBatch(batch)

    def _each(self, function: Callable[[Any], Any], samples: Sequence[Any]) -> list[Any]:
        results = []
        for index, sample in enumerate(samples):
            try:
                results.append(function(sample))
            except ValueError as error:
                name = f"samples[{index}]" if self.collator is None else "the batch of the inner collator"
                raise ValueError(f"{name}: {error}") from None
        return results

    def _place(self, part: _Part) -> Tensor:
        values, rule = part.values, self.scheme.rule
        if rule is not None:
            check_placeholders(
                values[TYPES].cpu().numpy()[None], {"input_ids": values["input_ids"][None]}, rule
            )
        bounds = [0, *accumulate(part.lengths)] if len(part.lengths) > 1 else None
        return positions_of(self.scheme, values, _ADVICE, cu_seqlens=bounds).ids

    def _read(self, sample: Mapping[str, Any]) -> _Part:
        """Each sample is checked on its own: packed, one that lacks a grid could take its neighbour's."""
        if not isinstance(sample, Mapping) or sample.get("input_ids") is None:
            found = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
            raise ValueError(f"a sample must be a mapping with input_ids; got {found}")
        part = {
            key: _as_tensor(key, sample[key]) for key in _BY_TOKEN + _BY_ITEM if sample.get(key) is not None
        }
        shape = _flatten_tokens(part, many_rows=self.collator is not None)
        lengths, real = _read_lengths(sample, shape), part.pop("attention_mask", None)
        if real is not None and not real.cpu().numpy().all():
            part |= {key: part[key][real != 0] for key in _BY_TOKEN if key in part}
            lengths = Segments.of(lengths).sample_ids[real.cpu() != 0].bincount().tolist()
        if not any(lengths):
            raise ValueError("a sample must have at least one token; got none")
        masks = [part.pop(key) for key in _TARGET_MASKS if key in part]
        part = {key: x.long() if key in _JOINED else x for key, x in part.items() if x.numel()}

        rule, tile_side = self.scheme.rule, self.scheme.tile_side
        if rule is not None and (TYPES not in part or tile_side):
            kinds = kinds_of_tokens(part["input_ids"][None].cpu().numpy(), rule, [0, *accumulate(lengths)])
            part[TYPES] = torch.from_numpy(kinds[0]).to(part["input_ids"])
        types = part[TYPES].cpu().numpy() if TYPES in part else np.zeros(0)
        patches = {medium: _count_patches(medium, part) for medium in MEDIA}
        if rule is not None and (
            tile_side or rule.row_ends or not _fills_its_grids(part, types, patches, rule)
        ):
            self._place(_Part(part, lengths))
        if tile_side:
            part |= tiles.in_one_row(part, int(np.count_nonzero(types)) // tile_side**2)
        else:
            _check_pixels(part, patches)
        _check_audio(part, int(np.count_nonzero(types == AUDIO)))

        if "labels" not in part:
            part["labels"] = part["input_ids"]
            for is_ignored in [mask == 0 for mask in masks] + ([part[TYPES].bool()] if TYPES in part else []):
                part["labels"] = part["labels"].masked_fill(is_ignored, IGNORED)
        return _Part(part, lengths)


def _count_patches(medium: Medium, part: Mapping[str, Tensor]) -> int:
    return sum(map(math.prod, part[medium.grids].flatten(1).tolist())) if medium.grids in part else 0


def _fills_its_grids(
    part: Mapping[str, Tensor], types: Array, patches: dict[Medium, int], rule: Rule
) -> bool:
    """Whether a sample has as many placeholders and times as its grids need, and so takes no neighbour's."""
    for medium, count in patches.items():
        if np.count_nonzero(types == medium.kind) * medium.patches_per_token(rule) != count:
            return False
        if any(key in part and len(part[key]) != len(part.get(medium.grids, ())) for key in medium.timing):
            return False
    return True


def _flatten_tokens(part: dict[str, Tensor], many_rows: bool) -> tuple[int, int]:
    """Lay the rows of the entries by token end to end, and return how many there were and how long."""
    length = part["input_ids"].shape[-1]
    rows = len(part["input_ids"]) if many_rows and part["input_ids"].dim() == 2 else 1
    for key in _BY_TOKEN:
        if key in part:
            if part[key].shape not in ((rows, length), (rows * length,)):
                expected = f"[{length}] or [1, {length}]" if rows == 1 else f"[{rows}, {length}]"
                raise ValueError(f"{key} must have shape {expected}; got {list(part[key].shape)}")
            part[key] = part[key].flatten()
    return rows, length


def _read_lengths(sample: Mapping[str, Any], shape: tuple[int, int]) -> list[int]:
    """A row may be packed already, by this collator, by TRL or by a padding-free collator."""
    rows, length = shape
    if sample.get("cu_seq_lens_q") is not None:
        name, lengths = "cu_seq_lens_q", torch.as_tensor(sample["cu_seq_lens_q"]).flatten().diff().tolist()
    elif sample.get("seq_lengths") is not None:
        name, lengths = "seq_lengths", torch.as_tensor(sample["seq_lengths"]).flatten().tolist()
    elif sample.get("position_ids") is not None and sample.get("attention_mask") is None:
        ids = torch.as_tensor(sample["position_ids"])
        counts = ids[0] if ids.dim() == 3 else torch.atleast_2d(ids)
        if (ids.dim() == 3 and len(ids) == 3) or not begins_again(counts):  # Of three, no row counts tokens.
            return [length] * rows
        name, lengths = "position_ids", find_lengths(counts)
    else:
        return [length] * rows
    if sum(lengths) != rows * length or min(lengths) < 0:
        raise ValueError(
            f"{name} must divide the {rows * length} tokens into samples; got the lengths {lengths}"
        )
    return lengths


def _join(key: str, parts: Sequence[Mapping[str, Tensor]]) -> Tensor:
    if key == EXPERT_TYPES:
        return torch.cat([part.get(key, 0 * part["input_ids"]) for part in parts])
    values = [part[key] for part in parts if key in part]
    if key == tiles.PIXEL_MASK or values[0].dim() == tiles.BY_ROW_DIMS:
        return torch.cat(values, dim=1)
    if key in AUDIO_KEYS:
        frames = max(value.shape[-1] for value in values)
        values = [torch.nn.functional.pad(value, (0, frames - value.shape[-1])) for value in values]
    return torch.cat(values)


def _as_tensor(key: str, value: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{key} must be an array; got: {error}") from None
    if key in _JOINED and tensor.is_floating_point() and tensor.numel():
        raise ValueError(f"{key} must hold integers; got {tensor.dtype}")
    # A lone grid, sound or number may come without the axis that counts the items.
    return tensor[None] if tensor.dim() == _ITEM_DIMS.get(key, 0) else tensor


def _check_pixels(part: Mapping[str, Tensor], patches: dict[Medium, int]) -> None:
    for medium, expected in patches.items():
        found = part[medium.pixels].shape[0] if medium.pixels in part else 0
        if found != expected:
            raise ValueError(
                f"{medium.pixels} must have a row for each of the {expected} patches in {medium.grids}; "
                f"got {found}"
            )


def _check_audio(part: Mapping[str, Tensor], tokens: int) -> None:
    features, mask = (part.get(key) for key in AUDIO_KEYS)
    if (features is None) != (tokens == 0):
        raise ValueError(
            "input_features must come with audio tokens, under the scheme of a model that takes audio; "
            f"got {0 if features is None else len(features)} sounds and {tokens} tokens"
        )
    expected, found = (None if x is None else list(x.shape) for x in (features, mask))
    if found != (None if expected is None else expected[::2]):
        raise ValueError(
            f"feature_attention_mask must be [sounds, frames] of input_features, {expected}; got {found}"
        )
