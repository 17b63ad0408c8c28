"""The limits on the size of an input, and their checks."""

from numbers import Real

MAX_TOKENS = 2**28  # 6 GiB of ids.
MAX_SIDE = 2**24  # Frame indices are exact in fp32 up to here.
MAX_TIME = 2**40
MAX_POSITION = 2**53
MAX_FLOAT32_POSITION = 2**24


def check_duration(name: str, value: object) -> float:
    # The comparison also refuses NaN.
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value <= MAX_TIME:
        raise ValueError(f"{name} must be a number from 0 to {MAX_TIME}; got {value!r}")
    return float(value)


def check_total(name: str, tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise ValueError(f"{name} must hold at most {MAX_TOKENS} tokens; got {tokens}")
