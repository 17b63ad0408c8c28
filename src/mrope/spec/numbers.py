"""Checks on arguments and saved data. They return plain Python numbers and lists."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from itertools import islice
from numbers import Integral, Real
from typing import Any

MAX_HEAD_DIM = 2048


def check_int(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}; got {value!r}")
    return int(value)


def check_float(name: str, value: object, *, above: float | None = None) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_finite(value):
        raise ValueError(f"{name} must be a finite number; got {value!r}")
    if above is not None and float(value) <= above:
        raise ValueError(f"{name} must be above {above:g}; got {value!r}")
    return float(value)


def check_list(name: str, values: object, low: int, high: int) -> list[object]:
    """Read `low` to `high` items, and no further into an endless iterable."""
    count = f"{low}" if low == high else f"{low} to {high}"
    if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a sequence of {count} numbers; got {values!r}")
    items = list(islice(values, high + 1))
    if not low <= len(items) <= high:
        raise ValueError(
            f"{name} must hold {count} numbers; got {'more' if len(items) > high else len(items)}"
        )
    return items


def check_keys(name: str, saved: object, kind: Any) -> None:
    """Refuse what is not a mapping with exactly the fields that the dataclass `kind` is compared by."""
    keys = [each.name for each in fields(kind) if each.compare]
    if not isinstance(saved, Mapping) or set(saved) != set(keys):
        found = list(saved) if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(f"{name} must have the keys {keys}; got {found}")


def _is_finite(value: Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # an integer too large for a float
        return False
