"""Why measured frequencies are not the model's: each usual mistake predicts a table that may fit."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mrope.analysis.formatting import format_list, format_number
from mrope.analysis.specs import allocation_name, letters
from mrope.spec import AXIS_NAMES, Spec
from mrope.verification.identify import Measurement
from mrope.verification.probe import Array
from mrope.verification.report import Fault

FP32_TABLE = 2**-16  # How far a frequency may be off: fp32 powers, or a running product over all pairs.
NARROW_TABLE = 2**-5  # The same for a table that was computed in bf16.
_SAME_BASE = 0.01
_FLUSHED = 2**-25
_LISTED = 8
# Each format's significant bits, and the error of its smallest numbers.
_FORMATS = {"bf16": (8, 0.0), "fp16 or TF32": (11, 2**-24)}


class _Powers(NamedTuple):
    """An unscaled table is the powers of one number, which gives the base."""

    step: float | None  # That number, if the fastest pairs still show it.
    exponents: Array
    scaled: bool

    def base(self, step: float) -> float:
        return float(step ** -(self.exponents.max() + 1))


def frequency_faults(measured: Measurement, wanted: Spec, model: Spec) -> Iterator[Fault]:
    """`wanted` is `model` at the probe's length."""
    pairs = min(len(measured.spec.axes), len(wanted.axes))
    found, expected = (np.array(spec.frequencies[:pairs]) for spec in (measured.spec, wanted))
    expected = np.angle(np.exp(1j * expected))  # Whole positions cannot tell a frequency from it plus 2 pi.
    uncertainty = measured.uncertainty[:pairs]
    # The pairs of a dropped axis are already accounted for.
    read = "".join(letters(measured.spec))
    judged = (found != 0) | [axis in read or bool(wanted.head_axes) for axis in letters(wanted)[0][:pairs]]

    def misses(table: Array, tolerance: float) -> Array:
        return np.flatnonzero(judged & (np.abs(found - table) > uncertainty + tolerance * np.abs(table)))

    if found @ expected < 0:
        yield Fault("direction", "the pairs rotate the wrong way: the sine has the opposite sign")
        found = -found
    # A table in fp16 flushes its slowest pairs to 0, and is named below.
    if still := [
        pair for pair in misses(expected, FP32_TABLE) if not found[pair] and expected[pair] > _FLUSHED
    ]:
        yield _unrotated_fault(still, wanted)
        judged[still] = False
    if not misses(expected, FP32_TABLE).size:
        return
    narrow = next((name for name in _FORMATS if not misses(_rounded(found, name), 0).size), None)
    tolerance = NARROW_TABLE if narrow else FP32_TABLE
    uncertainty = uncertainty + (_FORMATS[narrow][1] if narrow else 0)
    for table, faults in _guesses(
        found, uncertainty + tolerance * np.abs(found), measured.spec, wanted, model
    ):
        if not misses(table, tolerance).size:
            yield from faults
            if misses(table, FP32_TABLE).size:
                what = "frequencies" if measured.lost_from is None else "frequencies, or the angles,"
                yield Fault(
                    "rounded_frequencies",
                    f"the {what} are rounded to {narrow}, as when a model is cast with its inv_freq buffer; "
                    f"that is up to {np.abs(found - table).max() * 1000:.2g} radians in 1,000 steps",
                )
            return
    wrong = misses(expected, tolerance)
    restarts = allocation_name(wanted) == "axial" and allocation_name(measured.spec) != "axial"
    hint = "the model gives each axis its own table" if restarts else "is another scaling applied?"
    yield Fault(
        "frequencies",
        f"wrong frequencies in {len(wrong)} of {pairs} pairs: the first is pair {wrong[0]}, at "
        f"{found[wrong[0]]:.6g} radians a step and not {expected[wrong[0]]:.6g}; {hint}",
    )


