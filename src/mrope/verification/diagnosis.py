"""From a measured rotation and the model's spec to the causes of their differences."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mrope.analysis.formatting import format_list
from mrope.analysis.specs import allocation_name, channels, letters
from mrope.spec import AXIS_NAMES, UNROTATED, Spec
from mrope.verification.frequencies import FP32_TABLE, NARROW_TABLE, frequency_faults
from mrope.verification.identify import Measurement
from mrope.verification.report import Fault


def diagnose(measured: Measurement, model: Spec, length: int) -> list[Fault]:
    """Why `measured` is not `model` in a call of `length` steps. It is empty if they agree."""
    wanted = model.at_length(length)
    measured = _with_unrotated_tail(measured, wanted)
    found = measured.spec
    faults = [
        *_pair_faults(found, wanted),
        *_axis_faults(found, wanted),
        *frequency_faults(measured, wanted, model),
    ]
    if abs(found.amplitude / wanted.amplitude - 1) > 2 * measured.noise + FP32_TABLE:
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


def _with_unrotated_tail(measured: Measurement, wanted: Spec) -> Measurement:
    """Adjacent pairs that never rotate, at the end, look just like channels that pass through."""
    found, pairs = measured.spec, len(measured.spec.axes)
    missing = len(wanted.axes) - pairs
    if missing <= 0 or (found.pairing != "adjacent" and pairs > 1):
        return measured
    if not np.allclose(found.frequencies, wanted.frequencies[:pairs], rtol=NARROW_TABLE, atol=0):
        return measured
    axes, frequencies = found.axes + (0,) * missing, found.frequencies + (0.0,) * missing
    spec = replace(found, axes=axes, frequencies=frequencies, pairing="adjacent")
    return replace(measured, spec=spec, uncertainty=np.pad(measured.uncertainty, (0, missing)))


def _pair_faults(found: Spec, wanted: Spec) -> Iterator[Fault]:
    if found.pairing != wanted.pairing and min(found.rotary_dim, wanted.rotary_dim) > 2:
        theirs, ours = (channels(spec.pairing, len(spec.axes))[0][1] for spec in (found, wanted))
        yield Fault(
            "pairing",
            f"wrong pairing: channel 0 rotates with channel {theirs} ({found.pairing}), where the model "
            f"pairs it with channel {ours} ({wanted.pairing})",
        )
    if found.rotary_dim != wanted.rotary_dim:
        yield Fault(
            "width", f"wrong rotated width: {found.rotary_dim} channels rotate, not {wanted.rotary_dim}"
        )


def _axis_faults(found: Spec, wanted: Spec) -> Iterator[Fault]:
    theirs, ours = "".join(letters(found)), "".join(letters(wanted))
    comparable = len(theirs) == len(ours) and bool(found.head_axes) == bool(wanted.head_axes)
    places = list(zip(ours, theirs, strict=True)) if comparable else []
    moves = [move for move in places if UNROTATED not in move]
    if dropped := [axis for axis in AXIS_NAMES if axis in ours and axis not in theirs]:
        which = "an axis is" if len(dropped) == 1 else "axes are"
        yield Fault("axis_dropped", f"{which} dropped: {format_list(dropped)} can change and no pair rotates")
        moves = [move for move in moves if move[0] not in dropped]
    wrong = sum(before != after for before, after in moves)
    count = f"; {wrong} of {len(places)} pairs read another axis" if wrong else ""
    their_name, our_name = allocation_name(found), allocation_name(wanted)
    if wrong and len(set(moves)) == len(dict(moves)) == len(set(dict(moves).values())):
        swaps = (f"{after} in place of {before}" for before, after in dict(moves).items() if before != after)
        yield Fault("axes_swapped", f"axes are swapped: pairs read {format_list(swaps)}")
    elif their_name != our_name and (wrong or not (comparable or dropped)):
        yield Fault("allocation", f"wrong allocation: {their_name} where the model is {our_name}{count}")
    elif wrong or (found.head_axes and found.head_axes != wanted.head_axes and not dropped):
        their_shares, our_shares = (spec.head_axes or _sections(spec) for spec in (found, wanted))
        if their_shares == our_shares:
            yield Fault("allocation", f"wrong allocation: the sections are right, but not their order{count}")
        else:
            yield Fault("sections", f"wrong sections: {their_shares}, not {our_shares}{count}")


def _sections(spec: Spec) -> tuple[int, ...]:
    return tuple(letters(spec)[0].count(axis) for axis in AXIS_NAMES)
