"""An evaluation's picture: accuracy against length, with a panel for each task. It needs `mrope[plot]`."""

import math

from matplotlib.figure import Figure

from mrope.evaluation.results import Results
from mrope.evaluation.tasks import TASKS
from mrope.experiments.plots import STYLES, accuracy_panels, draw_legend, draw_scores, sideways


def accuracy(results: Results) -> Figure:
    if not (scores := results.scores()):
        raise ValueError("results must hold a finished run; got none")
    figure, panels, legend = accuracy_panels([TASKS[task].chance for task in scores])
    names, lines = list(results.models), {}
    for panel, (task, by_model) in zip(panels, scores.items(), strict=True):
        lengths = sorted({frames for by_frames in by_model.values() for frames in by_frames})
        panel.set_title(f"{task}: {TASKS[task].title}", fontsize=11)
        panel.set_xticks([math.log2(frames) for frames in lengths], map(str, lengths))
        panel.set_xlim(math.log2(lengths[0]) - 0.4, math.log2(lengths[-1]) + 0.4)
        panel.set_xlabel("frames")
        for name, by_frames in by_model.items():
            index = names.index(name)
            places = [math.log2(frames) + sideways(index, len(names)) / 2 for frames in by_frames]
            lines[name] = draw_scores(
                panel, places, list(by_frames.values()), STYLES[(index + 1) % len(STYLES)]
            )
    draw_legend(legend, lines, "Accuracy and its 95% interval.\nThe dotted line is chance.")
    return figure
