"""Where each token of a cache is. That is kept on the cache, not on the model that conversations share.

The record lies on the first attention layer, beside the keys that it was written for. Whoever crops,
reorders, joins or refills the cache changes those keys. The rows are then matched by their keys, and a token
that matches nothing has no known position. So no method of the cache needs to be watched.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mrope.positions.kinds import TEXT
from mrope.rotary import internals

PADDING = -1  # Beside the values of mm_token_type_ids.
UNKNOWN_ID = -1
_RECORD, _INTERRUPTED = "_mrope_record", "_mrope_interrupted"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Cursor(NamedTuple):
    """Where each row goes on. Every field is `[batch, 1]`."""

    next: Tensor
    known: Tensor
    taken: Tensor


class Tokens(NamedTuple):
    """What is known about each token. Every field is `[batch, tokens]`."""

    next: Tensor  # The first free position after the token.
    known: Tensor  # Whether `next` holds. It does not inside an image, or for a token that we never saw.
    kinds: Tensor
    taken: Tensor  # How many placeholders of an unfinished image or video have come so far.
    input_ids: Tensor
    shown: Tensor  # By the latest mask that covered it.

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens(*[function(field) for field in self])

    def followed_by(self, later: "Tokens") -> "Tokens":
        return Tokens(*[torch.cat([a.to(b.device), b], dim=1) for a, b in zip(self, later, strict=True)])

    def visible(self, mask: Tensor | None) -> Tensor:
        """The tokens that were no padding, and that the caller's `mask` does not hide now."""
        real = self.kinds != PADDING
        return real if mask is None else real & (mask.to(real.device) != 0)

    def cursor_after(self, visible: Tensor) -> Cursor:
        """The cursor after each row's last visible token. A row that has none begins at 0."""
        columns = torch.arange(visible.shape[1], device=visible.device)
        last = torch.where(visible, columns, 0).amax(1, keepdim=True)
        begun = visible.gather(1, last)
        known = self.known.gather(1, last) | ~begun
        return Cursor(self.next.gather(1, last) * begun, known, self.taken.gather(1, last) * begun)

    def end(self) -> Cursor:
        return self.cursor_after(self.visible(self.shown))


class _Record(NamedTuple):
    tokens: Tokens
    digest: str | None  # Of the scheme; None for keys that suit any.
    keys: Tensor
    checksums: Tensor | None  # Only of a static layer, whose keys are overwritten in place.
    steps: int = 0  # Tokens of text that follow `tokens` in every row. Decoding only counts them.


def next_position(cache: Any, attention_mask: Tensor | None = None) -> Tensor:
    """Where each row of a cache that a patched model filled goes on, as a `[batch]` tensor.

    Cached tokens do not count if `attention_mask`, or else the mask of the latest call, hides them. An empty
    cache gives a single 0 for all rows.
    """
    if not hasattr(cache, "layers"):
        raise ValueError(f"cache must be a transformers Cache; got {type(cache).__name__}")
    tokens = read(cache, None)
    if tokens is None:
        return torch.zeros(1, dtype=torch.long)
    rows, length = tokens.next.shape
    if attention_mask is not None:
        if attention_mask.dim() != 2 or len(attention_mask) != rows or attention_mask.shape[1] < length:
            raise ValueError(
                f"attention_mask must cover the cache's {rows} rows of {length} tokens; "
                f"got shape {list(attention_mask.shape)}"
            )
        tokens = tokens._replace(shown=attention_mask[:, :length])
    cursor = tokens.end()
    check_known(cursor.known)
    return cursor.next[:, 0]


def text(next_positions: Tensor) -> Tokens:
    zeros = torch.zeros_like(next_positions, dtype=torch.long)
    yes = zeros == 0
    return Tokens(next_positions, yes, zeros + TEXT, zeros, zeros + UNKNOWN_ID, yes)


def text_after(cursor: Cursor, count: int) -> Tokens:
    tokens = text(cursor.next + torch.arange(1, count + 1, device=cursor.next.device))
    return tokens._replace(known=cursor.known.expand(-1, count), taken=cursor.taken.expand(-1, count))


def check_known(known: Tensor) -> None:
    if torch.compiler.is_compiling():
        internals.assert_in_graph(known.all(), "the position after the cache's last token is unknown")
    elif not known.all():
        raise ValueError(
            "the cache must have been filled by a patched model, or come with position_ids; the position "
            f"after the last token of row {int(known.flatten().int().argmin())} is unknown. It is also "
            "unknown inside an image or a video, unless the rest of that follows with its grid, and after an "
            "image that was placed by position_ids, where positions= would tell it"
        )


def length_of(cache: Any) -> int:
    layer = _first_attention_layer(cache)
    length = 0 if layer is None else layer.get_seq_length()
    return int(length) if isinstance(length, Tensor) else length


def rows_of(cache: Any) -> int:
    """A quantized layer may hold none of its keys in the open. One row then stands for all."""
    keys = _first_attention_layer(cache).keys
    return len(keys) if keys.dim() == 4 else 1


def read(cache: Any, digest: str | None) -> Tokens | None:
    """The tokens of a cache as it is now, or None if it is empty. `digest` is that of the reader's scheme."""
    length = 0 if cache is None else length_of(cache)
    if not length:
        return None
    _check_complete(cache)
    layer = _first_attention_layer(cache)
    record: _Record | None = getattr(layer, _RECORD, None)
    if record is None:
        return _unseen(rows_of(cache), length, layer.keys.device)
    if record.steps:
        tokens = record.tokens.followed_by(
            text_after(record.tokens.cursor_after(record.tokens.visible(None)), record.steps)
        )
        record = _Record(tokens, record.digest, record.keys, None)
    if _is_current(record, layer):
        tokens = record.tokens
    else:
        if getattr(cache, "offloading", False):  # The keys may be on their way between devices.
            torch.accelerator.synchronize()
        tokens = _match_rows(record, layer, length)
    if digest and record.digest and digest != record.digest and tokens.known.any():
        raise ValueError("the cache must have been filled on the model's scheme; got one from another scheme")
    return tokens