def _unrotated_fault(pairs: list[int], wanted: Spec) -> Fault:
    names = [str(pair) for pair in pairs[:_LISTED]]
    if len(pairs) > _LISTED:
        names.append(f"{len(pairs) - _LISTED} more")
    which = (
        f"pair {pairs[0]} never rotates" if len(pairs) == 1 else f"pairs {format_list(names)} never rotate"
    )
    read = {row[pair] for row in letters(wanted) for pair in pairs}
    axes = format_list(axis for axis in AXIS_NAMES if axis in read)
    lost = max(wanted.frequencies[pair] for pair in pairs) * 1000
    message = f"{which}; in the model that is up to {lost:.2g} radians in 1,000 steps of {axes}"
    return Fault("unrotated_pairs", message)


def _rounded(values: Array, name: str) -> Array:
    step = np.ldexp(1.0, np.frexp(values)[1] - _FORMATS[name][0])
    rounded: Array = np.round(values / step) * step
    return rounded


def _guesses(
    found: Array, uncertainty: Array, theirs: Spec, wanted: Spec, model: Spec
) -> Iterator[tuple[Array, list[Fault]]]:
    """Tables that `found` may be, the likeliest first, each with the faults that would lead to it."""
    pairs, widening = len(found), len(theirs.axes) / len(wanted.axes)
    yield np.array(wanted.frequencies[:pairs]), []
    if model.stretch:
        message = f"scaling is ignored: frequencies must change past {model.stretch.original_length:,} steps"
        yield np.array(model.frequencies[:pairs]), [Fault("scaling_ignored", message)]

    powers = _as_powers(wanted)
    exponents = powers.exponents[:pairs]
    if (step := _fit_step(found, uncertainty, exponents)) is None:
        return
    base = powers.base(step**widening)
    faults = _base_faults(base, powers)
    if powers.scaled:
        message = f"scaling is ignored: these are the unscaled frequencies of base {_format_base(base)}"
        faults.insert(0, Fault("scaling_ignored", message))
    if faults or widening != 1:
        yield step**exponents, faults

    # A scaling leaves the fastest pairs evenly spaced. If theirs are too, the slower ones are taken on trust.
    fastest = found[:3] / wanted.frequencies[0]
    if powers.scaled and (step := _fit_step(fastest, uncertainty[:3], exponents[:3])):
        table = np.concatenate([wanted.frequencies[0] * step ** exponents[:3], found[3:]])
        if faults := _base_faults(powers.base(step**widening), powers):
            yield table, faults


def _as_powers(spec: Spec) -> _Powers:
    table = np.array(spec.frequencies)
    distinct = np.unique(table[table > 0])[::-1]
    ratios = distinct[1:] / distinct[:-1]
    even = np.isclose(ratios, ratios[:1])
    step = float(ratios[0]) if ratios.size and even[:2].all() else None
    if step is not None and even.all() and distinct[0] == 1 and table.min() > 0:
        return _Powers(step, np.round(np.log(table) / np.log(step)), False)
    # The axes of an axial table may differ in width, and then it is no one table, scaled or not.
    single = ratios.size and table[0] > 0 and allocation_name(spec) != "axial"
    return _Powers(step, np.arange(len(table)) * bool(single), True)


def _fit_step(found: Array, uncertainty: Array, exponents: Array) -> float | None:
    """The number whose powers come closest to `found`, if it is below 1."""
    known = (found > 0) & (exponents > 0)
    weights = (found[known] / uncertainty[known]) ** 2 * exponents[known]
    slope = weights @ np.log(found[known])
    return float(np.exp(slope / (weights @ exponents[known]))) if slope < 0 else None


def _base_faults(base: float, powers: _Powers) -> list[Fault]:
    if powers.step is None or abs(base / powers.base(powers.step) - 1) <= _SAME_BASE:
        return []
    return [Fault("base", f"wrong base: {_format_base(base)}, not {_format_base(powers.base(powers.step))}")]


def _format_base(base: float) -> str:
    return format_number(float(f"{base:.3g}"))
