"""How two specs differ, in words."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mrope.spec.allocation import Spec

# Far below what a float32 table can show, and far above the rounding of one frequency written two ways.
_SAME = 1e-12


def differences(ours: "Spec", theirs: "Spec") -> Iterator[str]:
    if ours.head_dim != theirs.head_dim:
        yield f"a head has {theirs.head_dim} channels, not {ours.head_dim}"
    if ours.pairing != theirs.pairing:
        yield f"the pairing is {theirs.pairing!r}, not {ours.pairing!r}"
    if ours.head_axes != theirs.head_axes:
        yield f"axes go {_allocation(theirs)}, not {_allocation(ours)}"
    if ours.rotary_dim != theirs.rotary_dim:
        yield f"{theirs.rotary_dim} channels turn, not {ours.rotary_dim}"
    else:
        yield from _pair_differences(ours, theirs)
    if not math.isclose(ours.amplitude, theirs.amplitude, rel_tol=_SAME):
        yield f"the amplitude is {theirs.amplitude:.7g}, not {ours.amplitude:.7g}"
    if ours.stretch != theirs.stretch:
        if theirs.stretch is None:
            yield "frequencies no longer depend on length"
        else:
            way = "in another way " if ours.stretch else ""
            yield f"frequencies depend on length {way}past {theirs.stretch.original_length:,} steps"


def _pair_differences(ours: "Spec", theirs: "Spec") -> Iterator[str]:
    rates = list(zip(ours.frequencies, theirs.frequencies, strict=True))
    turning = [pair for pair, (before, after) in enumerate(rates) if before and after]
    by_pair = not (ours.head_axes or theirs.head_axes)
    ratios = [rates[pair][1] / rates[pair][0] for pair in turning]
    ratios = [ratio for ratio in ratios if not math.isclose(ratio, 1, rel_tol=_SAME)]
    extent = " to ".join(dict.fromkeys(f"{pick(ratios, default=1):.4g}" for pick in (min, max)))
    counts = {
        "read another axis": sum(by_pair and ours.axes[pair] != theirs.axes[pair] for pair in turning),
        f"turn at another frequency ({extent} times as fast)": len(ratios),
        "no longer turn": sum(before != 0 and after == 0 for before, after in rates),
        "turn that did not": sum(before == 0 and after != 0 for before, after in rates),
    }
    yield from (f"{count} of {len(rates)} pairs {what}" for what, count in counts.items() if count)


def _allocation(spec: "Spec") -> str:
    return f"by KV head ({spec.head_axes})" if spec.head_axes else "by pair"
