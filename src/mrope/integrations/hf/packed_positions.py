"""Finding the samples of a packed call, in whichever form its caller marks them, and placing their tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from mrope.integrations.hf import media
from mrope.integrations.hf import position_ids as placing
from mrope.integrations.hf.attention import why_masked
from mrope.integrations.hf.inputs import Inputs, cache_in, is_padding_mask, keeps_cache, tokens_in
from mrope.integrations.hf.segments import (
    NEEDS_PATCH_IF_RECURRENT,
    VARLEN,
    Segments,
    begins_again,
    check_uncut,
    find_lengths,
)
from mrope.integrations.hf.state import Patch
from mrope.positions.result import Positions
from mrope.rotary import traced


def find_segments(patch: Patch, decoder: Any, inputs: Inputs, given: Positions | None) -> Segments | None:
    if inputs.get("segments") is not None:
        if not is_tracing():
            check_uncut(inputs)  # Before the tower trips over its pixels.
        return inputs.pop("segments")  # type: ignore[no-any-return]
    bounds = inputs.get("cu_seq_lens_q") if given is None or given.cu_seqlens is None else given.cu_seqlens
    position_ids, is_cached = inputs.get("position_ids"), keeps_cache(decoder, inputs)
    is_bare = position_ids is not None and cache_in(inputs) is None and inputs.get("attention_mask") is None
    if is_bare and is_tracing() and not patch.recurrent and not media.has_new_pictures(inputs):
        if bounds is not None:
            inputs["use_cache"] = False  # The position ids then tell the samples, without leaving the graph.
        return _read_in_graph(decoder, inputs)
    if bounds is not None:
        return _read_bounds(inputs, bounds)  # type: ignore[no-any-return]
    return _read_position_ids(inputs, is_cached) if is_bare else None


def _read_in_graph(decoder: Any, inputs: Inputs) -> Segments | None:
    """The samples of one compiled row, as transformers would find them. It would build a mask for them."""
    ids = inputs["position_ids"]
    if not torch.compiler.is_compiling() or keeps_cache(decoder, inputs) or why_masked(decoder):
        return None
    if len(tokens_in(inputs)) != 1 or (ids.dim() == 3 and len(ids) != 4) or traced.is_exporting():
        return None
    counts = ids[0] if ids.dim() == 2 else ids[0, 0]
    return Segments((), (counts.diff(prepend=counts[:1] - 1) != 1).cumsum(0))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _read_position_ids(inputs: Inputs, is_cached: bool) -> Segments | None:
    ids, rows = inputs["position_ids"], len(tokens_in(inputs))
    is_flat = ids.dim() == 2
    # Whoever asks for a cache has one sequence, in which positions may repeat.
    if (is_flat and inputs.get("use_cache")) or (not is_flat and len(ids) != 4):
        return None
    counts = (ids if is_flat else ids[0]).expand(rows, -1)
    # A padding-free collator gives one sample flat ids too.
    is_lone_sample = is_flat and not is_cached and media.has_new_pictures(inputs)
    return Segments.of(find_lengths(counts)) if is_lone_sample or begins_again(counts) else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _read_bounds(inputs: Inputs, bounds: Tensor) -> Segments:
    rows, length = tokens_in(inputs).shape[:2]
    ends = bounds.tolist()
    if (
        ends[0] != 0
        or ends != sorted(ends)
        or ends[-1] != rows * length
        or set(range(0, ends[-1], length)) - {*ends}
    ):
        raise ValueError(
            f"cu_seq_lens_q must rise from 0 to the batch's {rows * length} tokens, with a bound at the end "
            f"of each row; got {ends}"
        )
    return Segments.of(bounds.diff().tolist())


def place_packed(
    patch: Patch, decoder: Any, inputs: Inputs, given: Positions | None, segments: Segments
) -> Tensor:
    """The position ids for the stock decoder. It takes out of `inputs` what would let the samples meet."""
    if segments.placement not in (None, patch.placement):
        raise ValueError(
            f"the collator must place tokens as the model does, by {patch.placement}; "
            f"got {segments.placement}. Make it from model.config after mrope.patch"
        )
    if cache_in(inputs) is not None:
        raise ValueError("packed samples can't share a cache, in which they would see each other; got one")
    tokens = tokens_in(inputs)
    shape = tokens.shape[:2]
    if len(segments.sample_ids) != shape.numel():
        raise ValueError(
            f"the samples must fill the batch's {shape.numel()} tokens; got {len(segments.sample_ids)}"
        )
    for key in (*VARLEN, *NEEDS_PATCH_IF_RECURRENT, "seq_idx"):
        inputs.pop(key, None)  # The towers would take them for their own.
    inputs["use_cache"] = False
    if is_padding_mask(inputs.get("attention_mask")):
        _check_padding_trails(inputs.pop("attention_mask"), segments)
    if given is not None and given.mask is not None:
        _check_padding_trails(given.mask, segments)

    counts, position_ids = segments.counts().view(shape).to(tokens.device), inputs.get("position_ids")
    if given is not None:
        request = placing.make_request(
            patch, decoder, inputs | {"attention_mask": given.mask}, None, shape[1]
        )
        ids = placing.place(request, given).ids
    elif position_ids is not None and position_ids.dim() == 3 and len(position_ids) > 1:
        ids = position_ids[-3:]
    elif patch.has_grids and media.has_media(inputs):
        ids = _place_packed_media(patch, decoder, inputs, segments, counts)
    else:
        ids = (counts if position_ids is None else position_ids.reshape(-1, shape[1]))[None]
    ids = ids.expand(3 if patch.has_grids else -1, *shape)
    return segments.position_ids(ids)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _place_packed_media(
    patch: Patch, decoder: Any, inputs: Inputs, segments: Segments, counts: Tensor
) -> Tensor:
    flat = inputs.get("position_ids")
    if flat is not None and (flat.to(counts.device) != counts).any():
        raise ValueError(
            "position_ids must have the three axes t, h and w in a call with images or video, or count each "
            "sample's tokens from 0; got other flat ones"
        )
    by_token = [key for key in ("input_ids", "inputs_embeds", media.TYPES) if inputs.get(key) is not None]
    one_row = inputs | {key: inputs[key].flatten(0, 1)[None] for key in by_token} | {"attention_mask": None}
    request = placing.make_request(patch, decoder, one_row, None, counts.numel())
    ids: Tensor = placing.place_with_media(request, False, segments.bounds()).ids
    return ids.view(3, *counts.shape)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _check_padding_trails(mask: Tensor, segments: Segments) -> None:
    """At the end of a sample padding needs no mask, because no real token looks ahead."""
    real, sample_ids = mask.flatten().to(segments.sample_ids.device) != 0, segments.sample_ids
    if len(real) != len(sample_ids) or (~real[:-1] & real[1:] & (sample_ids[:-1] == sample_ids[1:])).any():
        raise ValueError(
            "attention_mask must cover a packed row, and may hide only the ends of its samples; "
            "take other padding out before packing"
        )
