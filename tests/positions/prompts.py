"""Prompts as lists of parts, the batches that a processor would make of them, and the oracle."""

from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

import mrope

PRESETS = ("qwen2-vl", "qwen2.5-vl", "qwen3-vl")
TEXT, IMAGE, VIDEO = 0, 1, 2
TOKEN_IDS = (11, 151_655, 151_656)
TIMESTAMP_TOKENS = 4


class Picture(NamedTuple):
    """An image, in patches."""

    height: int
    width: int


class Clip(NamedTuple):
    """A video, in patches."""

    frames: int
    height: int
    width: int
    seconds: float = 1.0


# A part is a Picture, a Clip, or a count of text tokens.
A = [2, Picture(4, 6), 2]
A_IDS = [
    [0, 1, 2, 2, 2, 2, 2, 2, 5, 6],
    [0, 1, 2, 2, 2, 3, 3, 3, 5, 6],
    [0, 1, 2, 3, 4, 2, 3, 4, 5, 6],
]

_sides = st.integers(1, 5).map(lambda tokens: 2 * tokens)
_seconds = st.integers(1, 100).map(lambda tenths_of_fps: 2 / (tenths_of_fps / 10))
texts = st.integers(1, 5)
media = st.builds(Picture, _sides, _sides) | st.builds(Clip, st.integers(1, 7), _sides, _sides, _seconds)
prompts = st.lists(texts | media, max_size=5)
presets = st.sampled_from(PRESETS)


def oracle(preset, prompt, start=0):
    """Each token's (kind, t, h, w), and the next position: one token at a time."""
    tokens, cursor = [], start

    def put(kind, times, height, width):
        nonlocal cursor
        origin = cursor
        for time in times:
            for row in range(height):
                for column in range(width):
                    tokens.append((kind, origin + time, origin + row, origin + column))
                    cursor = max(cursor, 1 + max(tokens[-1][1:]))

    def put_text(count):
        for _ in range(count):
            put(TEXT, [0], 1, 1)

    for part in prompt:
        if isinstance(part, int):
            put_text(part)
        elif isinstance(part, Picture):
            put(IMAGE, [0], part.height // 2, part.width // 2)
        elif preset == "qwen3-vl":
            for frame in range(part.frames):
                put_text(TIMESTAMP_TOKENS if frame else 0)
                put(VIDEO, [0], part.height // 2, part.width // 2)
        else:
            step = np.float32(2 * part.seconds if preset == "qwen2.5-vl" else 1)
            times = [int(np.float32(frame) * step) for frame in range(part.frames)]
            put(VIDEO, times, part.height // 2, part.width // 2)
    return tokens, cursor


def ids_of(tokens):
    return [[token[axis] for token in tokens] for axis in (1, 2, 3)]


def kinds_of(preset, prompt):
    return [token[0] for token in oracle(preset, prompt)[0]]


def make_batch(preset, rows, *, left=True, kinds=None):
    """`kinds` replaces the rows' own tokens, and leaves the grids as they are."""
    kinds = kinds or [kinds_of(preset, row) for row in rows]
    width = max(map(len, kinds))

    def padded(lists):
        gaps = [[0] * (width - len(each)) for each in lists]
        joined = [gap + each if left else each + gap for gap, each in zip(gaps, lists, strict=True)]
        return torch.tensor(joined, dtype=torch.int64)

    batch = {
        "input_ids": padded([[TOKEN_IDS[kind] for kind in row] for row in kinds]),
        "attention_mask": padded([[1] * len(row) for row in kinds]),
        "mm_token_type_ids": padded(kinds),
    }
    parts = [part for row in rows for part in row]
    if pictures := [[1, *part] for part in parts if isinstance(part, Picture)]:
        batch["image_grid_thw"] = torch.tensor(pictures)
    if clips := [part for part in parts if isinstance(part, Clip)]:
        batch["video_grid_thw"] = torch.tensor([clip[:3] for clip in clips])
        if preset == "qwen2.5-vl":
            batch["second_per_grid_ts"] = torch.tensor([clip.seconds for clip in clips])
    return batch


def pack(preset, samples):
    """The batch of one packed row, and its cu_seqlens."""
    bounds = np.cumsum([0, *(len(kinds_of(preset, sample)) for sample in samples)]).tolist()
    return make_batch(preset, [[part for sample in samples for part in sample]]), bounds


def positions_of(preset, *rows, left=True, **options):
    return mrope.load(preset).positions(make_batch(preset, rows, left=left), **options)


def without(batch, *keys):
    return {key: value for key, value in batch.items() if key not in keys}
