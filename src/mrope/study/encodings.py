"""The position encodings that a study compares: the built-in ones, and any scheme."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mrope.analysis.specs import scheme_of
from mrope.positions.layout import Layout
from mrope.schemes import Scheme
from mrope.schemes.variants import VARIANTS
from mrope.spec import Spec

HEADS, HEAD_DIM = 2, 48
MAX_LAYOUTS, MAX_CHANNELS = 12, 2048
CONTROL, LEARNED = "none", "learned"

# Names or paths; or, under names of your choice, Specs and whatever else `load` takes.
Layouts = Sequence[str | os.PathLike[str]] | Mapping[str, object]


@dataclass(frozen=True)
class Encoding:
    """A rotation and where it puts the video, or a learned vector for each index, or neither."""

    spec: Spec | None = None
    layout: Layout | None = None
    learned: bool = False


def _sections(variant: str, width: int) -> list[int]:
    """The published shares of t, h and w, at another width."""
    allocate, _ = VARIANTS[variant]
    return [allocate(width // 2).axes.count(axis) for axis in range(3)]


ROTATIONS: dict[str, Callable[[int], Spec]] = {
    "plain": Spec.plain,
    "chunked": lambda width: Spec.chunked(width, _sections("mrope", width)),
    "chunked-hwt": lambda width: Spec.chunked(width, _sections("mrope", width), order="hwt"),
    "interleaved": lambda width: Spec.interleaved(width, _sections("mrope-i", width)),
    "cyclic": lambda width: Spec.cyclic(width, rotary_dim=width - width % 6),
    "shared": lambda width: Spec.shared(width, rotary_dim=width - width % 6),
}
BUILT_IN = (CONTROL, LEARNED, *ROTATIONS)


def read_schemes(layouts: Layouts) -> tuple[dict[str, Scheme | str], int]:
    """Each layout's scheme, or its name if it rotates nothing; and a head width that holds them all."""
    if isinstance(layouts, str) or not isinstance(layouts, Sequence | Mapping):
        raise ValueError(f"layouts must be a list of names or a mapping; got {layouts!r:.80}")
    if not isinstance(layouts, Mapping):
        if strays := [each for each in layouts if not isinstance(each, str | os.PathLike)]:
            raise ValueError(f"each layout needs a name, as in {{'mine': spec}}; got {strays[0]!r:.80}")
        layouts = {os.fspath(each): each for each in layouts}
    if not 0 < len(layouts) <= MAX_LAYOUTS:
        raise ValueError(f"a study takes 1 to {MAX_LAYOUTS} layouts; got {len(layouts)}")
    sources = {str(name): _load(source) for name, source in layouts.items()}
    width = max([HEAD_DIM, *(each.text.head_dim for each in sources.values() if isinstance(each, Scheme))])
    return {
        name: Scheme(ROTATIONS[each](width)) if isinstance(each, str) and each in ROTATIONS else each
        for name, each in sources.items()
    }, width


def read_encodings(layouts: Layouts) -> tuple[dict[str, Encoding], int, int]:
    """The encodings by name, and the number and width of heads, which all their models share."""
    schemes, width = read_schemes(layouts)
    encodings = {
        name: Encoding(learned=each == LEARNED)
        if isinstance(each, str)
        else Encoding(replace(each.text, head_dim=width), layout_of(each))
        for name, each in schemes.items()
    }
    counts = {len(each.spec.head_axes) for each in encodings.values() if each.spec} - {0}
    if len(counts) > 1:
        raise ValueError(
            f"layouts that give whole heads to axes must agree on how many; got {sorted(counts)}"
        )
    heads = max(counts, default=HEADS)
    if heads * width > MAX_CHANNELS:
        raise ValueError(
            f"a study's heads hold at most {MAX_CHANNELS} channels; got {heads} heads of {width}"
        )
    return encodings, heads, width


def layout_of(scheme: Scheme) -> Layout | None:
    """A model for text alone counts a video's tokens one by one."""
    return Layout.flat() if scheme.axes == 1 else scheme.layout


def _load(source: object) -> Scheme | str:
    if isinstance(source, str) and source in BUILT_IN:
        return source
    try:
        return scheme_of(source)
    except ValueError as error:
        raise ValueError(f"{error}; the study's own layouts are {', '.join(BUILT_IN)}") from error
