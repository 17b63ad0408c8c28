"""Frequency tables, and the scaling that stretches them over a longer context."""

import math
from dataclasses import KW_ONLY, dataclass

from mrope.spec.numbers import finite, whole


@dataclass(frozen=True)
class YaRN:
    """Slow the pairs that turn little within the trained length, and leave the fast ones alone.

    A pair with more than `beta_fast` turns in `original_length` steps keeps its frequency; one with fewer
    than `beta_slow` is slowed by `factor`; those between are blended. `truncate` widens the blended band to
    whole pairs. `amplitude` multiplies cos and sin, by default with `1 + 0.1 ln(factor)`.
    """

    factor: float
    original_length: int
    _: KW_ONLY
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    amplitude: float | None = None

    def __post_init__(self) -> None:
        if finite("factor", self.factor) < 1:
            raise ValueError(f"factor must be at least 1; got {self.factor!r}")
        whole("original_length", self.original_length, 1, 2**53)
        if finite("beta_fast", self.beta_fast) < finite("beta_slow", self.beta_slow, above=0):
            raise ValueError(f"beta_fast must be at least beta_slow ({self.beta_slow}); got {self.beta_fast}")
        if not isinstance(self.truncate, bool):
            raise ValueError(f"truncate must be True or False; got {self.truncate!r}")
        if self.amplitude is not None:
            finite("amplitude", self.amplitude, above=0)

    def multipliers(self, pairs: int, base: float) -> list[float]:
        """What each frequency of a table of `pairs` is multiplied by."""
        start, end = (
            pairs * (math.log(self.original_length / math.tau) - math.log(turns)) / math.log(base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        # Checkpoints were trained with the band's end capped by channels, not by pairs.
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        blends = (min(max((pair - start) / (end - start or 1e-3), 0), 1) for pair in range(pairs))
        return [1 - blend + blend / self.factor for blend in blends]


def frequency_table(pairs: int, base: float, scaling: YaRN | None) -> list[float]:
    """Radians per step for `pairs` pairs, fastest first."""
    base = finite("base", base, above=1)
    if scaling is not None and not isinstance(scaling, YaRN):
        raise ValueError(f"scaling must be None or mrope.YaRN(factor, original_length); got {scaling!r}")
    multipliers = scaling.multipliers(pairs, base) if scaling else [1.0] * pairs
    return [base ** (-pair / pairs) * multiplier for pair, multiplier in enumerate(multipliers)]


def amplitude_of(scaling: YaRN | None) -> float:
    if scaling is None:
        return 1.0
    return scaling.amplitude or 1 + 0.1 * math.log(scaling.factor)
