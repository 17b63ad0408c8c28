"""The spec that a user means, and its pairs as letters and channels."""

import math
from itertools import groupby, pairwise

from mrope.schemes import Scheme
from mrope.schemes.sources import Checkpoint, open_checkpoint
from mrope.spec import AXIS_NAMES, UNROTATED, Pairing, Spec
from mrope.spec.numbers import check_int

# Okabe and Ito's palette, whose colours stay apart under each common kind of colour blindness.
COLOURS = {"t": "#D55E00", "h": "#0072B2", "w": "#009E73", UNROTATED: "#999999"}
PICTURES = (".png", ".svg")
LONG_NAMES = {"t": "time", "h": "height", "w": "width"}
_SLOWEST = 1e-100  # Radians a step. The base of a slower pair might not fit a float.


def checkpoint_of(model: object) -> Checkpoint:
    """Like `open_checkpoint`, which does not take a bare `Spec`."""
    return open_checkpoint(Scheme(model) if isinstance(model, Spec) else model)


def scheme_of(model: object) -> Scheme:
    return checkpoint_of(model).scheme


def spec_of(model: object, vision: bool = False, length: int | None = None) -> Spec:
    """The language model's spec or the vision tower's, with the frequencies of a call of `length` steps."""
    scheme = scheme_of(model)
    spec = scheme.vision if vision else scheme.text
    if spec is None:
        raise ValueError("this model has no vision tower with rotary embeddings")
    return spec if length is None else spec.at_length(check_int("length", length, 1, 2**53))


def letters(spec: Spec) -> list[str]:
    """The axis of each pair, or "-" if it never rotates: one row, or under `by_head` one for each KV head."""
    by_pair = "".join(AXIS_NAMES[axis] for axis in spec.axes)
    rows = [head * len(by_pair) for head in spec.head_axes] or [by_pair]
    return [
        "".join(
            name if frequency else UNROTATED for name, frequency in zip(row, spec.frequencies, strict=True)
        )
        for row in rows
    ]


def channels(pairing: Pairing, pairs: int) -> list[tuple[int, int]]:
    return [(pair, pair + pairs) if pairing == "half" else (2 * pair, 2 * pair + 1) for pair in range(pairs)]


def base_of(spec: Spec) -> float | None:
    """The base whose powers the frequencies are. None if they are scaled or some pairs do not rotate."""
    rates = sorted(set(spec.frequencies), reverse=True)
    if len(rates) < 2 or not _SLOWEST < rates[-1] < 1:
        return None
    pairs = len(rates)
    if not all(math.isclose(rate, rates[-1] ** (pair / (pairs - 1))) for pair, rate in enumerate(rates)):
        return None
    return float(f"{rates[1] ** -pairs:.10g}")


def allocation_name(spec: Spec) -> str:
    """The usual name for how `spec` shares its pairs among the axes."""
    if len(set(spec.head_axes)) > 1:
        return "by head"
    rotating = letters(spec)[0].replace(UNROTATED, "")
    if len(set(rotating)) < 2:
        return "plain"
    if len(list(groupby(rotating))) > len(set(rotating)):
        return "interleaved" if len(set(rotating[:3])) == len(set(rotating)) else "mixed"
    # A factor of two keeps the small steps of a per-pair scaling from passing for a table's restart.
    restarts = any(0 < 2 * abs(before) < abs(after) for before, after in pairwise(spec.frequencies))
    return "axial" if restarts else "chunked"
