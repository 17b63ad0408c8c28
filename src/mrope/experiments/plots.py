"""Lines of means with their intervals, one for each thing that is compared. They need `mrope[plot]`."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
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
