"""Matplotlib figures of what a layout does. They need `mrope[plot]`, and no display."""

import io
import math
import os
from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mrope.analysis.formatting import format_number, printable, shorten
from mrope.analysis.specs import COLOURS, LONG_NAMES, PICTURES, letters
from mrope.analysis.spectrum import MAX_COMPARED, Spectrum, period, spectrum
from mrope.schemes.files import FilePath, check_target, write_atomically
from mrope.spec import AXIS_NAMES, Spec
from mrope.spec.numbers import check_int

try:
    from matplotlib.axes import Axes
    from matplotlib.colors import to_rgb
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("plots need Matplotlib; install it with: pip install 'mrope[plot]'") from error

if TYPE_CHECKING:
    from mrope.analysis.trace import Segment, Trace
    from mrope.positions.result import Positions

MAX_DISTANCE, MAX_SIDE, MAX_TOKENS = 100_000, 512, 2**22
_MARKERS = {"t": "o", "h": "s", "w": "^"}  # So that the axes stay apart in grey, too.
_LONGEST_TITLE = 44
_SHORT_PROMPT = 150  # Up to this many tokens, each has room for a marker of its own.
_MOST_ZOOMED = 4096  # With more tokens, the rows of a frame run together.
_NAME_INCHES = 0.4  # A narrower part of a prompt has no room for its name.
_HIGHLIGHT = "#E69F00"
_OVERVIEW_BINS = 1000  # More than the panel has pixels.

# One model, or several under their titles. A model is a Spec, or anything that `load` takes.
Models = object


def periods(models: Models) -> Figure:
    """Each pair's period, coloured by its axis, above the strip of pairs."""
    spectra = _spectra(models)
    figure, panels = _grid(spectra, 2, 3.6, sharex="col", sharey="row", height_ratios=[12, 1])
    for (dots, strip), each in zip(panels.T, spectra.values(), strict=True):
        frequencies = each.spec.frequencies
        for order, band in enumerate(each.bands):
            pairs = sorted({i for row in each.letters for i, name in enumerate(row) if name == band.axis})
            # Under by_head the axes have the same periods, so each is drawn smaller than the one beneath it.
            size = 7 - 2.5 * order if each.spec.head_axes else 4.5
            steps = [period(frequencies[pair]) for pair in pairs]
            extent = f"{format_number(band.shortest)} to {format_number(band.longest)}"
            label = f"{_axis_label(band.axis, each)}: {extent}"
            dots.plot(
                pairs, steps, _MARKERS[band.axis], color=COLOURS[band.axis], markersize=size, label=label
            )
        dots.set_yscale("log")
        dots.grid(axis="y", color="0.9")
        if each.bands:
            dots.legend(loc="upper left", frameon=False, handletextpad=0.1, borderaxespad=0.2, fontsize=9)
        cells = [[to_rgb(COLOURS[name]) for name in row] for row in each.letters]
        edges = (-0.5, len(frequencies) - 0.5, 1, 0)
        strip.imshow(cells, aspect="auto", extent=edges, interpolation="nearest")
        strip.set(xlabel="pair", yticks=[], xlim=(-1.5, len(frequencies) + 0.5))
        strip.spines[:].set_visible(False)
        strip.xaxis.set_major_locator(MaxNLocator(integer=True))
    if any(each.allocation == "axial" for each in spectra.values()):
        low, high = panels[0, 0].get_ylim()
        panels[0, 0].set_ylim(low, high * (high / low) ** 0.3)  # Their first block would run into the legend.
    panels[0, 0].set_ylabel("period (steps for a full circle)")
    return figure


def similarity(models: Models, distance: int = 10_000) -> Figure:
    """For each axis, how much a vector resembles itself moved along it, over that axis's own pairs."""
    steps = np.arange(1, check_int("distance", distance, 2, MAX_DISTANCE) + 1)
    spectra = _spectra(models)
    names = [name for name in AXIS_NAMES if any(name in "".join(each.letters) for each in spectra.values())]
    figure, panels = _grid(spectra, max(len(names), 1), 1.3 + 1.25 * len(names), sharex=True, sharey=True)
    for column, each in zip(panels.T, spectra.values(), strict=True):
        bands = {band.axis: band for band in each.bands}
        for panel, name in zip(column, names, strict=False):
            panel.axhline(0, color="0.8", linewidth=0.8)
            if (band := bands.get(name)) is None:
                panel.text(0.5, 0.6, f"no pair reads {name}", transform=panel.transAxes, ha="center")
                continue
            rates = _frequencies(each.spec, name)
            panel.plot(steps, _summed_cosines(rates, steps) / len(rates), color=COLOURS[name], linewidth=0.8)
            panel.text(0.01, 0.04, _axis_label(name, each), transform=panel.transAxes, color=COLOURS[name])
            if band.longest <= distance:
                panel.axvline(band.longest, color="0.3", linestyle=":", linewidth=1)
                panel.annotate(
                    "longest period", (band.longest, 1), (4, -6), textcoords="offset points", size=9
                )
        column[-1].set(
            xlabel="distance along the axis (steps)", xscale="log", xlim=(1, distance), ylim=(-1, 1.1)
        )
        column[-1].xaxis.set_major_formatter("{x:,.0f}")
    figure.supylabel("similarity (mean cosine of the axis's pairs)", fontsize=10)
    return figure