def write(cache: Any, tokens: Tokens, digest: str | None) -> None:
    """Record all the tokens that `cache` holds."""
    layer, length = _first_attention_layer(cache), tokens.next.shape[1]
    if layer is None or length != length_of(cache):  # A hook has compressed the cache.
        return
    checksums = _checksums(layer.keys, length) if layer.is_compileable else None
    # Made anew, since torch.compile in 2.11 can't return a tuple that `_replace` made.
    setattr(layer, _RECORD, _Record(Tokens(*tokens), digest, layer.keys, checksums))
    setattr(cache.layers[0], _INTERRUPTED, None)


def next_step(cache: Any, digest: str, rows: int, mask: Tensor | None) -> Tensor | None:
    """A quick `read` for decoding: the position of one token right after the last of an untouched cache.

    None if the call is anything else. After the forward pass, `count_step` takes the place of `write`.
    """
    layer = _first_attention_layer(cache)
    record: _Record | None = getattr(layer, _RECORD, None)
    if record is None or record.digest != digest or not _is_current(record, layer):
        return None
    tokens = record.tokens
    if len(tokens.next) != rows or getattr(cache.layers[0], _INTERRUPTED, None):
        return None
    if mask is not None and (mask.shape != (rows, layer.get_seq_length() + 1) or not mask[:, -2:].all()):
        return None
    if not record.steps and not (tokens.known[:, -1] & (tokens.kinds[:, -1] != PADDING)).all():
        return None
    return tokens.next[:, -1:] + record.steps


def count_step(cache: Any) -> None:
    layer = _first_attention_layer(cache)
    record: _Record = getattr(layer, _RECORD)
    counted = _Record(record.tokens, record.digest, layer.keys, None, record.steps + 1)
    if _is_current(counted, layer):  # Or a hook has compressed the cache.
        setattr(layer, _RECORD, counted)


def mark_interrupted(cache: Any, layers: int) -> None:
    """Note that a pass through `layers` layers did not end, so some may hold tokens that others lack."""
    if getattr(cache, "layers", None):
        setattr(cache.layers[0], _INTERRUPTED, layers)


def _is_current(record: _Record, layer: Any) -> bool:
    if record.keys is not layer.keys or record.checksums is not None:
        return False
    return bool(record.tokens.next.shape[1] + record.steps == layer.get_seq_length())


def _check_complete(cache: Any) -> None:
    layers = getattr(cache.layers[0], _INTERRUPTED, None)
    if layers is None:
        return
    # A recurrent layer can't say what it has seen.
    lengths = {int(layer.get_seq_length()) if hasattr(layer, "keys") else None for layer in cache.layers}
    if len(lengths) > 1 or len(cache.layers) < layers:
        raise ValueError(
            "the cache must hold the same tokens in every layer; got one whose last forward pass was "
            "interrupted. Fill a new cache"
        )


def _first_attention_layer(cache: Any) -> Any:
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            return layer
    return None


def _unseen(rows: int, length: int, device: torch.device) -> Tokens:
    tokens = text(torch.zeros(rows, length, dtype=torch.long, device=device))
    return tokens._replace(known=~tokens.known)


def _checksums(keys: Tensor, length: int) -> Tensor:
    """The exact sum of the bits of each key's first head. A window holds only the last of `length` keys."""
    if keys.dim() != 4:
        return keys.new_zeros(1, 0, dtype=torch.int32)
    return keys.detach()[:, 0, :length].view(_INTEGERS[keys.itemsize]).sum(-1, dtype=torch.int32)


def _row_hashes(values: Tensor) -> Tensor:
    return (values.long() * torch.arange(1, 2 * values.shape[1] + 1, 2, device=values.device)).sum(1)


def _match_rows(record: _Record, layer: Any, length: int) -> Tokens:
    """Find for each row the recorded one with the same keys, in the columns that both hold."""
    recorded_rows, recorded = record.tokens.next.shape
    device, shared = record.tokens.next.device, min(recorded, length)
    before = _checksums(record.keys, recorded) if record.checksums is None else record.checksums
    now = _checksums(layer.keys, length)
    first_before, first_now = recorded - before.shape[1], length - now.shape[1]
    first = max(first_before, first_now)
    width = max(shared - first, 0)
    hashes_before = _row_hashes(before[:, first - first_before :][:, :width]).to(device).expand(recorded_rows)
    hashes_now = _row_hashes(now[:, first - first_now :][:, :width]).to(device)
    matches = hashes_now[:, None] == hashes_before
    if record.keys is layer.keys and len(matches) == recorded_rows:  # Rows never move within one tensor.
        matches = matches & torch.eye(recorded_rows, dtype=torch.bool, device=device)

    source = matches.int().argmax(1)
    tokens = record.tokens.map(lambda field: field[:, :shared])
    # Rows with the same keys can still go on in different places, and then nothing tells them apart.
    real = tokens.visible(None)
    places = _row_hashes((tokens.next * tokens.known * 1024 + tokens.taken + 1) * real)
    found = matches.any(1) & ~(matches & (places != places[source, None])).any(1)
    unseen = _unseen(len(source), length, device)
    pairs = zip(tokens, unseen, strict=True)
    matched = Tokens(*[torch.where(found[:, None], ours[source], blank[:, :shared]) for ours, blank in pairs])
    return matched.followed_by(unseen.map(lambda field: field[:, shared:]))
