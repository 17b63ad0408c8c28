"""Where each token of a cache is. That is kept on the cache, not on the model that conversations share.

The record lies on the first attention layer, with a checksum of each key that it was written for. Whoever
crops, reorders, joins or refills the cache changes those keys. The rows are then matched by their checksums,
and one that matches none has no known position. So no method of the cache needs to be watched.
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
    keys: Tensor  # Only to tell whether the layer has other memory now, in which equal rows may have moved.
    checksums: Tensor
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
            "unknown after the keys were cast or edited, inside an image or a video unless the rest follows "
            "with its grid, and after an image that position_ids placed, where positions= would tell it"
        )


def length_of(cache: Any) -> int:
    layer = None if cache is None else first_attention_layer(cache)
    length = 0 if layer is None else layer.get_seq_length()
    return int(length) if isinstance(length, Tensor) else length


def rows_of(cache: Any) -> int:
    """A quantized layer may hold none of its keys in the open. One row then stands for all."""
    keys = first_attention_layer(cache).keys
    return len(keys) if keys.dim() == 4 else 1


def read(cache: Any, digest: str | None) -> Tokens | None:
    """The tokens of a cache as it is now, or None if it is empty. `digest` is that of the reader's scheme."""
    length = length_of(cache)
    if not length:
        return None
    if not is_complete(cache):
        raise ValueError(
            "the cache must hold the same tokens in every layer; got one whose last forward pass was "
            "interrupted. Fill a new cache"
        )
    layer = first_attention_layer(cache)
    record: _Record | None = getattr(layer, _RECORD, None)
    if record is None:
        return _unseen(rows_of(cache), length, layer.keys.device)
    tokens = record.tokens
    if record.steps:
        tokens = tokens.followed_by(text_after(tokens.cursor_after(tokens.visible(None)), record.steps))
    if torch.compiler.is_compiling() or not _is_unchanged(record, cache):
        tokens = _match_rows(tokens, record, cache)
    elif length < tokens.next.shape[1]:
        tokens = tokens.map(lambda field: field[:, :length])
    if digest and record.digest and digest != record.digest and tokens.known.any():
        raise ValueError("the cache must have been filled on the model's scheme; got one from another scheme")
    return tokens


def write(cache: Any, tokens: Tokens, digest: str | None, steps: int = 0) -> None:
    """Record all the tokens that `cache` holds."""
    layer = first_attention_layer(cache)
    if layer is None or tokens.next.shape[1] + steps != length_of(cache):  # A hook has compressed the cache.
        return
    setattr(layer, _RECORD, _Record(tokens, digest, layer.keys, _checksums(cache), steps))
    setattr(cache.layers[0], _INTERRUPTED, None)


def next_step(cache: Any, digest: str, rows: int, mask: Tensor | None) -> Tensor | None:
    """A quick `read` for decoding: the position of one token right after the cache's last, `[batch, 1]`.

    None if the call is anything else. After the forward pass, `count_step` takes the place of `write`.
    """
    record: _Record | None = getattr(first_attention_layer(cache), _RECORD, None)
    if record is None or record.digest != digest or getattr(cache.layers[0], _INTERRUPTED, None):
        return None
    tokens, length = record.tokens, length_of(cache)
    steps = length - tokens.next.shape[1]
    if len(tokens.next) != rows or steps < 0 or not _is_unchanged(record, cache):
        return None
    if mask is not None and (mask.shape != (rows, length + 1) or not mask[:, -2:].all()):
        return None
    if not record.steps and not (tokens.known[:, -1] & (tokens.kinds[:, -1] != PADDING)).all():
        return None
    return tokens.next[:, -1:] + steps


def count_step(cache: Any, length: int) -> None:
    """`length` is that of the cache with the new token."""
    record: _Record = getattr(first_attention_layer(cache), _RECORD)
    write(cache, record.tokens, record.digest, length - record.tokens.next.shape[1])


