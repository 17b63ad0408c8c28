"""Frequencies that depend on how far a call's positions reach."""

from dataclasses import dataclass
from typing import Any

from mrope.spec.numbers import MAX_HEAD_DIM, check_float, check_int, check_list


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
            original_length=check_length(self.original_length),
            factor=float(self.factor),
            jumps=tuple(check_float("each of jumps", jump, above=0) for jump in jumps),
            powers=tuple(check_float("each of powers", power) for power in powers),
        )


def stretched(length: Any, original_length: int, factor: float, jump: Any, power: Any) -> Any:
    """The multiplier. It has no branch, so that it serves numbers and a device's tensors alike."""
    beyond = length > original_length
    growth = 1 + beyond * (length / original_length - 1) * factor
    return jump**beyond / growth**power


def check_length(original_length: object) -> int:
    return check_int("original_length", original_length, 1, 2**53)
