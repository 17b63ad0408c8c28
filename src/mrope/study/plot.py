"""A study's picture: accuracy against length, with a panel for each task. It needs `mrope[plot]`."""

from collections.abc import Collection

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mrope.analysis.formatting import format_count
from mrope.experiments.plots import STYLES, accuracy_panels, draw_legend, draw_scores, sideways
from mrope.study.encodings import BUILT_IN
from mrope.study.results import Results
from mrope.study.tasks import EXTENSION_TESTS, LENGTHS, TASKS, TESTS

_BY_LENGTH, _APART = TESTS[: len(LENGTHS)], (*TESTS[len(LENGTHS) :], *EXTENSION_TESTS)
_PLACES = {test: 1.0 * index for index, test in enumerate(_BY_LENGTH)}
_PLACES |= {test: len(LENGTHS) + 0.3 + 1.4 * index for index, test in enumerate(_APART)}


def accuracy(results: Results) -> Figure:
    """Means over the seeds, with their 95% intervals."""
    if not (scores := results.scores()):
        raise ValueError("results must hold a finished run; got none")
    figure, panels, legend = accuracy_panels([TASKS[task].chance for task in scores])
    names, styles, lines = list(results.layouts), _styles(results.layouts), {}
    for panel, (task, by_layout) in zip(panels, scores.items(), strict=True):
        _frame_panel(panel, task)
        for name, by_test in by_layout.items():
            aside = sideways(names.index(name), len(names))
            places, found = [_PLACES[test] + aside for test in _BY_LENGTH], [by_test[t] for t in _BY_LENGTH]
            lines[name] = draw_scores(panel, places, found, styles[name])
            for test in _APART:
                if test in by_test:
                    draw_scores(panel, [_PLACES[test] + aside], [by_test[test]], styles[name])
    seeds = sorted({each["1x"].seeds for by_layout in scores.values() for each in by_layout.values()})
    fewest = f"{seeds[0]} to " if len(seeds) > 1 else ""
    title = f"Mean and 95% interval of {fewest}{format_count(seeds[-1], 'seed')}.\nThe dotted line is chance."
    draw_legend(legend, lines, title)
    return figure


def _styles(names: Collection[str]) -> dict[str, int]:
    """A built-in layout looks the same in every picture, and the others take the styles that are left."""
    fixed = {name: style for style, name in enumerate(BUILT_IN) if name in names}
    spare = (style for style in STYLES[BUILT_IN.index("plain") :] if style not in fixed.values())
    return {name: fixed[name] if name in fixed else next(spare) for name in names}


def _frame_panel(panel: Axes, name: str) -> None:
    task = TASKS[name]
    panel.set_title(f"{name}: {task.title}", fontsize=11)
    panel.set_xticks(list(_PLACES.values()), [test.replace(" ", "\n") for test in _PLACES], fontsize=8)
    panel.set_xlabel(f"length (1x is {task.video.frames} frames of {task.video.height} x {task.video.width})")
    panel.set_xlim(-0.5, max(_PLACES.values()) + 0.7)
    panel.axvline(len(LENGTHS) - 0.4, color="0.8", linewidth=0.8)
