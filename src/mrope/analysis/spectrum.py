"""`spectrum` and `compare`: the periods that each axis gets, and what follows from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from mrope.analysis.formatting import format_number
from mrope.analysis.specs import LONG_NAMES, allocation_name, base_of, checkpoint_of, letters, spec_of
from mrope.schemes.engines import engine_warnings
from mrope.schemes.sources import Checkpoint
from mrope.spec import AXIS_NAMES, Spec

MAX_COMPARED = 8
_FRAME_SIDE = 64  # In tokens: about 2,000 pixels, which few images exceed.


@dataclass(frozen=True)
class Band:
    """The pairs of one axis. Periods are in steps of that axis.

    `gap` is the widest stretch, by ratio, of the head's range of periods in which this axis has no pair.
    """

    axis: str
    pairs: int
    shortest: float
    longest: float
    gap: tuple[float, float]


@dataclass(frozen=True)
class Spectrum:
    """`letters` has each pair's axis, in one row or one for each KV head. `notes` say what the bands mean.

    `warnings` say where an engine would read another rotation from the same config.
    """

    spec: Spec
    allocation: str
    base: float | None  # None if the frequencies are scaled.
    letters: list[str]
    bands: list[Band]
    notes: list[str]
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    """`differences[i]` says how model `i` differs from the first, so `differences[0]` is empty."""

    spectra: list[Spectrum]
    differences: list[list[str]]


def period(frequency: float) -> float:
    """The steps that a pair takes to go full circle."""
    return math.tau / abs(frequency)


def spectrum(model: object, *, vision: bool = False, length: int | None = None) -> Spectrum:
    """The periods of each axis of a `Spec`, or of anything that `load` takes.

    >>> round(spectrum("qwen2.5-vl").bands[0].longest)
    160
    """
    return _spectrum(checkpoint_of(model), vision, length)


def _spectrum(checkpoint: Checkpoint, vision: bool, length: int | None) -> Spectrum:
    scheme = checkpoint.scheme
    spec = spec_of(scheme, vision, length)
    rows = letters(spec)
    periods = {pair: period(frequency) for pair, frequency in enumerate(spec.frequencies) if frequency}
    bands = []
    for axis in AXIS_NAMES:
        if own := sorted(periods[pair] for pair in periods if any(row[pair] == axis for row in rows)):
            edges = [min(periods.values()), *own, max(periods.values())]
            # Rounded, so that the first of equal gaps wins on every machine.
            gap = max(pairwise(edges), key=lambda ends: round(ends[1] / ends[0], 6))
            bands.append(Band(axis, len(own), own[0], own[-1], gap))
    # A layout has a time scale of its own, so the rule's steps a second no longer hold.
    rate = scheme.rule.tokens_per_second if scheme.rule and not (vision or scheme.layout) else None
    notes = [*(_describe_band(band, len(bands) > 1, rate) for band in bands), *_caveats(spec)]
    if scheme.layout and not vision:
        notes.append(f"Images and video follow {scheme.layout}.")
    warnings = [] if vision else engine_warnings(checkpoint)
    return Spectrum(spec, allocation_name(spec), base_of(spec), rows, bands, notes, warnings)


def compare(models: Sequence[object], *, vision: bool = False, length: int | None = None) -> Comparison:
    """The spectra of several models, and how each differs from the first, in words.

    >>> compare(["qwen2.5-vl", "qwen3-vl"]).differences[1][0]
    'text: the allocation is interleaved, not chunked'
    """
    if isinstance(models, str) or not isinstance(models, Sequence):
        raise ValueError(f"models must be a list; got {type(models).__name__}")
    if not 2 <= len(models) <= MAX_COMPARED:
        raise ValueError(f"compare takes 2 to {MAX_COMPARED} models; got {len(models)}")
    checkpoints = [checkpoint_of(model) for model in models]
    schemes = [checkpoint.scheme for checkpoint in checkpoints]
    spectra = [_spectrum(checkpoint, vision, length) for checkpoint in checkpoints]
    first, differences = spectra[0], []
    for scheme, each in zip(schemes, spectra, strict=True):
        if vision:
            lines = [*_setting_differences(first, each), *first.spec.differences(each.spec)]
        else:
            lines = [f"text: {line}" for line in _setting_differences(first, each)]
            lines += schemes[0].replace(text=first.spec).differences(scheme.replace(text=each.spec))
        differences.append(lines)
    return Comparison(spectra, differences)


def _setting_differences(ours: Spectrum, theirs: Spectrum) -> Iterator[str]:
    """The settings behind the pairs' differences."""
    if ours.allocation != theirs.allocation:
        yield f"the allocation is {theirs.allocation}, not {ours.allocation}"
    if ours.base and theirs.base and ours.base != theirs.base:
        yield f"the base is {format_number(theirs.base)}, not {format_number(ours.base)}"


def _describe_band(band: Band, multimodal: bool, steps_a_second: float | None) -> str:
    name = f"{band.axis} ({LONG_NAMES[band.axis]})" if multimodal else "Position"
    note = f"{name}: even the slowest pair has gone full circle after {format_number(band.longest)} steps"
    if band.axis == "t" and multimodal and steps_a_second:
        note += (
            f", or {_duration(band.longest / steps_a_second)} of video at {steps_a_second:g} steps a second"
        )
    if band.shortest > 4 * _FRAME_SIDE:
        degrees = 360 * _FRAME_SIDE / band.shortest
        note += f". Even the fastest rotates only {degrees:.2g} degrees in {_FRAME_SIDE} steps"
        note += ", so neighbours barely differ"
    return note + "."


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{format_number(seconds / size)} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _caveats(spec: Spec) -> Iterator[str]:
    if unrotated := spec.frequencies.count(0):
        yield f"{unrotated} of {len(spec.axes)} pairs never rotate."
    if spec.rotary_dim < spec.head_dim:
        yield f"Channels {spec.rotary_dim} to {spec.head_dim - 1} pass through and carry no position."
    if spec.amplitude != 1:
        yield f"Cos and sin are multiplied by {spec.amplitude:.6g}."
    if spec.stretch:
        yield f"The periods change in calls longer than {spec.stretch.original_length:,} steps: see --length."
