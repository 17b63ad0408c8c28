"""`Spec`, and the named ways to share a head's pairs among the axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, get_args

from mrope.spec.numbers import finite, listed, whole
from mrope.spec.scaling import YaRN, amplitude_of, frequency_table

Pairing = Literal["half", "adjacent"]
AXIS_NAMES = "thw"
MAX_HEAD_DIM = 2048


@dataclass(frozen=True, repr=False)
class Spec:
    """Pair `i` of a head turns by `position[axes[i]] * frequencies[i]` radians.

    Axes are 0 (t), 1 (h) and 2 (w). With n pairs, the first 2n channels turn and the rest pass through.
    `pairing` joins channel i with i + n ("half") or 2i with 2i + 1 ("adjacent"). `amplitude` multiplies cos
    and sin. Two specs are equal when they rotate alike, however they were made.
    """

    head_dim: int
    axes: tuple[int, ...]
    frequencies: tuple[float, ...]
    pairing: Pairing = "half"
    amplitude: float = 1.0

    def __post_init__(self) -> None:
        axes = listed("axes", self.axes, 1, _count_pairs(self.head_dim, None))
        frequencies = listed("frequencies", self.frequencies, len(axes), len(axes))
        if self.pairing not in get_args(Pairing):
            raise ValueError(f"pairing must be 'half' or 'adjacent'; got {self.pairing!r}")
        vars(self).update(
            head_dim=int(self.head_dim),
            axes=tuple(whole("each of axes", axis, 0, len(AXIS_NAMES) - 1) for axis in axes),
            frequencies=tuple(finite("each of frequencies", frequency) for frequency in frequencies),
            amplitude=finite("amplitude", self.amplitude, above=0),
        )

    @property
    def rotary_dim(self) -> int:
        """How many leading channels of a head turn."""
        return 2 * len(self.axes)

    def __repr__(self) -> str:
        return (
            f"Spec(head_dim={self.head_dim}, axes={''.join(AXIS_NAMES[axis] for axis in self.axes)}, "
            f"frequencies={self.frequencies[0]:.4g}..{self.frequencies[-1]:.4g}, "
            f"pairing={self.pairing!r}, amplitude={self.amplitude:.6g})"
        )

    @classmethod
    def plain(
        cls,
        head_dim: int,
        *,
        base: float = 10_000,
        pairing: Pairing = "half",
        rotary_dim: int | None = None,
        scaling: YaRN | None = None,
    ) -> Self:
        """1D RoPE: every pair reads the one sequence position."""
        return cls._on_one_table(head_dim, [0] * _count_pairs(head_dim, rotary_dim), base, pairing, scaling)

    @classmethod
    def chunked(
        cls,
        head_dim: int,
        sections: Sequence[int],
        *,
        order: str = "thw",
        base: float = 10_000,
        pairing: Pairing = "half",
        rotary_dim: int | None = None,
        scaling: YaRN | None = None,
    ) -> Self:
        """One block of pairs per axis, fastest first in `order`. `sections` counts pairs as (t, h, w)."""
        counts = _read_sections(sections, _count_pairs(head_dim, rotary_dim))
        axes = [axis for axis in _read_order(order, fewest=3) for _ in range(counts[axis])]
        return cls._on_one_table(head_dim, axes, base, pairing, scaling)

    @classmethod
    def interleaved(
        cls,
        head_dim: int,
        sections: Sequence[int],
        *,
        base: float = 10_000,
        pairing: Pairing = "half",
        rotary_dim: int | None = None,
        scaling: YaRN | None = None,
    ) -> Self:
        """t, h and w in turn; t takes the places of an axis whose section is used up."""
        pairs = _count_pairs(head_dim, rotary_dim)
        counts = _read_sections(sections, pairs)
        most_h, most_w = (pairs + 1) // 3, pairs // 3
        if counts[1] > most_h or counts[2] > most_w:
            raise ValueError(
                f"sections {counts} cannot be interleaved: every third of {pairs} pairs gives h at most "
                f"{most_h} and w at most {most_w}, as in {(pairs - most_h - most_w, most_h, most_w)}"
            )
        axes = [pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(pairs)]
        return cls._on_one_table(head_dim, axes, base, pairing, scaling)

    @classmethod
    def cyclic(
        cls,
        head_dim: int,
        *,
        base: float = 10_000,
        pairing: Pairing = "half",
        rotary_dim: int | None = None,
        scaling: YaRN | None = None,
    ) -> Self:
        """t, h and w in turn throughout. The rotary width must divide by 6."""
        share = _equal_share(_count_pairs(head_dim, rotary_dim), 3)
        return cls._on_one_table(head_dim, [0, 1, 2] * share, base, pairing, scaling)

    @classmethod
    def shared(
        cls,
        head_dim: int,
        *,
        base: float = 10_000,
        pairing: Pairing = "half",
        rotary_dim: int | None = None,
        scaling: YaRN | None = None,
    ) -> Self:
        """Like `cyclic`, but all three axes turn at the same width / 6 frequencies."""
        share = _equal_share(_count_pairs(head_dim, rotary_dim), 3)
        frequencies = tuple(each for each in frequency_table(share, base, scaling) for _ in range(3))
        return cls(head_dim, (0, 1, 2) * share, frequencies, pairing, amplitude_of(scaling))

    @classmethod
    def axial(
        cls,
        head_dim: int,
        *,
        order: str = "hw",
        base: float = 10_000,
        pairing: Pairing = "half",
        rotary_dim: int | None = None,
        scaling: YaRN | None = None,
    ) -> Self:
        """An equal block for each axis in `order`, each with a frequency table of its own."""
        blocks = _read_order(order, fewest=1)
        share = _equal_share(_count_pairs(head_dim, rotary_dim), len(blocks))
        axes = tuple(axis for axis in blocks for _ in range(share))
        frequencies = tuple(frequency_table(share, base, scaling)) * len(blocks)
        return cls(head_dim, axes, frequencies, pairing, amplitude_of(scaling))

    @classmethod
    def _on_one_table(
        cls, head_dim: int, axes: list[int], base: float, pairing: Pairing, scaling: YaRN | None
    ) -> Self:
        frequencies = frequency_table(len(axes), base, scaling)
        return cls(head_dim, tuple(axes), tuple(frequencies), pairing, amplitude_of(scaling))


def _count_pairs(head_dim: int, rotary_dim: int | None) -> int:
    head_dim = whole("head_dim", head_dim, 2, MAX_HEAD_DIM)
    rotary_dim = head_dim if rotary_dim is None else whole("rotary_dim", rotary_dim, 2, head_dim)
    for name, width in (("head_dim", head_dim), ("rotary_dim", rotary_dim)):
        if width % 2:
            raise ValueError(f"{name} must be even, such as {width - 1}, to form pairs; got {width}")
    return rotary_dim // 2


def _read_sections(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    counts = tuple(whole("each of sections", n, 0, MAX_HEAD_DIM) for n in listed("sections", sections, 3, 3))
    if sum(counts) != pairs:
        raise ValueError(
            f"sections {counts} do not add up: {sum(counts)} pairs given, "
            f"{pairs} needed for a rotary width of {2 * pairs}"
        )
    return counts


def _read_order(order: str, *, fewest: int) -> list[int]:
    if not isinstance(order, str) or not fewest <= len(order) == len(set(order) & set(AXIS_NAMES)):
        which = "each" if fewest == 3 else "some"
        raise ValueError(f"order must name {which} of t, h and w once, such as 'hwt'; got {order!r}")
    return [AXIS_NAMES.index(name) for name in order]


def _equal_share(pairs: int, axes: int) -> int:
    share, spare = divmod(pairs, axes)
    if spare:
        remedy = f"rotary_dim={2 * share * axes}" if share else f"a width of {2 * axes}"
        raise ValueError(
            f"the rotary width must divide by {2 * axes} to be shared among {axes} axes; "
            f"got {2 * pairs} ({remedy} would work)"
        )
    return share
