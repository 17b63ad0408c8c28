"""`Spec`, and the named ways to share a head's pairs among the axes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, Self, TypedDict, Unpack, get_args

from mrope.spec.numbers import MAX_HEAD_DIM, check_float, check_int, check_keys, check_list
from mrope.spec.scaling import DynamicScaling, Origin, Scaling, Slot, scaled_table, stretched

Pairing = Literal["half", "adjacent"]
AXIS_NAMES = "thw"
UNROTATED = "-"
MAX_KV_HEADS = 1024
# Far below what a float32 table can show, and far above the rounding of one frequency written two ways.
_SAME = 1e-12


class Options(TypedDict, total=False):
    """What every named allocation takes."""

    base: float  # 10,000
    pairing: Pairing  # "half"
    rotary_dim: int | None  # the whole head
    scaling: Scaling | None


@dataclass(frozen=True, repr=False)
class Spec:
    """Pair `i` of a head rotates by `position[axes[i]] * frequencies[i]` radians.

    Axes are 0 (t), 1 (h) and 2 (w). With n pairs, the first 2n channels rotate and the rest pass through.
    `pairing` joins channel i with i + n ("half") or 2i with 2i + 1 ("adjacent"). `amplitude` multiplies cos
    and sin. `head_axes` comes from `by_head`, and `stretch` from a scaling that depends on length. `origin`
    remembers the base and scaling. Specs with the same tables are equal, however they were made.
    """

    head_dim: int
    axes: tuple[int, ...]
    frequencies: tuple[float, ...]
    pairing: Pairing = "half"
    amplitude: float = 1.0
    head_axes: str = ""
    stretch: DynamicScaling | None = None
    origin: Origin | None = field(default=None, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        given = check_list("axes", self.axes, 1, _count_pairs(self.head_dim, {}))
        axes = [check_int("each of axes", axis, 0, len(AXIS_NAMES) - 1) for axis in given]
        given = check_list("frequencies", self.frequencies, len(axes), len(axes))
        frequencies = tuple(check_float("each of frequencies", frequency) for frequency in given)
        if self.pairing not in get_args(Pairing):
            raise ValueError(f"pairing must be 'half' or 'adjacent'; got {self.pairing!r}")
        if self.head_axes != "":
            _check_head_axes(self.head_axes, axes)
        if self.stretch is not None:
            if not isinstance(self.stretch, DynamicScaling):
                raise ValueError(f"stretch must be None or a DynamicScaling; got {self.stretch!r}")
            check_list("stretch.jumps, one for each pair,", self.stretch.jumps, len(axes), len(axes))
        if self.origin is not None and not isinstance(self.origin, Origin):
            raise ValueError(f"origin must be None or an Origin; got {self.origin!r}")
        # A pair that never rotates must not ask for a row of ids that no other pair reads.
        idle = min((axis for axis, rate in zip(axes, frequencies, strict=True) if rate), default=0)
        vars(self).update(
            head_dim=int(self.head_dim),
            axes=tuple(axis if rate else idle for axis, rate in zip(axes, frequencies, strict=True)),
            frequencies=frequencies,
            amplitude=check_float("amplitude", self.amplitude, above=0),
        )

    @property
    def rotary_dim(self) -> int:
        """How many leading channels of a head rotate."""
        return 2 * len(self.axes)

    @property
    def axes_read(self) -> str:
        """The axes that some pair of some head reads, such as "thw" or "t"."""
        read = self.head_axes or {AXIS_NAMES[axis] for axis in self.axes}
        return "".join(name for name in AXIS_NAMES if name in read)

    def at_length(self, length: float) -> Self:
        """The spec with the fixed frequencies of a call whose largest position is `length - 1`."""
        length = check_float("length", length)
        if (stretch := self.stretch) is None:
            return self
        frequencies = tuple(
            frequency * stretched(length, stretch.original_length, stretch.factor, jump, power)
            for frequency, jump, power in zip(self.frequencies, stretch.jumps, stretch.powers, strict=True)
        )
        return replace(self, frequencies=frequencies, stretch=None)

    def differences(self, other: "Spec") -> list[str]:
        """What changes from this spec to `other`, such as "43 of 64 pairs read another axis"."""
        if not isinstance(other, Spec):
            raise ValueError(f"other must be a Spec; got {type(other).__name__}")
        return list(_differences(self, other))

    def to_dict(self) -> dict[str, Any]:
        """The tables, ready for JSON. Equal specs give equal dicts."""
        return {name: value for name, value in asdict(self).items() if name != "origin"}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Undo `to_dict`. No key has a default, so that no later default can change what was saved."""
        check_keys("a spec", saved, cls)
        if (stretch := saved["stretch"]) is not None:
            check_keys("stretch", stretch, DynamicScaling)
            stretch = DynamicScaling(**stretch)
        return cls(**{**saved, "stretch": stretch})

    def __repr__(self) -> str:
        pairs = zip(self.axes, self.frequencies, strict=True)
        letters = "".join(AXIS_NAMES[axis] if rate else UNROTATED for axis, rate in pairs)
        axes = f"head_axes={self.head_axes}" if self.head_axes else f"axes={letters}"
        stretch = f", stretched past {self.stretch.original_length}" if self.stretch else ""
        return (
            f"Spec(head_dim={self.head_dim}, {axes}, "
            f"frequencies={self.frequencies[0]:.4g}..{self.frequencies[-1]:.4g}, "
            f"pairing={self.pairing!r}, amplitude={self.amplitude:.6g}{stretch})"
        )

    @classmethod
    def plain(cls, head_dim: int, **options: Unpack[Options]) -> Self:
        """1D RoPE: every pair reads the one sequence position."""
        return cls.pattern(head_dim, "t", **options)

    @classmethod
    def chunked(
        cls, head_dim: int, sections: Sequence[int], *, order: str = "thw", **options: Unpack[Options]
    ) -> Self:
        """One block of pairs per axis, fastest first in `order`. `sections` counts pairs as (t, h, w)."""
        counts = _read_sections(sections, _count_pairs(head_dim, options))
        _check_order(order, fewest=3)
        return cls._build(head_dim, "".join(name * counts[name] for name in order), options)

    @classmethod
    def interleaved(cls, head_dim: int, sections: Sequence[int], **options: Unpack[Options]) -> Self:
        """t, h and w alternate; t takes the places of an axis whose section is used up."""
        pairs = _count_pairs(head_dim, options)
        counts = _read_sections(sections, pairs)
        most_h, most_w = (pairs + 1) // 3, pairs // 3
        if counts["h"] > most_h or counts["w"] > most_w:
            raise ValueError(
                f"sections {tuple(counts.values())} cannot be interleaved: every third of {pairs} pairs "
                f"gives h at most {most_h} and w at most {most_w}, as in "
                f"{(pairs - most_h - most_w, most_h, most_w)}"
            )
        letters = (name if cycle < counts[name] else "t" for cycle in range(pairs) for name in AXIS_NAMES)
        return cls._build(head_dim, "".join(letters)[:pairs], options)

    @classmethod
    def cyclic(cls, head_dim: int, **options: Unpack[Options]) -> Self:
        """t, h and w alternate throughout. The rotary width must divide by 6."""
        return cls.pattern(head_dim, AXIS_NAMES, **options)

    @classmethod
    def shared(cls, head_dim: int, **options: Unpack[Options]) -> Self:
        """Like `cyclic`, but all three axes rotate at the same width / 6 frequencies."""
        share = _equal_share(_count_pairs(head_dim, options), 3)
        slots = [(pair // 3, share) for pair in range(3 * share)]
        return cls._build(head_dim, AXIS_NAMES * share, options, slots)

    @classmethod
    def axial(
        cls,
        head_dim: int,
        *,
        order: str | None = None,
        sections: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """A block for each axis in `order`, each with a frequency table of its own.

        The blocks are equal and `order` is "hw", unless `sections` counts their pairs as (t, h, w).
        """
        pairs = _count_pairs(head_dim, options)
        if order is None:
            order = "hw" if sections is None else AXIS_NAMES
        _check_order(order, fewest=1 if sections is None else 3)
        if sections is None:
            counts = dict.fromkeys(order, _equal_share(pairs, len(order)))
        else:
            counts = _read_sections(sections, pairs)
        slots = [(pair, counts[name]) for name in order for pair in range(counts[name])]
        return cls._build(head_dim, "".join(name * counts[name] for name in order), options, slots)

    @classmethod
    def pattern(cls, head_dim: int, pattern: str, **options: Unpack[Options]) -> Self:
        """A letter for each pair, fastest first: t, h, w, or - for no rotation. A shorter pattern repeats."""
        _check_letters("pattern", pattern, MAX_HEAD_DIM // 2)
        repeats = _equal_share(_count_pairs(head_dim, options), len(pattern))
        return cls._build(head_dim, pattern * repeats, options)

    @classmethod
    def by_head(cls, head_dim: int, head_axes: str, **options: Unpack[Options]) -> Self:
        """A letter for each KV head, as in "tthhhwww": all pairs of it and of its queries read that axis."""
        _check_head_axes(head_axes, [])
        return replace(cls.plain(head_dim, **options), head_axes=head_axes)

    @classmethod
    def _build(cls, head_dim: int, letters: str, options: Options, slots: Sequence[Slot] = ()) -> Self:
        if unknown := options.keys() - Options.__optional_keys__:
            raise ValueError(f"options must be among {sorted(Options.__optional_keys__)}; got {min(unknown)}")
        slots = slots or [(pair, len(letters)) for pair in range(len(letters))]
        origin = Origin(options.get("base", 10_000), options.get("scaling"))
        table, amplitude, stretch = scaled_table(slots, origin)
        axes = tuple(max(AXIS_NAMES.find(name), 0) for name in letters)
        frequencies = tuple(rate * (name != UNROTATED) for name, rate in zip(letters, table, strict=True))
        pairing = options.get("pairing", "half")
        return cls(head_dim, axes, frequencies, pairing, amplitude, stretch=stretch, origin=origin)


def _count_pairs(head_dim: int, options: Options) -> int:
    head_dim, rotary_dim = check_int("head_dim", head_dim, 2, MAX_HEAD_DIM), options.get("rotary_dim")
    rotary_dim = head_dim if rotary_dim is None else check_int("rotary_dim", rotary_dim, 2, head_dim)
    for name, width in (("head_dim", head_dim), ("rotary_dim", rotary_dim)):
        if width % 2:
            raise ValueError(f"{name} must be even, such as {width - 1}, to form pairs; got {width}")
    return rotary_dim // 2


def _read_sections(sections: Sequence[int], pairs: int) -> dict[str, int]:
    counts = tuple(
        check_int("each of sections", n, 0, MAX_HEAD_DIM) for n in check_list("sections", sections, 3, 3)
    )
    if sum(counts) != pairs:
        raise ValueError(
            f"sections {counts} do not add up: {sum(counts)} pairs given, "
            f"{pairs} needed for a rotary width of {2 * pairs}"
        )
    return dict(zip(AXIS_NAMES, counts, strict=True))


def _check_order(order: str, *, fewest: int) -> None:
    if not isinstance(order, str) or len(order) < fewest or len(set(order) & set(AXIS_NAMES)) < len(order):
        which = "each" if fewest == 3 else "some"
        raise ValueError(f"order must name {which} of t, h and w once, such as 'hwt'; got {order!r}")


def _check_letters(name: str, letters: str, most: int) -> None:
    if not isinstance(letters, str) or not 0 < len(letters) <= most or letters.strip(AXIS_NAMES + UNROTATED):
        raise ValueError(f"{name} must be a string of 1 to {most} of t, h, w and -; got {letters!r:.80}")


def _check_head_axes(head_axes: str, axes: list[int]) -> None:
    _check_letters("head_axes", head_axes, MAX_KV_HEADS)
    if len(list(groupby(head_axes))) != len(set(head_axes)) or set(head_axes) == {UNROTATED}:
        raise ValueError(
            f"head_axes must name an axis and keep equal letters together, as in 'tthhww-'; got {head_axes!r}"
        )
    if any(axes):
        raise ValueError("with head_axes, each of axes must be 0: the head chooses the axis, not the pair")


def _equal_share(pairs: int, period: int) -> int:
    share, spare = divmod(pairs, period)
    if spare:
        remedy = f"rotary_dim={2 * share * period}" if share else f"a width of {2 * period}"
        raise ValueError(
            f"the rotary width must divide by {2 * period} to split into {period} equal parts; "
            f"got {2 * pairs} ({remedy} would work)"
        )
    return share


def _differences(ours: Spec, theirs: Spec) -> Iterator[str]:
    if ours.head_dim != theirs.head_dim:
        yield f"a head has {theirs.head_dim} channels, not {ours.head_dim}"
    if ours.pairing != theirs.pairing:
        yield f"the pairing is {theirs.pairing!r}, not {ours.pairing!r}"
    if ours.head_axes != theirs.head_axes:
        yield f"axes go {_axes_by(theirs)}, not {_axes_by(ours)}"
    if ours.rotary_dim != theirs.rotary_dim:
        yield f"{theirs.rotary_dim} channels rotate, not {ours.rotary_dim}"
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


def _pair_differences(ours: Spec, theirs: Spec) -> Iterator[str]:
    rates = list(zip(ours.frequencies, theirs.frequencies, strict=True))
    rotated = {pair: after / before for pair, (before, after) in enumerate(rates) if before and after}
    by_pair = not (ours.head_axes or theirs.head_axes)
    ratios = [ratio for ratio in rotated.values() if not math.isclose(ratio, 1, rel_tol=_SAME)]
    extent = " to ".join(dict.fromkeys(f"{pick(ratios, default=1):.4g}" for pick in (min, max)))
    counts = {
        "read another axis": sum(by_pair and ours.axes[pair] != theirs.axes[pair] for pair in rotated),
        f"rotate at another frequency ({extent} times as fast)": len(ratios),
        "no longer rotate": sum(before != 0 and after == 0 for before, after in rates),
        "start to rotate": sum(before == 0 and after != 0 for before, after in rates),
    }
    yield from (f"{count} of {len(rates)} pairs {what}" for what, count in counts.items() if count)


def _axes_by(spec: Spec) -> str:
    return f"by KV head ({spec.head_axes})" if spec.head_axes else "by pair"
