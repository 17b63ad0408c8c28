"""Lines of means with their intervals, one for each thing that is compared. They need `mrope[plot]`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mrope.analysis.formatting import printable, shorten
from mrope.analysis.specs import COLOURS
from mrope.experiments.intervals import Score
from mrope.spec import UNROTATED

# The axes' colours and the rest of their palette. Markers tell lines apart in grey.
_ORANGE, _SKY, _PURPLE = "#E69F00", "#56B4E9", "#CC79A7"
_COLOURS = (COLOURS[UNROTATED], "black", _ORANGE, COLOURS["h"], _SKY, COLOURS["t"], _PURPLE, COLOURS["w"])
_MARKERS = "x+Dsvo^P*<>XphdH"
STYLES = range(len(_MARKERS))
_LONGEST_NAME = 32
_COLUMNS = 3


def accuracy_panels(chances: Sequence[float]) -> tuple[Figure, list[Axes], Axes]:
    """A figure with a panel for each task, on which its chance is marked, and an empty one for the legend."""
    columns = min(len(chances) + 1, _COLUMNS)
    rows = math.ceil((len(chances) + 1) / columns)
    figure = Figure((4.2 * columns, 3.7 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, gridspec_kw={"hspace": 0.08})
    panels = list(grid.flat)
    for panel, chance in zip(panels, chances, strict=False):
        panel.set_ylim(0, 1.03)
        panel.yaxis.set_major_formatter("{x:.0%}")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="0.9")
        panel.axhline(chance, color="0.3", linestyle=":", linewidth=1)
    for panel in grid[:, 0]:
        panel.set_ylabel("accuracy")
    for panel in panels[len(chances) :]:
        panel.set_axis_off()
    return figure, panels[: len(chances)], panels[-1]


def sideways(index: int, lines: int) -> float:
    """How far to move one of several lines, so that their intervals do not cover each other."""
    return 0.6 * ((index + 0.5) / lines - 0.5)


def draw_scores(panel: Axes, places: Sequence[float], scores: Sequence[Score], style: int) -> Line2D:
    """A line through the means at the x values `places`, in one of `STYLES`, with a bar for each interval."""
    colour = _COLOURS[style % len(_COLOURS)]
    means = np.array([each.mean for each in scores])
    reaches = np.array([each.reach or 0 for each in scores])
    panel.vlines(places, means - reaches, means + reaches, color=colour, linewidth=0.8, alpha=0.5)
    dashes = "-" if style < len(_COLOURS) else "--"
    (line,) = panel.plot(
        places, means, dashes, color=colour, marker=_MARKERS[style], markersize=4.5, linewidth=1.3
    )
    return line


def draw_legend(panel: Axes, lines: Mapping[str, Line2D], title: str) -> None:
    """The names are set afterwards, because Matplotlib hides a label that begins with an underscore."""
    legend = panel.legend(
        list(lines.values()), ["name"] * len(lines), loc="center", frameon=False, title=title
    )
    for text, name in zip(legend.get_texts(), map(printable, lines), strict=True):
        text.set(text=shorten(name, _LONGEST_NAME), parse_math=False, usetex=False)
