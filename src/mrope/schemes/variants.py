"""Variants: other allocations of a model's own frequencies, alone or with a published layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mrope.positions.layout import Layout
from mrope.spec import Spec
from mrope.spec.allocation import MAX_KV_HEADS
from mrope.spec.numbers import check_int


def _chunked(pairs: int, sections: Sequence[int] | None = None) -> Spec:
    side = 3 * pairs // 8
    return Spec.chunked(2 * pairs, (pairs - 2 * side, side, side) if sections is None else sections)


def _interleaved(pairs: int, sections: Sequence[int] | None = None) -> Spec:
    side = 5 * pairs // 16
    return Spec.interleaved(2 * pairs, (pairs - 2 * side, side, side) if sections is None else sections)


def _space_then(slow: str) -> Callable[[int], Spec]:
    return lambda pairs: Spec.pattern(2 * pairs, ("hw" * (3 * pairs // 8)).ljust(pairs, slow))


def _repeating(letters: str) -> Callable[[int], Spec]:
    return lambda pairs: Spec.pattern(2 * pairs, (letters * pairs)[:pairs])


# An allocation takes the number of pairs, and keeps the shares that were published for 64.
VARIANTS: dict[str, tuple[Callable[[int], Spec], Layout]] = {
    "vanilla": (_repeating("t"), Layout.flat()),
    "v2pe": (_repeating("t"), Layout.v2pe(step=1 / 16)),
    "mrope": (_chunked, Layout.grid(time_step=1)),
    "mrope-i": (_interleaved, Layout.reset(time_step=1)),
    "mhrope": (_repeating("t"), Layout.reset(time_step=1)),
    "videorope": (_space_then("t"), Layout.diagonal(time_step=2)),
    "hope": (_space_then("-"), Layout.diagonal(time_step=1)),
    "circlerope": (_chunked, Layout.circle(time_step=1)),
    "omnirope": (_chunked, Layout.reset(time_step=1)),
    "mmrope": (_repeating("tthwhwhw"), Layout.scaled((1, 1, 1), time_step=1)),
}
# These change the allocation and nothing else.
ALLOCATIONS = {"chunked": _chunked, "interleaved": _interleaved}
_FEWEST_PAIRS = 4


def variant(
    name: str, model: Spec, layout: Layout | None, settings: Mapping[str, Any]
) -> tuple[Spec, Layout | None]:
    key = name.lower() if isinstance(name, str) else None
    if key in ALLOCATIONS:
        if unknown := settings.keys() - {"sections"}:
            raise ValueError(f"the {key} variant takes the setting sections; got {min(unknown)}")
        sections = settings.get("sections")
        if sections is None and _is_allocated(model, key):
            return model, layout
        return _reallocate(model, partial(ALLOCATIONS[key], sections=sections)), layout
    if key not in VARIANTS:
        raise ValueError(f"name must be one of {', '.join([*VARIANTS, *ALLOCATIONS])}; got {name!r}")
    allocate, published = VARIANTS[key]
    text, settings = _reallocate(model, allocate), dict(settings)
    if key == "mhrope":
        text = replace(text, head_axes=_share_heads(settings.pop("kv_heads", None)))
    return text, published.replace(**settings)


def sections_of(spec: Spec, allocation: str) -> tuple[int, int, int]:
    """How many pairs read t, h and w. Unrotated pairs go to the axis that `allocation` ends with."""
    last = 2 if allocation == "chunked" else 0
    axes = [axis if rate else last for axis, rate in zip(spec.axes, spec.frequencies, strict=True)]
    return axes.count(0), axes.count(1), axes.count(2)


def _is_allocated(spec: Spec, allocation: str) -> bool:
    sections = sections_of(spec, allocation)
    try:
        axes = ALLOCATIONS[allocation](len(spec.axes), sections).axes
    except ValueError:  # These sections cannot be interleaved.
        return False
    return all(sections) and replace(spec, axes=axes) == spec


def _reallocate(model: Spec, allocate: Callable[[int], Spec]) -> Spec:
    pairs = len(model.axes)
    if pairs < _FEWEST_PAIRS:
        raise ValueError(f"a variant needs a model with at least {_FEWEST_PAIRS} pairs; got {pairs}")
    if 0 in model.frequencies:
        raise ValueError(
            f"a variant needs a frequency for every pair; got {model.frequencies.count(0)} unrotated pairs. "
            "Start from the model's own scheme"
        )
    allocation = allocate(pairs)
    rates = zip(model.frequencies, allocation.frequencies, strict=True)
    frequencies = tuple(rate if rotated else 0 for rate, rotated in rates)
    return replace(model, axes=allocation.axes, frequencies=frequencies, head_axes="")


def _share_heads(kv_heads: object) -> str:
    """2:3:3 among t, h and w. Spare heads are left unrotated."""
    heads = check_int("kv_heads, the model's num_key_value_heads,", kv_heads, 3, MAX_KV_HEADS)
    side = 3 * heads // 8
    return ("t" * max(heads // 4, 1) + "h" * side + "w" * side).ljust(heads, "-")
