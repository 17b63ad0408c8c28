"""A long prefill in pieces, so that the decoder's working memory does not grow with the prompt.

The pieces are cut from the row of the batch's distinct tokens. The cache grows to its full length at once,
and each piece writes its keys and values there.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from mrope.integrations.hf import deduplication, obstacles, position_cache
from mrope.integrations.hf.call import Source
from mrope.integrations.hf.inputs import Inputs, cache_argument, cache_in, tokens_in
from mrope.integrations.hf.prefixes import Distinct, find_distinct
from mrope.integrations.hf.segments import Index, Piece, Segments, Span
from mrope.positions.arrays import Array

# Enough to keep the matrix products at full speed.
TOKENS = {"cpu": 2048, "cuda": 8192}


def is_long(inputs: Inputs) -> bool:
    """A short turn on a long cache is one piece. That spares it a mask, and a copy of the grouped keys."""
    tokens, cache = tokens_in(inputs), cache_in(inputs)
    cached = position_cache.length_of(cache) if len(tokens) == 1 and isinstance(cache, DynamicCache) else 0
    return tokens.device.type in TOKENS and cached + tokens.shape[1] > TOKENS[tokens.device.type]


def prefill(run: Callable[[Inputs], Any], decoder: Any, inputs: Inputs, source: Source) -> Any:
    """What `run(inputs)` would return, or None if the call can't be cut."""
    if obstacles.why_not_pieces(decoder, inputs):
        return None
    cache = cache_in(inputs)
    cached = position_cache.length_of(cache)
    visible = deduplication.read_mask(decoder, inputs, source, cached)
    if isinstance(visible, str) or obstacles.why_not_repeated(decoder) or obstacles.why_not_modules(decoder):
        return None
    if decoder._mrope.recurrent and not (len(visible) == 1 and visible.all()):
        return None  # Its state in the cache is one for the whole batch.
    inputs, real = deduplication.embedded(decoder, inputs), visible[:, cached:]
    batch = deduplication.flatten(inputs, source)
    found = None if cached else deduplication.choose(decoder, batch, real, source)[0]
    found = found or find_distinct(None, real)
    if cache is None:
        cache = DynamicCache(config=decoder.config)
        inputs = inputs | {cache_argument(): cache}

    stores: dict[int, tuple[Tensor, Tensor]] = {}
    hidden, pieces = None, list(_cut(found, visible, TOKENS[batch.embeds.device.type]))
    try:
        for kept, spans in pieces:
            piece = Piece(spans, real.shape, stores)
            segments = replace(Segments.of([len(kept)]), unmasked=True, piece=piece)
            outputs = run(inputs | deduplication.as_row(inputs, batch, kept, segments))
            states = outputs.last_hidden_state[0]
            hidden = states.new_empty(*real.shape, states.shape[-1]) if hidden is None else hidden
            hidden.flatten(0, 1)[torch.from_numpy(kept)] = states
        assert hidden is not None
        origins = found.kept[found.places]
        _copy_from_origins([hidden], origins, np.ones_like(real), 0)
        _copy_from_origins([x for pair in stores.values() for x in pair], origins, real, cached)
    except BaseException:
        for layer in stores:  # Or the cache would seem to hold tokens that were never written.
            cache.layers[layer].crop(-real.shape[1])
        raise
    outputs["last_hidden_state"] = hidden
    where = "one piece" if len(pieces) == 1 else f"{len(pieces)} pieces"
    decoder._mrope.log.latest_call = f"computed {len(found.kept):,} of {real.size:,} tokens in {where}"
    return outputs


def _cut(found: Distinct, visible: Array, most: int) -> Iterator[tuple[Array, list[Span]]]:
    """Pieces of equal size: the flat indices of their tokens, and a span for each row that they touch."""
    width, cached = found.places.shape[1], visible.shape[1] - found.places.shape[1]
    rows, columns = np.divmod(found.kept, width)
    columns, ends = columns + cached, np.cumsum(found.lengths)
    for part in np.array_split(np.arange(len(found.kept)), -(-len(found.kept) // most)):
        spans, segments = [], ends.searchsorted(part, "right")
        for segment in np.unique(segments):
            own, path = part[segments == segment], found.paths[segment]
            path = path[: len(path) - (ends[segment] - own[-1] - 1)]
            earlier = np.flatnonzero(visible[rows[own[0]], :cached])
            keys = _index(
                np.concatenate([np.full_like(earlier, rows[own[0]]), rows[path]]),
                np.concatenate([earlier, columns[path]]),
            )
            spans.append(Span(len(own), _index(rows[own], columns[own]), keys))
        yield found.kept[part], spans


def _index(rows: Array, columns: Array) -> Index:
    """Neighbours get a slice, which copies nothing."""
    if (rows == rows[0]).all() and (np.diff(columns) == 1).all():
        return int(rows[0]), slice(int(columns[0]), int(columns[-1]) + 1)
    return torch.from_numpy(rows), torch.from_numpy(columns)


def _copy_from_origins(tensors: list[Tensor], origins: Array, wanted: Array, offset: int) -> None:
    """Give each wanted token that was not computed the values of the one that stands for it."""
    width = origins.shape[1]
    for row, own in enumerate(origins):
        columns = np.flatnonzero(wanted[row] & (own != row * width + np.arange(width)))
        if len(columns):
            target = _index(np.full_like(columns, row), columns + offset)
            origin = _index(own[columns] // width, own[columns] % width + offset)
            for x in tensors:
                # torch refuses to scatter a view of a tensor into that tensor.
                x[target] = x[origin] if isinstance(target[1], slice) else x[origin].clone()
