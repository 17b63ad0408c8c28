"""`explain`: one vector's rotation, pair by pair, in plain arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mrope.analysis.specs import channels, letters, spec_of
from mrope.analysis.spectrum import period
from mrope.spec import AXIS_NAMES, MAX_HEAD_DIM, UNROTATED, Spec
from mrope.spec.numbers import check_float, check_int, check_list

_EXAMPLE = (1, 0, 2, 1, 0, 3)
_LARGEST = 2**53


@dataclass(frozen=True)
class PairRotation:
    """What happens to one pair. `frequency` is in radians a step; `period` is None if it never rotates."""

    channels: tuple[int, int]
    axis: str
    frequency: float
    period: float | None
    angle: float
    before: tuple[float, float]
    after: tuple[float, float]


@dataclass(frozen=True)
class Explanation:
    spec: Spec
    position: list[float]
    vector: list[float]
    turns: list[PairRotation]
    result: list[float]


def explain(
    model: object = None,
    vector: Sequence[float] | None = None,
    position: Sequence[float] | None = None,
    *,
    vision: bool = False,
    head: int = 0,
) -> Explanation:
    """Rotate `vector` to `position`, which is (t, h, w) or one number for all three.

    Without a model, this is 1D RoPE with base 10,000 and adjacent pairs, on [1, 0, 2, 1, 0, 3] at position 1.
    With one, the defaults are a vector of ones at (1, 2, 3). `head` is the KV head, under `Spec.by_head`.

    >>> [round(value, 4) for value in explain().result]
    [0.5403, 0.8415, 1.9514, 1.0917, -0.0065, 3.0]
    """
    if position is None:
        position = [1] if model is None else [1, 2, 3]
    where = _numbers("position", position, 1, 3)
    if len(where) == 2:
        raise ValueError("position must hold one number, or three as (t, h, w); got 2")
    where *= 3 // len(where)
    if model is None:
        vector = _numbers("vector", _EXAMPLE if vector is None else vector, 2, MAX_HEAD_DIM)
        if len(vector) % 2:
            raise ValueError(f"vector must hold an even count of numbers, to form pairs; got {len(vector)}")
        model = Spec.plain(len(vector), pairing="adjacent")
    spec = spec_of(model, vision).at_length(max(where) + 1)
    before = _numbers(
        "vector", [1] * spec.head_dim if vector is None else vector, spec.head_dim, spec.head_dim
    )
    rows = letters(spec)
    row = rows[check_int("head", head, 0, len(rows) - 1)]

    after, pairs = list(before), []
    for (a, b), axis, rate in zip(channels(spec.pairing, len(row)), row, spec.frequencies, strict=True):
        frequency = 0.0 if axis == UNROTATED else rate
        angle = frequency * where[AXIS_NAMES.index(axis)] if frequency else 0.0
        cos, sin = spec.amplitude * math.cos(angle), spec.amplitude * math.sin(angle)
        x, y = before[a], before[b]
        after[a], after[b] = x * cos - y * sin, x * sin + y * cos
        steps = period(frequency) if frequency else None
        pairs.append(PairRotation((a, b), axis, frequency, steps, angle, (x, y), (after[a], after[b])))
    return Explanation(spec, where, before, pairs, after)


def _numbers(name: str, values: object, fewest: int, most: int) -> list[float]:
    numbers = [
        check_float(f"each number of {name}", value) for value in check_list(name, values, fewest, most)
    ]
    if abs(largest := max(numbers, key=abs)) > _LARGEST:
        raise ValueError(f"each number of {name} must be within 2^53 of 0; got {largest:g}")
    return numbers
