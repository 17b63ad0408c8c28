"""Frequency tables, and the scaling that stretches them over a longer context."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, get_args

from mrope.spec.numbers import MAX_HEAD_DIM, check_float, check_int, check_keys, check_list

Slot = tuple[int, int]  # A pair's place in its frequency table, fastest first, and that table's size.


@dataclass(frozen=True)
class YaRN:
    """Slow the pairs that rotate little within the trained length, and leave the fast ones alone.

    A pair with more than `beta_fast` rotations in `original_length` steps keeps its frequency; one with fewer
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
        _check_factor(self.factor)
        _check_length(self.original_length)
        if check_float("beta_fast", self.beta_fast) < check_float("beta_slow", self.beta_slow, above=0):
            raise ValueError(f"beta_fast must be at least beta_slow ({self.beta_slow}); got {self.beta_fast}")
        if not isinstance(self.truncate, bool):
            raise ValueError(f"truncate must be True or False; got {self.truncate!r}")
        if self.amplitude is not None:
            check_float("amplitude", self.amplitude, above=0)

    def multipliers(self, pairs: int, base: float) -> list[float]:
        """What each frequency of a table of `pairs` is multiplied by."""
        start, end = (
            pairs * (math.log(self.original_length / math.tau) - math.log(rotations)) / math.log(base)
            for rotations in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        # Checkpoints were trained with the band's end capped by channels, not by pairs.
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        return [_blend((pair - start) / (end - start or 1e-3), self.factor) for pair in range(pairs)]


@dataclass(frozen=True)
class Linear:
    """Slow every pair by `factor`."""

    factor: float

    def __post_init__(self) -> None:
        _check_factor(self.factor)

    def multipliers(self, pairs: int, base: float) -> list[float]:
        return [1 / self.factor] * pairs


@dataclass(frozen=True)
class Llama3:
    """Like `YaRN`, but blended by the number of rotations in `original_length` steps, with no amplitude."""

    factor: float
    original_length: int
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        _check_factor(self.factor)
        _check_length(self.original_length)
        check_float("high_turns", self.high_turns, above=check_float("low_turns", self.low_turns, above=0))

    def multipliers(self, pairs: int, base: float) -> list[float]:
        rotations = (self.original_length * base ** (-pair / pairs) / math.tau for pair in range(pairs))
        band = self.high_turns - self.low_turns
        return [_blend((self.high_turns - each) / band, self.factor) for each in rotations]


@dataclass(frozen=True)
class Proportional:
    """Rotate only the fastest `share` of the pairs, slowed by `factor`. The table spans the whole head."""

    share: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= check_float("share", self.share) <= 1:
            raise ValueError(f"share must be from 0 to 1; got {self.share!r}")
        _check_factor(self.factor)

    def multipliers(self, pairs: int, base: float) -> list[float]:
        return [(pair < int(self.share * pairs)) / self.factor for pair in range(pairs)]


@dataclass(frozen=True)
class DynamicScaling:
    """What `Dynamic` and `LongRoPE` leave in a spec. A call's length is its largest position plus one.

    Past `original_length`, pair `i`'s frequency is multiplied by `jumps[i] / growth ** powers[i]`, where
    `growth = 1 + factor * (length / original_length - 1)`.
    """

    original_length: int
    factor: float
    jumps: tuple[float, ...]
    powers: tuple[float, ...]

    def __post_init__(self) -> None:
        jumps = check_list("jumps", self.jumps, 1, MAX_HEAD_DIM // 2)
        powers = check_list("powers", self.powers, len(jumps), len(jumps))
        if check_float("factor", self.factor) < 0:
            raise ValueError(f"factor must be 0 or more; got {self.factor!r}")
        vars(self).update(
            original_length=_check_length(self.original_length),
            factor=float(self.factor),
            jumps=tuple(check_float("each of jumps", jump, above=0) for jump in jumps),
            powers=tuple(check_float("each of powers", power) for power in powers),
        )


def stretched(length: Any, original_length: int, factor: float, jump: Any, power: Any) -> Any:
    """The multiplier. It has no branch, so that it serves numbers and a device's tensors alike."""
    beyond = length > original_length
    growth = 1 + beyond * (length / original_length - 1) * factor
    return jump**beyond / growth**power


@dataclass(frozen=True)
class Dynamic:
    """Dynamic NTK: past `original_length`, raise the base with each call's length."""

    factor: float
    original_length: int

    def __post_init__(self) -> None:
        _check_factor(self.factor)
        _check_length(self.original_length)

    def multipliers(self, pairs: int, base: float) -> list[float]:
        return [1.0] * pairs

    def stretch(self, slots: Sequence[Slot]) -> DynamicScaling:
        powers = tuple(pair / max(pairs - 1, 1) for pair, pairs in slots)
        return DynamicScaling(self.original_length, self.factor, (1.0,) * len(slots), powers)


@dataclass(frozen=True)
class LongRoPE:
    """Slow each pair by its short factor, or by its long one in a call that goes past `original_length`."""

    short_factors: Sequence[float]
    long_factors: Sequence[float]
    original_length: int
    amplitude: float = 1.0

    def __post_init__(self) -> None:
        count = len(check_list("short_factors", self.short_factors, 1, MAX_HEAD_DIM // 2))
        for name in ("short_factors", "long_factors"):
            factors = check_list(name, getattr(self, name), count, count)
            vars(self)[name] = tuple(check_float(f"each of {name}", factor, above=0) for factor in factors)
        _check_length(self.original_length)
        check_float("amplitude", self.amplitude, above=0)

    def multipliers(self, pairs: int, base: float) -> list[float]:
        check_list("short_factors, one for each pair,", self.short_factors, pairs, pairs)
        return [1 / factor for factor in self.short_factors]

    def stretch(self, slots: Sequence[Slot]) -> DynamicScaling:
        jumps = tuple(self.short_factors[pair] / self.long_factors[pair] for pair, _ in slots)
        return DynamicScaling(self.original_length, 0.0, jumps, (0.0,) * len(slots))


Scaling = YaRN | Linear | Llama3 | Proportional | Dynamic | LongRoPE


@dataclass(frozen=True)
class Origin:
    """What a table of frequencies was made from."""

    base: float
    scaling: Scaling | None = None

    def __post_init__(self) -> None:
        vars(self).update(base=check_float("base", self.base, above=1))
        if self.scaling is not None and not isinstance(self.scaling, Scaling):
            kinds = ", ".join(f"mrope.{kind.__name__}" for kind in get_args(Scaling))
            raise ValueError(f"scaling must be None or one of {kinds}; got {self.scaling!r}")

    def to_dict(self) -> dict[str, Any]:
        if self.scaling is None:
            return {"base": self.base, "scaling": None}
        # The scalings keep their arguments as given, and JSON takes no NumPy numbers.
        values = {
            name: value.item() if hasattr(value, "item") else value
            for name, value in vars(self.scaling).items()
        }
        return {"base": self.base, "scaling": {"type": type(self.scaling).__name__, **values}}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        check_keys("origin", saved, cls)
        if (scaling := saved["scaling"]) is None:
            return cls(saved["base"])
        for kind in get_args(Scaling):
            if isinstance(scaling, Mapping) and scaling.get("type") == kind.__name__:
                values = {name: value for name, value in scaling.items() if name != "type"}
                check_keys("scaling", values, kind)
                return cls(saved["base"], kind(**values))
        raise ValueError(f"a saved scaling must have a known type, such as 'YaRN'; got {scaling!r:.80}")


def scaled_table(slots: Sequence[Slot], origin: Origin) -> tuple[list[float], float, DynamicScaling | None]:
    """The slots' radians per step, the amplitude, and how a call's length changes the former."""
    base, scaling = origin.base, origin.scaling
    tables = {size: (scaling or Linear(1)).multipliers(size, base) for size in {size for _, size in slots}}
    frequencies = [base ** (-pair / pairs) * tables[pairs][pair] for pair, pairs in slots]
    amplitude = scaling.amplitude if isinstance(scaling, LongRoPE) else 1.0
    if isinstance(scaling, YaRN):
        amplitude = scaling.amplitude or 1 + 0.1 * math.log(scaling.factor)
    return frequencies, amplitude, scaling.stretch(slots) if isinstance(scaling, Dynamic | LongRoPE) else None


def _check_length(original_length: object) -> int:
    return check_int("original_length", original_length, 1, 2**53)


def _check_factor(factor: float) -> None:
    if check_float("factor", factor) < 1:
        raise ValueError(f"factor must be at least 1; got {factor!r}")


def _blend(slowed: float, factor: float) -> float:
    slowed = min(max(slowed, 0), 1)
    return 1 - slowed + slowed / factor
