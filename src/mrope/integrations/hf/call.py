"""`Call`: the one description of a forward pass, read from whatever its caller passed."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.import_utils import is_tracing

from mrope.integrations.hf import media, position_cache
from mrope.integrations.hf import position_ids as placing
from mrope.integrations.hf.inputs import Inputs, by_axis, cache_in, keeps_cache, needs_gradient, tokens_in
from mrope.integrations.hf.media_positions import Margins
from mrope.integrations.hf.packed_positions import find_segments, place_packed
from mrope.integrations.hf.position_cache import Tokens
from mrope.integrations.hf.segments import Segments
from mrope.integrations.hf.state import Patch
from mrope.integrations.hf.streaming import StreamingCache
from mrope.integrations.hf.video_tokens import find_videos
from mrope.positions.arrays import Array
from mrope.positions.result import Positions


class Source(NamedTuple):
    """What deduplication must know about a call, and the decoder's own arguments no longer tell."""

    entrance: Any
    input_ids: Tensor | None
    needs_gradient: bool  # Of a tensor that the caller passed.


@dataclass(frozen=True)
class Call:
    position_ids: Tensor | None  # As the stock decoder takes them.
    tokens: Tokens | None = None  # Of the whole cache after the call. None leaves its record alone.
    segments: Segments | None = None
    margins: Margins | None = None
    deltas: Tensor | None = None
    step_to: int = 0  # The cache's new length after a decoding step, whose token the record only counts.
    source: Source | None = None  # None for a call that is never deduplicated.
    videos: tuple[Array, ...] = ()  # The tokens of those that are to be pruned.


@dataclass
class Generating:
    """One run of `generate`. It places the prompt once, and counts on from there without asking us."""

    given: Positions | None = None
    prompt: placing.Placed | None = None
    tokens: Tokens | None = None  # Those of the cache and of the prompt.
    grids: Inputs = field(default_factory=dict)  # transformers drops them once it has run the tower.
    correction: Tensor | None = None  # For its count, after a prompt that does not end in text.
    decoding: bool = False
    cache: Any = None

    def step(self, inputs: Inputs, has_cache: bool) -> Call:
        position_ids = inputs["position_ids"]
        if self.prompt is None or (self.decoding and has_cache and self.correction is None):
            return Call(position_ids)
        rows, new = tokens_in(inputs).shape[:2]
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


def read_call(entrance: Any, decoder: Any, inputs: Inputs) -> Call:
    """Take all that says where tokens are out of `inputs`, and with it any media that the cache holds."""
    patch, given = entrance._mrope, inputs.get("positions")
    call = _place_call(patch, decoder, inputs)
    rows, width = tokens_in(inputs).shape[:2]
    if patch.prune_video and entrance is not decoder and width > 1 and media.has_media(inputs):
        grids = given.grids if isinstance(given, Generating) else {}
        call = replace(call, videos=find_videos(inputs | grids, patch.scheme.rule, decoder.embed_tokens))
        if call.videos and call.segments is not None:
            raise ValueError("prune_video needs one sample in each row; got a packed row with video")
    if call.segments is not None or not rows or width < 2 or not patch.deduplicate:
        return call
    # Looking for shared tokens breaks a compiled graph, which a tower does anyway.
    if torch.compiler.is_compiling() and not media.has_pixels(inputs):
        return call
    return replace(call, source=Source(entrance, inputs.get("input_ids"), needs_gradient(inputs)))


def _place_call(patch: Patch, decoder: Any, inputs: Inputs) -> Call:
    given, position_ids, cache = inputs.pop("positions", None), inputs.get("position_ids"), cache_in(inputs)
    new = tokens_in(inputs).shape[1]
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

    segments = find_segments(patch, decoder, inputs, given)
    if segments is not None:
        return Call(place_packed(patch, decoder, inputs, given, segments), segments=segments)
    is_flat = position_ids is not None and (position_ids.dim() == 2 or len(position_ids) == 1)
    if is_flat and patch.has_grids and media.has_new_pictures(inputs):
        raise ValueError(
            "position_ids must have the three axes t, h and w in a call with images or video; got shape "
            f"{list(inputs['position_ids'].shape)}. Leave them out, and the model places the tokens"
        )
    needs_no_record = position_ids is not None or (given is None and not patch.has_grids)
    if needs_no_record and (not keeps_cache(decoder, inputs) or _is_static_graph(cache)):
        return Call(position_ids)
    return _read_rows(patch, decoder, inputs, given)


def _read_rows(patch: Patch, decoder: Any, inputs: Inputs, given: Positions | None) -> Call:
    """A call with one sample a row, which may go on from a cache."""
    position_ids, cache = inputs.get("position_ids"), cache_in(inputs)
    rows, new = tokens_in(inputs).shape[:2]
    if isinstance(cache, StreamingCache):
        cache.check_input(patch.digest, rows, inputs.pop("attention_mask", None))
    is_plain_step = new == 1 and cache is not None and given is None
    if is_plain_step and (step := _read_step(patch, inputs, rows)) is not None:
        return step
    cached = position_cache.read(cache, patch.digest)
    if cached is None and given is not None and inputs.get("attention_mask") is None:
        inputs["attention_mask"] = given.mask
    request = placing.make_request(patch, decoder, inputs, cached, new)
    if position_ids is not None:
        return Call(position_ids, request.all_tokens(placing.from_position_ids(request, position_ids)))
    placed = placing.place(request, given, may_cut=cache is not None, counts_padding=True)
    if given is None and cached is None and not patch.has_grids and placed.margins is None:
        return Call(None, request.all_tokens(placed.tokens))  # The stock count is the same.
    if given is not None and len(placed.ids) == 1 and cache is None and request.mask is None:
        # Or transformers would take each jump in the positions for the start of a packed sample.
        inputs["attention_mask"] = torch.ones(rows, new, dtype=torch.bool, device=request.device)
    ids = placed.ids[0] if len(placed.ids) == 1 else placed.ids
    return Call(ids, request.all_tokens(placed.tokens), None, placed.margins, placed.deltas)


def _read_step(patch: Patch, inputs: Inputs, rows: int) -> Call | None:
    """A decoding step takes a few tensor operations this way, and dozens the general way."""
    mask = inputs.get("attention_mask")
    if is_tracing() or media.has_media(inputs):
        return None
    if mask is not None and (not isinstance(mask, Tensor) or patch.recurrent or patch.window):
        return None
    cache, position_ids = cache_in(inputs), inputs.get("position_ids")
    ids = position_cache.next_step(cache, patch.digest, rows, mask)
    if ids is None:
        return None
    if position_ids is None:
        position_ids = ids.expand(3, -1, -1) if patch.has_grids else ids
    elif by_axis(position_ids).to(ids.device).ne(ids).any():
        return None
    return Call(position_ids, step_to=position_cache.length_of(cache) + 1)


def _is_static_graph(cache: Any) -> bool:
    """It may become a CUDA graph, which can neither read a length nor keep a tensor."""
    return cache is not None and cache.is_compileable and is_tracing()
