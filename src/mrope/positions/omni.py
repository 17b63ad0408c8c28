"""The cursor of the families with audio, where a video and its soundtrack share one stretch of time.

Qwen3-Omni counts in float32, so where a sum is rounded shows in its ids. That is why the markers around an
item are steps of their own here, though they count like text.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mrope.positions.arrays import Array
from mrope.positions.blocks import PADDING, SOUNDTRACK, TEXT_RUN, Block, text_block
from mrope.positions.cursor import HostPositions, read_starts
from mrope.positions.limits import MAX_FLOAT32_POSITION
from mrope.positions.rule import Rule


def follow_omni_cursor(
    samples: list[list[Block]], start: object, rule: Rule, real: Array | None
) -> HostPositions:
    """Join the samples' blocks, in order. `real` marks the tokens that are not padding."""
    dtype: Any = np.float32 if rule.fractional else np.int64
    pieces, nexts, deltas = [np.empty((3, 0), dtype)], [], []
    for blocks, first in zip(samples, read_starts(start, len(samples), rule.fractional), strict=True):
        ids = np.concatenate([pieces[0], *_SampleCursor(dtype(first), rule).place(blocks)], axis=1)
        # The cursor may have fallen behind a video that outlasts its soundtrack.
        following = ids.max() + 1 if ids.size else first
        if rule.fractional and following >= MAX_FLOAT32_POSITION:
            raise ValueError(
                f"this family counts in float32, so positions must stay below {MAX_FLOAT32_POSITION}; "
                f"got {following:.0f}"
            )
        pieces.append(ids)
        nexts.append(following)
        deltas.append(following - ids.shape[1])
    if real is None:
        return HostPositions(np.concatenate(pieces, axis=1), nexts, deltas)
    padded = np.zeros((3, real.size), dtype)
    for row, values in zip(padded, np.concatenate(pieces, axis=1), strict=True):
        row[real.ravel()] = values
    return HostPositions(padded, nexts, deltas)


class _SampleCursor:
    """Places one sample's blocks."""

    def __init__(self, cursor: Any, rule: Rule) -> None:
        self.cursor = cursor
        self.steps_per_chunk = rule.steps_per_chunk

    def place(self, blocks: list[Block]) -> Iterator[Array]:
        text_tokens = closing = 0
        for block, following in zip(blocks, [*blocks[1:], None], strict=False):
            if block.kind == TEXT_RUN:
                text_tokens += block.tokens
            elif block.kind not in (PADDING, SOUNDTRACK):
                soundtrack = following if following and following.kind == SOUNDTRACK else None
                markers = 2 if soundtrack else 1
                yield from self._text(text_tokens, closing, markers)
                ids = self._merge(block, soundtrack) if soundtrack else self._at_cursor(block)
                yield ids
                self.cursor = (ids[:, -1] if soundtrack else ids).max() + 1
                text_tokens, closing = 0, markers
        yield from self._text(text_tokens, closing, 0)

    def _text(self, tokens: int, closing: int, opening: int) -> Iterator[Array]:
        """Text that begins with the last item's `closing` markers and ends with the next one's `opening`."""
        closing = min(closing, tokens)
        opening = min(opening, tokens - closing)
        if closing:
            yield self._at_cursor(markers := self._markers(closing))
            self.cursor = self.cursor + (markers.span - 1) + 1
        for block in (text_block(tokens - closing - opening), self._markers(opening)):
            yield self._at_cursor(block)
            self.cursor += block.span

    def _markers(self, count: int) -> Block:
        if count == 2 and self.steps_per_chunk:  # Those of the video and of its audio share a position.
            return Block(np.zeros((3, 2)), 2, 1, TEXT_RUN)
        return text_block(count)

    def _merge(self, video: Block, soundtrack: Block) -> Array:
        """Both streams in the order of time, or of chunks of time. The video wins ties."""
        streams = [self._at_cursor(video), self._at_cursor(soundtrack)]
        times = [stream[0] for stream in streams]
        if self.steps_per_chunk:
            times = [_chunks(block.coordinates[0], self.steps_per_chunk) for block in (video, soundtrack)]
        order = np.concatenate(times).argsort(kind="stable")
        merged: Array = np.concatenate(streams, axis=1).take(order, axis=1)
        return merged

    def _at_cursor(self, block: Block) -> Array:
        ids: Array = np.add(block.coordinates, self.cursor, dtype=self.cursor.dtype, casting="unsafe")
        return ids


def _chunks(times: Array, steps: int) -> Array:
    """Each token's chunk. None is ever empty, so after a jump in time the count catches up token by token."""
    index = np.arange(len(times))
    chunks: Array = index + np.minimum.accumulate(times // steps - index)
    return chunks
