"""`mrope study`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from mrope.analysis.formatting import format_count, format_number
from mrope.cli import printing
from mrope.cli.options import SOURCES, Device, Json, given, numbers, refuse_beside
from mrope.cli.printing import plain
from mrope.cli.running import resumable, score_cell, write_picture
from mrope.cli.tables import axis_label, new_table
from mrope.spec import AXIS_NAMES

if TYPE_CHECKING:
    from mrope.study.contrast import Contrast
    from mrope.study.results import Results

_LAYOUTS = (
    "none, learned, plain, chunked, chunked-hwt, interleaved, cyclic, shared (all eight by default), "
    f"or a model. {SOURCES}"
)


def study(
    layouts: Annotated[list[str] | None, Argument(metavar="LAYOUT", help=_LAYOUTS)] = None,
    preset: Annotated[
        Literal["smoke", "quick", "full"] | None,
        Option(help="Seconds, or about 10 or 40 minutes on two cores.  [default: quick]"),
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
    trials: Annotated[
        int | None, Option(help="Learning rates that each layout tries.  [default: the preset's]")
    ] = None,
    long_steps: Annotated[
        int | None, Option(help="Further steps at 16 times the length.  [default: the preset's]")
    ] = None,
    device: Device = None,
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

    Tunes each layout, and trains a small model for each task and seed. The same command resumes.

    \b
    Example: mrope study chunked interleaved --tasks order
    Example: mrope study qwen2.5-vl qwen3-vl --no-training
    """
    training = given(
        preset=preset,
        out=out,
        tasks=tasks,
        steps=steps,
        seeds=seeds,
        seed=seed,
        trials=trials,
        long_steps=long_steps,
        device=device,
        workers=workers,
    )
    if no_training:
        refuse_beside(
            "--no-training", {f"--{name.replace('_', '-')}": value for name, value in training.items()}
        )
        from mrope.study.contrast import contrast

        lengths = None if frames is None else numbers("--frames", frames, int)
        found = contrast(**given(layouts=layouts or None, frames=lengths, side=side))
        printing.show(found if json else _contrast_table(found))
    elif frames is not None or side is not None:
        raise ValueError("--frames and --side need --no-training")
    else:
        folder = training.pop("out", f"mrope-study-{preset or 'quick'}")
        training |= given(layouts=layouts or None, tasks=None if tasks is None else tasks.split(","))
        results = _train(folder, {"workers": None, **training})
        printing.show(results.to_dict() if json else _score_tables(results))


def _train(folder: str, options: dict[str, Any]) -> "Results":
    from mrope.study.experiment import run_study

    with resumable("Finished runs are saved") as progress:
        results = run_study(folder, progress=progress, **options)
    write_picture(folder, "mrope.study.plot", results)
    return results


def _score_tables(results: "Results") -> Group:
    from mrope.study.tasks import EXTENSION_TESTS, SOLVED, TASKS, TESTS

    parts: list[RenderableType] = []
    for name, by_layout in results.scores().items():
        table = new_table("layout", *TESTS, "seeds")
        for layout, by_test in by_layout.items():
            cells = (score_cell(by_test[test]) for test in TESTS)
            table.add_row(plain(layout), *cells, str(by_test["1x"].seeds))
        about = f": {TASKS[name].title}; chance is {100 * TASKS[name].chance:.3g}%"
        if all(by_test["1x"].mean < SOLVED for by_test in by_layout.values()):
            about += f". No layout reached {SOLVED:.0%} at 1x: try more --steps"
        parts += [Text.assemble((name, "bold"), about), table]
        if any(test in by_test for by_test in by_layout.values() for test in EXTENSION_TESTS):
            table = new_table("layout", *EXTENSION_TESTS)
            for layout, by_test in by_layout.items():
                cells = (score_cell(by_test[test]) if test in by_test else "" for test in EXTENSION_TESTS)
                table.add_row(plain(layout), *cells)
            parts.append(table)
    steps = format_count(results.settings.steps, "step")
    return Group(*parts, Text(f"Accuracy in percent after {steps}: the mean, and its 95% interval.", "dim"))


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
