"""`mrope study`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Exit, Option

from mrope.analysis.formatting import format_count, format_number, printable
from mrope.cli import printing
from mrope.cli.options import SOURCES, Json, numbers, refuse_beside
from mrope.cli.printing import plain
from mrope.cli.tables import axis_label, new_table
from mrope.spec import AXIS_NAMES

if TYPE_CHECKING:
    from mrope.experiments.intervals import Score
    from mrope.study.contrast import Contrast
    from mrope.study.results import Results

INTERRUPTED = 130
_LAYOUTS = (
    "none, learned, plain, chunked, chunked-hwt, interleaved, cyclic, shared (all eight by default), "
    f"or a model. {SOURCES}"
)


def study(
    layouts: Annotated[list[str] | None, Argument(metavar="LAYOUT", help=_LAYOUTS)] = None,
    preset: Annotated[
        Literal["smoke", "quick", "full"] | None,
        Option(help="Seconds, minutes or half an hour on two cores.  [default: quick]"),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FOLDER", help="For results and plot.  [default: mrope-study-PRESET]")
    ] = None,
    tasks: Annotated[
        str | None, Option(metavar="TASK,...", help="Some of space, time, order, aliasing, tracking.")
    ] = None,
    steps: Annotated[int | None, Option(help="Training steps of a run.  [default: the preset's]")] = None,
    seeds: Annotated[int | None, Option(help="How many seeds.  [default: the preset's]")] = None,
    seed: Annotated[int | None, Option(help="The first seed.  [default: 0]")] = None,
    device: Annotated[str | None, Option(help="cpu or cuda.  [default: cuda if there is one]")] = None,
    workers: Annotated[
        int | None, Option(help="Processes.  [default: one a core, up to 8; 1 on a GPU]")
    ] = None,
    no_training: Annotated[
        bool, Option("--no-training", help="Only work out how well the best-placed key stands out.")
    ] = False,
    frames: Annotated[
        str | None, Option(metavar="N,N,...", help="Lengths for --no-training.  [default: 16 to 4096]")
    ] = None,
    side: Annotated[
        int | None, Option(metavar="TOKENS", help="A frame's side for --no-training.  [default: 16]")
    ] = None,
    json: Json = False,
) -> None:
    """Measure what a layout does as videos get longer.

    Trains a small model for each layout, task and seed. The same command resumes a study that was stopped.

    \b
    Example: mrope study chunked interleaved --tasks order
    Example: mrope study qwen2.5-vl qwen3-vl --no-training
    """
    training = _given(
        preset=preset,
        out=out,
        tasks=tasks,
        steps=steps,
        seeds=seeds,
        seed=seed,
        device=device,
        workers=workers,
    )
    if no_training:
        refuse_beside("--no-training", {f"--{name}": value for name, value in training.items()})
        from mrope.study.contrast import contrast

        lengths = None if frames is None else numbers("--frames", frames, int)
        found = contrast(**_given(layouts=layouts or None, frames=lengths, side=side))
        printing.show(found if json else _contrast_table(found))
    elif frames is not None or side is not None:
        raise ValueError("--frames and --side need --no-training")
    else:
        folder = training.pop("out", f"mrope-study-{preset or 'quick'}")
        training |= _given(layouts=layouts or None, tasks=None if tasks is None else tasks.split(","))
        results = _train(folder, {"workers": None, **training})
        printing.show(results.to_dict() if json else _score_tables(results))


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _train(folder: str, options: dict[str, Any]) -> "Results":
    from mrope.experiments.resuming import PICTURE, RESULTS, folder_of
    from mrope.study.experiment import run_study

    try:
        with _progress() as progress:
            results = run_study(folder, progress=progress, **options)
    except KeyboardInterrupt:
        _note("Stopped. Finished runs are saved, and the same command resumes.")
        raise Exit(INTERRUPTED) from None
    path = folder_of(folder)
    _note(f"Wrote {path / RESULTS}.")
    try:
        from mrope.analysis.plots import save
        from mrope.study.plot import accuracy
    except ImportError as error:
        _note(f"No picture: {error}. The same command then draws it without training again.")
    else:
        save(accuracy(results), path / PICTURE, overwrite=True)
        _note(f"Wrote {path / PICTURE}.")
    return results


@contextmanager
def _progress() -> Iterator[Callable[[int, int, str], None]]:
    """A bar on a terminal, and a line for each run in a log."""
    if printing.console(stderr=True).is_terminal:
        with printing.progress_bar() as bar:
            yield lambda done, total, latest: bar(done, total, "runs")
    else:
        yield lambda done, total, latest: _note(f"{done}/{total} {latest}")


def _note(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _score_tables(results: "Results") -> Group:

    from mrope.study.tasks import SOLVED, TASKS, TESTS

    parts: list[RenderableType] = []
    for name, by_layout in results.scores().items():
        table = new_table("layout", *TESTS, "seeds")
        for layout, by_test in by_layout.items():
            table.add_row(plain(layout), *map(_score_cell, by_test.values()), str(by_test["1x"].seeds))
        about = f": {TASKS[name].title}; chance is {100 * TASKS[name].chance:.3g}%"
        if all(by_test["1x"].mean < SOLVED for by_test in by_layout.values()):
            about += f". No layout reached {SOLVED:.0%} at 1x: try more --steps"
        parts += [Text.assemble((name, "bold"), about), table]
    steps = format_count(results.settings.steps, "step")
    return Group(*parts, Text(f"Accuracy in percent after {steps}: the mean, and its 95% interval.", "dim"))


def _score_cell(score: "Score") -> str:
    return f"{100 * score.mean:.0f}" + (f" +-{100 * score.reach:.0f}" if score.reach is not None else "")


def _contrast_table(found: "dict[str, dict[str, dict[int, Contrast]]]") -> Group:

    parts: list[RenderableType] = []
    for field, scale, title in (
        ("margin", 1, "The best-placed key's lead over its closest rival, in logits, by frames"),
        ("share", 100, "Its share of attention among the keys along that axis, in percent, by frames"),
    ):
        table = new_table(
            "axis", "layout", *(f"{count:,}" for count in next(iter(found.values()))["t"]), left=2
        )
        for axis in AXIS_NAMES:
            for name, by_axis in found.items():
                cells = (format_number(scale * getattr(each, field)) for each in by_axis[axis].values())
                table.add_row(axis_label(axis), plain(name), *cells)
        parts += [Text(title, "bold"), table]
    return Group(*parts)