def frame(models: Models, height: int = 33, width: int = 33) -> Figure:
    """How much the middle token of a frame resembles a copy of itself at every other place in the frame."""
    rows, columns = (
        np.arange(check_int(name, side, 1, MAX_SIDE)) - side // 2
        for name, side in (("height", height), ("width", width))
    )
    spectra = _spectra(models)
    maps = []
    for each in spectra.values():
        down, across = (
            _summed_cosines(_frequencies(each.spec, name), offsets) - len(_frequencies(each.spec, name))
            for name, offsets in (("h", rows), ("w", columns))
        )
        maps.append(1 + (down[:, None] + across) / len("".join(each.letters)))
    figure, panels = _grid(spectra, 1, 3.8, sharey=True)
    lowest = min(0.999, *(values.min() for values in maps))
    edges = (columns[0] - 0.5, columns[-1] + 0.5, rows[-1] + 0.5, rows[0] - 0.5)
    for panel, values in zip(panels[0], maps, strict=True):
        image = panel.imshow(
            values, cmap="cividis", vmin=lowest, vmax=1, extent=edges, interpolation="nearest"
        )
        panel.set_xlabel("w offset (tokens)")
        box = {"facecolor": "white", "edgecolor": "none"}
        panel.text(0.03, 0.04, f"lowest: {values.min():.3f}", transform=panel.transAxes, bbox=box, size=9)
    panels[0, 0].set_ylabel("h offset (tokens)")
    figure.colorbar(image, ax=panels, label="similarity (mean cosine of all pairs)")
    return figure


def ids(prompt: "Positions | Trace", title: str = "") -> Figure:
    """The t, h and w ids along the first row of `prompt`. A `Trace` also has its images and video shaded.

    A long prompt is drawn as an overview, beside a zoomed view of a few frames if it has any.
    """
    batch = getattr(getattr(prompt, "positions", prompt), "ids", None)
    if batch is None or not batch.numel() or batch.shape[2] > MAX_TOKENS:
        raise ValueError(
            f"prompt must be Positions or a Trace of 1 to {MAX_TOKENS:,} tokens; got {prompt!r:.80}"
        )
    rows, segments = batch[:, 0].cpu().numpy(), getattr(prompt, "segments", [])
    axes, tokens = rows.shape
    if tokens <= _SHORT_PROMPT:
        figure, panels = _grid({title: None}, axes, 1.2 + 1.1 * axes, 7.5, sharex=True, sharey=True)
        _draw_tokens(panels[:, 0], rows, segments, range(tokens))
    else:
        zoom = _few_frames(rows)
        figure = Figure((11 if zoom else 8.4, 4.5), layout="constrained")
        figure.suptitle(_title(title), fontsize=11, parse_math=False, usetex=False)
        grid = figure.add_gridspec(axes, 2 if zoom else 1)
        _draw_overview(figure.add_subplot(grid[:, 0]), rows, segments, zoom)
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
        if zoom:
            panels = grid[:, 1].subgridspec(axes, 1).subplots(sharex=True, squeeze=False)
            panels[0, 0].set_title(f"Zoomed view: tokens {zoom[0]:,} to {zoom[-1]:,}", fontsize=10)
            _draw_tokens(panels[:, 0], rows, segments, zoom)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="0.9")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axis.set_major_formatter("{x:,.10g}")
    figure.supylabel("position id (steps)", fontsize=10)
    return figure


def save(figure: Figure, path: FilePath, *, overwrite: bool = False) -> None:
    """Write a PNG or an SVG, as the name says. The file appears whole or not at all."""
    target, content = check_target(path, PICTURES, overwrite), io.BytesIO()
    figure.savefig(content, format=os.fspath(path)[-3:].lower(), dpi=120)
    write_atomically(target, content.getvalue())


def _spectra(models: Models) -> dict[str, Spectrum]:
    if not isinstance(models, Mapping):
        models = {str(models) if isinstance(models, str | os.PathLike) else "": models}
    elif "model_type" in models or "format" in models:
        models = {"": models}
    if not 0 < len(models) <= MAX_COMPARED:
        raise ValueError(f"a figure shows 1 to {MAX_COMPARED} models; got {len(models)}")
    spectra = {title: spectrum(model) for title, model in models.items()}
    return {f"{title}: {each.allocation}".removeprefix(": "): each for title, each in spectra.items()}


