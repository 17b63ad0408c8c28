"""From a measured rotation and the model's spec to the causes of their differences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mrope.analysis.identify import Measurement
from mrope.analysis.layout import allocation_name, channels, letters
from mrope.analysis.probe import Array
from mrope.analysis.words import figure, joined
from mrope.spec import AXIS_NAMES, UNROTATED, Spec

_FP32_TABLE = 2**-16  # How far a frequency may be off: fp32 powers, or a running product over all pairs.
_NARROW_TABLE = 2**-5  # The same for a table that was computed in bf16.
_FORMATS = {"bf16": (8, 2**-133), "fp16 or TF32": (11, 2**-136), "fp16": (11, 2**-24)}  # Bits, least step.


@dataclass(frozen=True)
class Fault:
    """`cause` is a fixed name for programs, and `message` is for people."""

    cause: str
    message: str


def diagnose(measured: Measurement, model: Spec, length: int) -> list[Fault]:
    """Why `measured` is not `model` in a call of `length` steps. It is empty if they agree."""
    wanted = model.at_length(length)
    measured = _with_still_tail(measured, wanted)
    found = measured.spec
    faults = [
        *_pair_faults(found, wanted),
        *_axis_faults(found, wanted),
        *_frequency_faults(measured, wanted, model),
    ]
    if abs(found.amplitude / wanted.amplitude - 1) > 2 * measured.noise + _FP32_TABLE:
        factors = f"{found.amplitude:.5g}, not by {wanted.amplitude:.5g}"
        faults.append(Fault("amplitude", f"wrong amplitude: cos and sin are multiplied by {factors}"))
    if measured.lost_from is not None:
        message = (
            f"precision is lost at far positions: from position {measured.lost_from:,} on, angles are off by "
            f"up to {measured.drift:.2g} radians. Positions or angles pass through bf16, fp16 or TF32, or a "
            "table ends early"
        )
        faults.append(Fault("precision", message))
    return faults


def _with_still_tail(measured: Measurement, wanted: Spec) -> Measurement:
    """Adjacent pairs that never turn, at the end, look just like channels that pass through."""
    found, pairs = measured.spec, len(measured.spec.axes)
    missing = len(wanted.axes) - pairs
    if missing <= 0 or (found.pairing != "adjacent" and pairs > 1):
        return measured
    if not np.allclose(found.frequencies, wanted.frequencies[:pairs], rtol=_NARROW_TABLE, atol=0):
        return measured
    axes, frequencies = found.axes + (0,) * missing, found.frequencies + (0.0,) * missing
    spec = replace(found, axes=axes, frequencies=frequencies, pairing="adjacent")
    return replace(measured, spec=spec, slack=np.pad(measured.slack, (0, missing)))


def _pair_faults(found: Spec, wanted: Spec) -> Iterator[Fault]:
    if found.pairing != wanted.pairing and min(found.rotary_dim, wanted.rotary_dim) > 2:
        theirs, ours = (channels(spec.pairing, len(spec.axes))[0][1] for spec in (found, wanted))
        yield Fault(
            "pairing",
            f"wrong pairing: channel 0 turns with channel {theirs} ({found.pairing}), where the model pairs it "
            f"with channel {ours} ({wanted.pairing})",
        )
    if found.rotary_dim != wanted.rotary_dim:
        yield Fault(
            "width", f"wrong rotated width: {found.rotary_dim} channels turn, not {wanted.rotary_dim}"
        )


def _axis_faults(found: Spec, wanted: Spec) -> Iterator[Fault]:
    theirs, ours = "".join(letters(found)), "".join(letters(wanted))
    comparable = len(theirs) == len(ours) and bool(found.head_axes) == bool(wanted.head_axes)
    places = list(zip(ours, theirs, strict=True)) if comparable else []
    moves = [move for move in places if UNROTATED not in move]
    if dropped := [axis for axis in AXIS_NAMES if axis in ours and axis not in theirs]:
        which = "an axis is" if len(dropped) == 1 else "axes are"
        yield Fault("axis_dropped", f"{which} dropped: {joined(dropped)} can change and no pair turns")
        moves = [move for move in moves if move[0] not in dropped]
    wrong = sum(before != after for before, after in moves)
    count = f"{wrong} of {len(places)} pairs read another axis"
    their_name, our_name = allocation_name(found), allocation_name(wanted)
    if wrong and len(set(moves)) == len(dict(moves)) == len(set(dict(moves).values())):
        swaps = (f"{after} in place of {before}" for before, after in dict(moves).items() if before != after)
        yield Fault("axes_swapped", f"axes are swapped: pairs read {joined(swaps)}")
    elif their_name != our_name and (wrong or not (comparable or dropped)):
        message = f"wrong allocation: {their_name} where the model is {our_name}"
        yield Fault("allocation", f"{message}, so {count}" if wrong else message)
    elif wrong or (found.head_axes and found.head_axes != wanted.head_axes and not dropped):
        their_shares, our_shares = (spec.head_axes or _sections(spec) for spec in (found, wanted))
        if their_shares == our_shares:
            yield Fault("allocation", f"wrong allocation: the sections are right, and yet {count}")
        else:
            yield Fault("sections", f"wrong sections: {their_shares}, not {our_shares}, so {count}")


def _sections(spec: Spec) -> tuple[int, ...]:
    return tuple(letters(spec)[0].count(axis) for axis in AXIS_NAMES)


def _frequency_faults(measured: Measurement, wanted: Spec, model: Spec) -> Iterator[Fault]:
    pairs = min(len(measured.spec.axes), len(wanted.axes))
    found, expected = (np.array(spec.frequencies[:pairs]) for spec in (measured.spec, wanted))
    expected = np.angle(np.exp(1j * expected))  # Whole positions cannot tell a frequency from it plus a turn.
    slack = measured.slack[:pairs]
    read = "".join(letters(measured.spec))
    # The pairs of a dropped axis are already accounted for.
    judged = np.array(
        [rate != 0 or axis in read for axis, rate in zip(letters(wanted)[0], found, strict=False)]
    )
    judged |= bool(wanted.head_axes)

    def misses(table: Array, tolerance: float) -> Array:
        return np.flatnonzero(judged & (np.abs(found - table) > slack + tolerance * np.abs(table)))

    if found @ expected < 0:
        yield Fault("direction", "the pairs turn the wrong way: the sine has the opposite sign")
        found = -found
    if not misses(expected, _FP32_TABLE).size:
        return
    narrow = next((name for name in _FORMATS if not misses(_rounded(found, name), 0).size), None)
    tolerance = _NARROW_TABLE if narrow else _FP32_TABLE
    slack = slack + (_FORMATS[narrow][1] if narrow else 0)
    for table, faults in _guesses(found, slack, len(measured.spec.axes), wanted, model):
        if not misses(table, tolerance).size:
            yield from faults
            if misses(table, _FP32_TABLE).size:
                what = "frequencies" if measured.lost_from is None else "frequencies, or the angles,"
                yield Fault(
                    "rounded_frequencies",
                    f"the {what} are rounded to {narrow}, as when a model is cast with its inv_freq buffer; "
                    f"that is up to {np.abs(found - table).max() * 1000:.2g} radians in 1,000 steps",
                )
            return
    wrong = misses(expected, tolerance)
    yield Fault(
        "frequencies",
        f"wrong frequencies, as from another scaling or table, in {len(wrong)} of {pairs} pairs: the first is "
        f"pair {wrong[0]}, at {found[wrong[0]]:.6g} radians a step and not {expected[wrong[0]]:.6g}",
    )


def _rounded(values: Array, name: str) -> Array:
    bits, least = _FORMATS[name]
    step = np.maximum(np.ldexp(1.0, np.frexp(values)[1] - bits), least)
    rounded: Array = np.round(values / step) * step
    return rounded


def _guesses(
    found: Array, slack: Array, found_pairs: int, wanted: Spec, model: Spec
) -> Iterator[tuple[Array, list[Fault]]]:
    """Tables that `found` may be, the likeliest first, each with the faults that would lead to it."""
    pairs = len(found)
    yield np.array(wanted.frequencies[:pairs]), []
    if model.stretch:
        message = f"scaling is ignored: frequencies must change past {model.stretch.original_length:,} steps"
        yield np.array(model.frequencies[:pairs]), [Fault("scaling_ignored", message)]

    # A spec keeps no base, but an unscaled table is the powers of one number, and another base changes only it.
    step, powers, scaled = _as_powers(wanted)
    known = (found > 0) & (powers[:pairs] > 0)
    if not known.any():
        return
    weights = (found / (slack + _FP32_TABLE * found))[known]
    fit = np.linalg.lstsq((weights * powers[:pairs][known])[:, None], weights * np.log(found[known]))[0]
    their_step, size = float(np.exp(fit[0])), powers.max() + 1
    their_base = their_step ** (-size * found_pairs / len(wanted.axes))
    faults = []
    if scaled:
        message = f"scaling is ignored: these are the unscaled frequencies of base {_base(their_base)}"
        faults.append(Fault("scaling_ignored", message))
    if step is not None and pairs < max(found_pairs, len(wanted.axes)) and abs(their_step / step - 1) < 1e-3:
        step = None  # The model's own table, cut off or carried on: the width is the whole fault.
    if step is not None and abs(their_base * step**size - 1) > 0.01:
        faults.append(Fault("base", f"wrong base: {_base(their_base)}, not {_base(step**-size)}"))
    if faults or found_pairs != len(wanted.axes):
        yield their_step ** powers[:pairs], faults


def _as_powers(spec: Spec) -> tuple[float | None, Array, bool]:
    """The ratio of neighbours in the unscaled table, if it shows; each pair's place there; and if it is scaled."""
    table = np.array(spec.frequencies)
    distinct = np.unique(table)[::-1]
    ratios = [after / before for before, after in pairwise(distinct[distinct > 0].tolist())]
    even = np.isclose(ratios, ratios[:1])
    step = ratios[0] if ratios and even[:2].all() else None
    if step is not None and even.all() and distinct[0] == 1 and distinct[-1] > 0:
        return step, np.round(np.log(table) / np.log(step)), False
    # The axes of an axial table may differ in width, and then it is no one table, scaled or not.
    single = len(distinct) > 1 and allocation_name(spec) != "axial"
    return step, np.arange(len(table)) * single, True


def _base(base: float) -> str:
    return figure(float(f"{base:.3g}"))