def mark_interrupted(cache: Any, layers: int) -> None:
    """Note that a pass through `layers` layers did not end, so some may hold tokens that others lack."""
    if getattr(cache, "layers", None):
        setattr(cache.layers[0], _INTERRUPTED, layers)


def is_complete(cache: Any) -> bool:
    """False if a forward pass was interrupted between two layers."""
    layers = getattr(cache.layers[0], _INTERRUPTED, None)
    if layers is None:
        return True
    # A recurrent layer can't say what it has seen.
    lengths = {int(layer.get_seq_length()) if hasattr(layer, "keys") else None for layer in cache.layers}
    return len(lengths) == 1 and len(cache.layers) >= layers


def _is_unchanged(record: _Record, cache: Any) -> bool:
    """Whether the cache holds the recorded keys where they were, though it may have lost the last ones."""
    keys = first_attention_layer(cache).keys
    lost = record.tokens.next.shape[1] + record.steps - length_of(cache)
    has_moved = keys is not record.keys and (not keys.numel() or keys.data_ptr() != record.keys.data_ptr())
    if lost < 0 or has_moved:
        return False
    return torch.equal(record.checksums[:, : max(record.checksums.shape[1] - lost, 0)], _checksums(cache))


def first_attention_layer(cache: Any) -> Any:
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            return layer
    return None


def _unseen(rows: int, length: int, device: torch.device) -> Tokens:
    tokens = text(torch.zeros(rows, length, dtype=torch.long, device=device))
    return tokens._replace(known=~tokens.known)


def _checksums(cache: Any) -> Tensor:
    """The exact sum of the bits of each key's first head. A window holds only the last keys."""
    if getattr(cache, "offloading", False):  # The keys may be on their way between devices.
        torch.accelerator.synchronize()
    keys: Tensor = first_attention_layer(cache).keys
    if keys.dim() != 4:
        return keys.new_zeros(1, 0, dtype=torch.int32)
    return keys.detach()[:, 0, : length_of(cache)].view(torch.int32).sum(-1, dtype=torch.int32)


def _row_hashes(values: Tensor) -> Tensor:
    return (values.long() * torch.arange(1, 2 * values.shape[1] + 1, 2, device=values.device)).sum(1)


def _match_rows(tokens: Tokens, record: _Record, cache: Any) -> Tokens:
    """Find for each row the one among `tokens` with the same keys, in the columns that both hold."""
    (recorded_rows, recorded), length = tokens.next.shape, length_of(cache)
    device, shared = tokens.next.device, min(recorded, length)
    before, now = record.checksums, _checksums(cache)
    first_before, first_now = recorded - before.shape[1], length - now.shape[1]
    first = max(first_before, first_now)
    width = max(shared - first, 0)
    hashes_before = _row_hashes(before[:, first - first_before :][:, :width]).to(device).expand(recorded_rows)
    hashes_now = _row_hashes(now[:, first - first_now :][:, :width]).to(device)
    matches = hashes_now[:, None] == hashes_before
    if record.keys is first_attention_layer(cache).keys and len(matches) == recorded_rows:
        # In the same tensor, a row whose keys are unchanged has not moved.
        stayed = matches & torch.eye(recorded_rows, dtype=torch.bool, device=device)
        matches = torch.where(stayed.any(1, keepdim=True), stayed, matches)

    source = matches.int().argmax(1)
    tokens = tokens.map(lambda field: field[:, :shared])
    # Rows with the same keys can still go on in different places, and then nothing tells them apart.
    real = tokens.visible(None)
    places = _row_hashes((tokens.next * tokens.known * 1024 + tokens.taken + 1) * real)
    found = matches.any(1) & ~(matches & (places != places[source, None])).any(1)
    unseen = _unseen(len(source), length, device)
    pairs = zip(tokens, unseen, strict=True)
    matched = Tokens(*[torch.where(found[:, None], ours[source], blank[:, :shared]) for ours, blank in pairs])
    return matched.followed_by(unseen.map(lambda field: field[:, shared:]))