def _grid(
    titles: Mapping[str, object], rows: int, height: float, width: float = 4.2, **options: Any
) -> tuple[Figure, NDArray[Any]]:
    """A column of panels for each title."""
    figure = Figure((0.9 + width * len(titles), height), layout="constrained")
    panels = figure.subplots(rows, len(titles), squeeze=False, **options)
    for panel in panels.flat:
        panel.spines[["top", "right"]].set_visible(False)
    for panel, title in zip(panels[0], titles, strict=True):
        panel.set_title(_title(title), fontsize=11, parse_math=False, usetex=False)
    return figure, panels


def _few_frames(rows: NDArray[Any]) -> range | None:
    """The tokens of about three frames or images, from the middle of all. None if t = h = w throughout."""
    visual = np.flatnonzero((rows != rows[0]).any(axis=0))
    if not visual.size:
        return None
    # A frame is a run of tokens with the same t.
    bounds = np.flatnonzero(np.r_[True, rows[0, 1:] != rows[0, :-1], True])
    after = np.searchsorted(bounds, visual[len(visual) // 2], side="right")
    start, end = bounds[after - 1 : after + 1]
    stop = start + np.clip(3 * (end - start), _SHORT_PROMPT, _MOST_ZOOMED)
    # Text after the last frame is left out, since its ids would set the scale.
    shown = visual[slice(*np.searchsorted(visual, [start, stop]))]
    return range(start, shown[-1] + 1 if shown.size else stop)


def _draw_overview(panel: Axes, rows: NDArray[Any], segments: "list[Segment]", zoom: range | None) -> None:
    """Only the lowest and highest id of each bin are drawn, so that any number of tokens costs the same."""
    axes, tokens = rows.shape
    starts = np.arange(0, tokens, math.ceil(tokens / _OVERVIEW_BINS))
    for index, (name, values) in enumerate(zip(AXIS_NAMES, rows, strict=False)):
        extremes = np.column_stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])
        # The axes often coincide, so each line is wider than the one above it.
        style: dict[str, Any] = {"color": COLOURS[name], "linewidth": 1.5 + 2 * index, "zorder": 5 - index}
        label = f"{name} ({LONG_NAMES[name]})" if axes > 1 else "position"
        panel.plot(starts.repeat(2), extremes.ravel(), label=label, **style)
    panel.axline((0, 0), slope=1, color="0.3", linestyle=":", linewidth=1, label="one position per token")
    if zoom:
        panel.axvspan(zoom[0], zoom[-1], color=_HIGHLIGHT, alpha=0.4, zorder=1, label="zoomed view")
    _mark_segments([panel], segments, range(tokens))
    panel.set_title(f"Whole prompt: {tokens:,} tokens, with ids up to {rows.max():,.0f}", fontsize=10)
    panel.set_xlabel("token index")


def _draw_tokens(panels: NDArray[Any], rows: NDArray[Any], segments: "list[Segment]", shown: range) -> None:
    for panel, name, values in zip(panels, AXIS_NAMES, rows[:, shown], strict=False):
        marker = _MARKERS[name] if rows.shape[1] <= _SHORT_PROMPT else None
        panel.plot(
            shown,
            values,
            color=COLOURS[name],
            drawstyle="steps-mid",
            linewidth=1,
            marker=marker,
            markersize=3,
        )
        panel.set_ylabel(f"{name} ({LONG_NAMES[name]})" if len(rows) > 1 else "")
    _mark_segments(list(panels), segments, shown)
    panels[-1].set_xlabel("token index")


def _mark_segments(panels: list[Axes], segments: "list[Segment]", shown: range) -> None:
    top = panels[0]
    low, high = top.get_ylim()
    top.set_ylim(low, high + (high - low) * len(panels) / 15)  # Room for the names.
    for segment, end in zip(segments, accumulate(each.tokens for each in segments), strict=True):
        left, right = max(end - segment.tokens, shown.start) - 0.5, min(end, shown.stop) - 0.5
        if left < right and segment.kind != "text":
            for panel in panels:
                panel.axvspan(left, right, facecolor="0.94", edgecolor="0.8", linewidth=0.5, zorder=0)
        if (right - left) / len(shown) * top.bbox.width > _NAME_INCHES * top.figure.dpi:
            top.text(left, 0.98, f" {segment.kind}", transform=top.get_xaxis_transform(), va="top", size=9)


def _title(text: str) -> str:
    return shorten(printable(text), _LONGEST_TITLE)


def _axis_label(name: str, each: Spectrum) -> str:
    return f"{name} ({LONG_NAMES[name]})" if each.spec.axes_read != "t" else "position"


def _frequencies(spec: Spec, axis: str) -> list[float]:
    """Those of all pairs that read `axis`, in all KV heads."""
    pairs = (pair for row in letters(spec) for pair in zip(row, spec.frequencies, strict=True))
    return [frequency for name, frequency in pairs if name == axis]


def _summed_cosines(frequencies: list[float], steps: NDArray[Any]) -> NDArray[Any]:
    total = np.zeros(len(steps))
    for frequency, count in zip(*np.unique(frequencies, return_counts=True), strict=True):
        total += count * np.cos(frequency * steps)
    return total
