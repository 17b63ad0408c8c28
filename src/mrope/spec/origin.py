"""The base and scaling that a spec's frequencies come from."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from mrope.spec.allocation import Spec
from mrope.spec.scaling import Origin, Proportional, Scaling, Slot, scaled_table

_ULPS = 64  # More than the rounding of a power and of its inverse can move a base.


def find_origin(spec: Spec) -> tuple[Origin, list[Slot]] | None:
    """What gives exactly this spec's table, and each pair's place in that table. None if nothing known does.

    `spec.origin` is only a candidate, because `dataclasses.replace` can change the frequencies beneath it.
    """
    for slots in possible_slots(spec):
        remembered = [spec.origin] if spec.origin else []
        for origin in (*remembered, *map(Origin, _possible_bases(spec, slots))):
            try:
                if _rebuild(spec, origin, slots) == spec:
                    return origin, slots
            except ValueError:  # LongRoPE's factors may not fit these slots.
                continue
    return None


def rescale(spec: Spec, scaling: Scaling | None) -> Spec:
    """The spec at its own base under `scaling`, in place of any scaling that it has."""
    found = find_origin(spec)
    if found is None:
        raise ValueError(
            "the base of these frequencies is unknown: they were given one by one, or saved under a scaling "
            "without their origin. Start from the unscaled scheme, or build a Spec with base= and scaling="
        )
    origin, slots = found
    if isinstance(origin.scaling, Proportional) and 0 in spec.frequencies:
        raise ValueError(
            "Proportional scaling has left pairs without an axis, so it cannot be replaced. "
            "Start from the unscaled scheme"
        )
    if isinstance(scaling, Proportional) and spec.rotary_dim != spec.head_dim:
        raise ValueError(
            f"Proportional scaling spans the whole head; got a spec that rotates {spec.rotary_dim} of "
            f"{spec.head_dim} channels"
        )
    return _rebuild(spec, Origin(origin.base, scaling), slots)


def _rebuild(spec: Spec, origin: Origin, slots: list[Slot]) -> Spec:
    table, amplitude, stretch = scaled_table(slots, origin)
    frequencies = tuple(new if old else 0.0 for new, old in zip(table, spec.frequencies, strict=True))
    return replace(spec, frequencies=frequencies, amplitude=amplitude, stretch=stretch, origin=origin)


def possible_slots(spec: Spec) -> Iterator[list[Slot]]:
    """One table for the head, one for each block as in `axial`, or one for every three as in `shared`."""
    pairs = len(spec.axes)
    yield [(pair, pairs) for pair in range(pairs)]
    blocks = [len(list(block)) for _, block in groupby(spec.axes)]
    yield [(pair, size) for size in blocks for pair in range(size)]
    if pairs % 3 == 0:
        yield [(pair // 3, pairs // 3) for pair in range(pairs)]


def _possible_bases(spec: Spec, slots: list[Slot]) -> list[float]:
    """The bases that give the slowest pair its frequency without scaling, the roundest first."""
    rotated = [
        (pair / size, rate) for (pair, size), rate in zip(slots, spec.frequencies, strict=True) if rate
    ]
    exponent, frequency = max(rotated, default=(0, 1))
    if not exponent:  # Every base gives the same table.
        return [10_000.0]
    if not 1e-300**exponent < frequency < 1:
        return []
    estimate = frequency ** (-1 / exponent)
    rounded = [float(f"{estimate:.{digits}g}") for digits in range(1, 16)]
    near = [estimate + step * math.ulp(estimate) for step in range(-_ULPS, _ULPS + 1)]
    return [base for base in dict.fromkeys(rounded + near) if base > 1 and base**-exponent == frequency]
