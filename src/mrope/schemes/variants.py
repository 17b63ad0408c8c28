"""The published variants: each is an allocation of a model's own frequencies, and a layout."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mrope.positions.layout import Layout
from mrope.spec import Spec
from mrope.spec.allocation import MAX_KV_HEADS
from mrope.spec.numbers import check_int


def _chunked(pairs: int) -> Spec:
    side = 3 * pairs // 8
    return Spec.chunked(2 * pairs, (pairs - 2 * side, side, side))


def _interleaved(pairs: int) -> Spec:
    side = 5 * pairs // 16
    return Spec.interleaved(2 * pairs, (pairs - 2 * side, side, side))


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
_FEWEST_PAIRS = 4


def variant(name: str, model: Spec, settings: Mapping[str, Any]) -> tuple[Spec, Layout]:
    key = name.lower() if isinstance(name, str) else None
    if key not in VARIANTS:
        raise ValueError(f"name must be one of {', '.join(VARIANTS)}; got {name!r}")
    pairs = len(model.axes)
    if pairs < _FEWEST_PAIRS:
        raise ValueError(f"a variant needs a model with at least {_FEWEST_PAIRS} pairs; got {pairs}")
    if 0 in model.frequencies:
        raise ValueError(
            f"a variant needs a frequency for every pair; got {model.frequencies.count(0)} unrotated pairs. "
            "Start from the model's own scheme"
        )
    allocate, layout = VARIANTS[key]
    settings = dict(settings)
    head_axes = _share_heads(settings.pop("kv_heads", None)) if key == "mhrope" else ""
    allocation = allocate(pairs)
    rates = zip(model.frequencies, allocation.frequencies, strict=True)
    frequencies = tuple(rate if turns else 0 for rate, turns in rates)
    text = replace(model, axes=allocation.axes, frequencies=frequencies, head_axes=head_axes)
    return text, layout.replace(**settings)


def _share_heads(kv_heads: object) -> str:
    """2:3:3 among t, h and w. Spare heads are left unrotated."""
    heads = check_int("kv_heads, the model's num_key_value_heads,", kv_heads, 3, MAX_KV_HEADS)
    side = 3 * heads // 8
    return ("t" * max(heads // 4, 1) + "h" * side + "w" * side).ljust(heads, "-")
