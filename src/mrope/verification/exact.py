"""From measured frequencies to the round base and scaling that give them, if there are any."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mrope.spec import Linear, Llama3, Scaling, Spec, YaRN
from mrope.spec.origin import possible_slots
from mrope.spec.scaling import Origin, Slot, scaled_table
from mrope.verification.probe import Array

_BASE_DIGITS, _FACTOR_DIGITS = 7, 4


def exact_spec(measured: Spec, uncertainty: Array, noise: float) -> Spec:
    """Nothing moves by more than the measurement's own error, so no fault is rounded away."""
    found = np.array(measured.frequencies)
    rotating = found != 0

    def amplitude(*candidates: float) -> float:
        near = (each for each in candidates if abs(each / measured.amplitude - 1) <= 2 * noise)
        return next(near, measured.amplitude)

    for slots, origin in _origins(measured, found, uncertainty):
        table, own_amplitude, _ = scaled_table(slots, origin)
        if (np.abs(table - found) <= uncertainty)[rotating].all():
            factor = amplitude(own_amplitude, *_roundings(measured.amplitude, _FACTOR_DIGITS))
            if isinstance(origin.scaling, YaRN) and factor != own_amplitude:
                origin = Origin(origin.base, replace(origin.scaling, amplitude=factor))
            return replace(measured, frequencies=tuple(table * rotating), amplitude=factor, origin=origin)
    return replace(measured, amplitude=amplitude(1.0))


def _origins(spec: Spec, found: Array, uncertainty: Array) -> Iterator[tuple[list[Slot], Origin]]:
    """The plainest first."""
    known = np.flatnonzero(found > 0)
    if not known.size or found.min() < 0:
        return
    for slots in possible_slots(spec):
        exponents = np.array([pair / pairs for pair, pairs in slots])
        for base in _bases(found[known], uncertainty[known], exponents[known]):
            yield slots, Origin(base)
            unscaled = base**-exponents
            with suppress(ValueError, OverflowError):  # No scaling has such settings.
                for scaling in _scalings(unscaled[known], found[known], uncertainty[known], spec.amplitude):
                    yield slots, Origin(base, scaling)


def _bases(found: Array, uncertainty: Array, exponents: Array) -> list[float]:
    """From the slope of all pairs, and from that of the fastest, which a scaling leaves evenly spaced."""
    if not np.ptp(exponents):  # Every base gives the same table.
        return [10_000.0]
    fastest = exponents <= np.unique(exponents)[1]
    estimates = []
    for pairs in (slice(None), fastest):
        slope = np.polyfit(exponents[pairs], np.log(found[pairs]), 1, w=(found / uncertainty)[pairs])[0]
        estimates += _roundings(math.exp(min(-slope, 100)), _BASE_DIGITS)
    return [base for base in sorted(set(estimates), key=_by_roundness) if base > 1]


def _scalings(unscaled: Array, found: Array, uncertainty: Array, amplitude: float) -> Iterator[Scaling]:
    slowed = np.flatnonzero(unscaled - found > uncertainty)
    if not slowed.size:
        return
    # YaRN's band may end past the last pair. Its amplitude then tells the factor.
    estimates = unscaled[-1] / found[-1], math.exp(min(10 * (amplitude - 1), 100))
    factors = {factor for each in estimates for factor in _roundings(each, _FACTOR_DIGITS) if factor > 1}
    # The first slowed pair and the one before it bracket the period at which the band starts.
    longest = math.tau / unscaled[slowed[0]]
    shortest = math.tau / unscaled[slowed[0] - 1] if slowed[0] else longest
    for factor in sorted(factors, key=_by_roundness):
        yield Linear(factor)
        for kind, rotations in ((YaRN, YaRN.beta_fast), (Llama3, Llama3.high_turns)):
            for length in _round_lengths(shortest * rotations, longest * rotations):
                yield kind(factor, length)


def _round_lengths(low: float, high: float) -> list[int]:
    """Powers of two, then multiples of the largest powers of two and of ten that leave a few between."""
    lengths: list[int] = []
    for radix, places in ((2, 0), (10, 1), (2, 4)):
        unit = radix ** max(int(math.log(high, radix)) - places, 0)
        lengths += range(math.ceil(low / unit) * unit, int(high) + 1, unit)
    return list(dict.fromkeys(lengths))


def _roundings(value: float, most_digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for digits in range(1, most_digits + 1)]


def _by_roundness(value: float) -> tuple[int, float]:
    """Sorts the roundest number first."""
    return len(f"{value:.15e}".partition("e")[0].rstrip("0")), value
