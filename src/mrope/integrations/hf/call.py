"""`Call`: the one description of a forward pass, read from whatever its caller passed."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.import_utils import is_tracing

from mrope.integrations.hf import media, position_cache
from mrope.integrations.hf import position_ids as placing
from mrope.integrations.hf.media import Inputs
from mrope.integrations.hf.media_positions import Margins
from mrope.integrations.hf.position_cache import Tokens
from mrope.integrations.hf.segments import (
    NEEDS_PATCH_IF_RECURRENT,
    VARLEN,
    Segments,
    check_uncut,
    describe_placement,
    lengths_from_counts,
)
from mrope.integrations.hf.state import Patch
from mrope.integrations.hf.streaming import StreamingCache
from mrope.positions.result import Positions


@dataclass(frozen=True)
class Call:
    position_ids: Tensor | None  # As the stock decoder takes them.
    tokens: Tokens | None = None  # Of the whole cache after the call. None leaves its record alone.
    segments: Segments | None = None
    margins: Margins | None = None
    deltas: Tensor | None = None
    is_step: bool = False  # One more token of text in every row, which the record only counts.


@dataclass
class Generating:
    """One run of `generate`. It places the prompt once, and counts on from there without asking us."""

    given: Positions | None = None
    cached: Tokens | None = None
    prompt: placing.Placed | None = None
    grids: Inputs = field(default_factory=dict)  # transformers drops them once it has run the tower.
    correction: Tensor | None = None  # For its count, after a prompt that does not end in text.
    decoding: bool = False
    cache: Any = None

    def step(self, inputs: Inputs, has_cache: bool) -> Call:
        position_ids = inputs["position_ids"]
        if self.prompt is None or (self.decoding and has_cache and self.correction is None):
            return Call(position_ids)
        rows, new = placing.tokens_in(inputs).shape[:2]
        generated = new if self.decoding and has_cache else new - self.prompt.ids.shape[2]
        if self.correction is not None and generated > 0:
            position_ids = position_ids.clone()
            position_ids[..., -generated:] += repeat_rows(self.correction, rows, dim=-2)
        if self.decoding or self.prompt.margins is None:
            return Call(position_ids)
        if generated < 0:
            raise ValueError(
                "prefill_chunk_size must be None on a cache that ends inside an image or a video"
            )
        return Call(position_ids, margins=Margins(*(repeat_rows(x, rows) for x in self.prompt.margins)))


def repeat_rows(x: Tensor, rows: int, dim: int = 0) -> Tensor:
    """As `generate` lays out beams and several answers."""
    return x if x.shape[dim] == rows else x.repeat_interleave(rows // x.shape[dim], dim=dim)


def cache_in(inputs: Any) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


def stock_form(ids: Tensor) -> Tensor:
    return ids[0] if len(ids) == 1 else ids


def read_call(patch: Patch, decoder: Any, inputs: Inputs) -> Call:
    """Take all that says where tokens are out of `inputs`, and with it any media that the cache holds."""
    given, position_ids, cache = inputs.pop("positions", None), inputs.get("position_ids"), cache_in(inputs)
    rows, new = placing.tokens_in(inputs).shape[:2]
    if inputs.get(media.EXPERT_TYPES) is not None:  # In 5.17, `generate` leaves the cached ones on.
        inputs[media.EXPERT_TYPES] = inputs[media.EXPERT_TYPES][:, -new:]
    if isinstance(given, Generating):
        if position_ids is not None:
            return given.step(inputs, cache is not None)
        inputs.update({} if given.decoding else given.grids)  # Prompt tuning drops the position ids.
        given = None
    if given is not None and not isinstance(given, Positions):
        raise ValueError(
            f"positions must be a Positions, as scheme.positions gives; got {type(given).__name__}"
        )
    if given is not None and position_ids is not None:
        raise ValueError("the model takes positions or position_ids; got both")
    if cache is not None and not isinstance(cache, Cache):  # A paged cache mixes conversations.
        return Call(position_ids)

    segments = _find_segments(patch, decoder, inputs, given)
    if segments is not None:
        return _read_packed(patch, decoder, inputs, given, segments)
    is_flat = position_ids is not None and (position_ids.dim() == 2 or len(position_ids) == 1)
    if is_flat and patch.scheme.rule and _has_pictures(inputs):
        raise ValueError(
            "position_ids must have the three axes t, h and w in a call with images or video; got shape "
            f"{list(inputs['position_ids'].shape)}. Leave them out, and the model places the tokens"
        )
    needs_no_record = position_ids is not None or (given is None and patch.scheme.rule is None)
    if needs_no_record and (not _keeps_cache(decoder, inputs) or _is_static_graph(cache)):
        return Call(position_ids)

    if isinstance(cache, StreamingCache):
        cache.check_input(patch.digest, rows, inputs.pop("attention_mask", None))
    is_plain_step = new == 1 and cache is not None and given is None and position_ids is None
    if is_plain_step and (step := _read_step(patch, inputs, rows)) is not None:
        return step
    cached = position_cache.read(cache, patch.digest)
    if (
        cached is None
        and given is not None
        and given.mask is not None
        and inputs.get("attention_mask") is None
    ):
        inputs["attention_mask"] = given.mask
    request = placing.make_request(patch, decoder, inputs, cached, new)
    if position_ids is not None:
        return Call(position_ids, _after(cached, placing.from_position_ids(request, position_ids)))
    placed = placing.place(request, given, may_cut=cache is not None, counts_padding=True)
    if given is None and cached is None and patch.scheme.rule is None:
        return Call(None, placed.tokens)  # The stock count is the same.
    if given is not None and len(placed.ids) == 1 and cache is None and request.mask is None:
        # Or transformers would take each jump in the positions for the start of a packed sample.
        inputs["attention_mask"] = torch.ones(rows, new, dtype=torch.bool, device=request.device)
    return Call(stock_form(placed.ids), _after(cached, placed.tokens), None, placed.margins, placed.deltas)


def _read_step(patch: Patch, inputs: Inputs, rows: int) -> Call | None:
    """A decoding step takes a few tensor operations this way, and dozens the general way."""
    mask = inputs.get("attention_mask")
    if is_tracing() or media.has_media(inputs):
        return None
    if mask is not None and (not isinstance(mask, Tensor) or patch.recurrent or patch.window):
        return None
    ids = position_cache.next_step(cache_in(inputs), patch.digest, rows, mask)
    return None if ids is None else Call(ids.expand(3, -1, -1) if patch.scheme.rule else ids, is_step=True)


def _after(cached: Tokens | None, new: Tokens) -> Tokens:
    return new if cached is None else cached.followed_by(new)


def _has_pictures(inputs: Inputs) -> bool:
    """Grids alone do not count: a decoding loop passes them on."""
    if any(medium.has_features(inputs) for medium in media.MEDIA):
        return True
    types, new = inputs.get(media.TYPES), placing.tokens_in(inputs).shape[1]
    return types is not None and types.shape[1] == new and not is_tracing() and bool(types.any())


def _keeps_cache(decoder: Any, inputs: Inputs) -> bool:
    if cache_in(inputs) is not None:
        return True
    if decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled():
        return False
    return bool(decoder.config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"])


def _is_static_graph(cache: Any) -> bool:
    """It may become a CUDA graph, which can neither read a length nor keep a tensor."""
    return cache is not None and cache.is_compileable and is_tracing()


def _find_segments(patch: Patch, decoder: Any, inputs: Inputs, given: Positions | None) -> Segments | None:
    if inputs.get("segments") is not None:
        if not is_tracing():
            check_uncut(inputs)  # Before the tower trips over its pixels.
        return inputs.pop("segments")  # type: ignore[no-any-return]
    bounds = inputs.get("cu_seq_lens_q") if given is None or given.cu_seqlens is None else given.cu_seqlens
    position_ids = inputs.get("position_ids")
    if bounds is None:
        if position_ids is None or cache_in(inputs) is not None or inputs.get("attention_mask") is not None:
            return None
        # Flat ids that begin again are one sequence to a stock model that keeps a cache.
        is_flat = position_ids.dim() == 2 and (not _keeps_cache(decoder, inputs) or _has_pictures(inputs))
        if not is_flat and (position_ids.dim() == 2 or len(position_ids) != 4):
            return None
    if is_tracing() and position_ids is not None and not patch.recurrent and not _has_pictures(inputs):
        if bounds is not None and cache_in(inputs) is None:
            inputs["use_cache"] = False  # transformers then finds the samples without leaving the graph.
        return None
    return _read_bounds(inputs, bounds, _keeps_cache(decoder, inputs))  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _read_bounds(inputs: Inputs, bounds: Tensor | None, keeps_cache: bool) -> Segments | None:
    rows, length = placing.tokens_in(inputs).shape[:2]
    if bounds is None:
        position_ids = inputs["position_ids"]
        lengths = lengths_from_counts(
            (position_ids if position_ids.dim() == 2 else position_ids[0]).expand(rows, -1)
        )
        is_padding_free = position_ids.dim() == 2 and not keeps_cache and _has_pictures(inputs)
        return Segments.of(lengths) if len(lengths) > rows or is_padding_free else None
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


def _read_packed(
    patch: Patch, decoder: Any, inputs: Inputs, given: Positions | None, segments: Segments
) -> Call:
    if segments.placement not in (None, describe_placement(patch.scheme)):
        raise ValueError(
            f"the collator must place tokens as the model does, by {describe_placement(patch.scheme)}; "
            f"got {segments.placement}. Make it from model.config after mrope.patch"
        )
    if cache_in(inputs) is not None:
        raise ValueError("packed samples can't share a cache, in which they would see each other; got one")
    tokens = placing.tokens_in(inputs)
    shape = tokens.shape[:2]
    if len(segments.sample_ids) != shape.numel():
        raise ValueError(
            f"the samples must fill the batch's {shape.numel()} tokens; got {len(segments.sample_ids)}"
        )
    segments = Segments(segments.lengths, segments.sample_ids.to(tokens.device))
    for key in (*VARLEN, *NEEDS_PATCH_IF_RECURRENT, "seq_idx"):
        inputs.pop(key, None)  # The towers would take them for their own.
    inputs["use_cache"] = False
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        _check_padding_trails(inputs.pop("attention_mask"), segments)

    counts, position_ids = segments.counts().view(shape), inputs.get("position_ids")
    if given is not None:
        request = placing.make_request(
            patch, decoder, inputs | {"attention_mask": given.mask}, None, shape[1]
        )
        ids = placing.place(request, given).ids
    elif position_ids is not None and position_ids.dim() == 3 and len(position_ids) > 1:
        ids = position_ids[-3:]
    elif patch.scheme.rule and media.has_media(inputs):
        ids = _place_packed_media(patch, decoder, inputs, segments, counts)
    else:
        ids = (counts if position_ids is None else position_ids.reshape(-1, shape[1]))[None]
    ids = ids.expand(3 if patch.scheme.rule else -1, *shape)
    position_ids = ids[0] if len(ids) == 1 else torch.cat([counts.to(ids.device)[None], ids])
    return Call(position_ids, segments=segments)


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
