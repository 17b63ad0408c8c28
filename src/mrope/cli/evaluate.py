"""`mrope evaluate`."""

from typing import TYPE_CHECKING, Annotated

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from mrope.cli import printing
from mrope.cli.options import Device, Json, Precision, given, numbers
from mrope.cli.printing import plain
from mrope.cli.running import resumable, score_cell, write_picture
from mrope.cli.tables import bullets, new_table

if TYPE_CHECKING:
    from mrope.evaluation.results import Results


def evaluate(
    models: Annotated[
        list[str], Argument(metavar="MODEL", help="One or more hub ids or checkpoint folders.")
    ],
    out: Annotated[str, Option(metavar="FOLDER", help="For results and plot.")] = "mrope-evaluation",
    frames: Annotated[str, Option(metavar="N,N,...", help="The lengths of the videos.")] = "8,32,128",
    tasks: Annotated[
        str | None, Option(metavar="TASK,...", help="Some of needle, lookalikes, order, place, reading.")
    ] = None,
    trials: Annotated[
        int | None, Option(help="Videos for each task and length, in fours.  [default: 8]")
    ] = None,
    video: Annotated[
        list[str] | None, Option(metavar="PATH", help="Your footage: a file or a folder. May be repeated.")
    ] = None,
    prune_video: Annotated[float, Option(metavar="SHARE", help="Drop this share of the video's tokens.")] = 0,
    stream_after: Annotated[
        int, Option(metavar="FRAMES", help="Show each video at the end of a stream, after so many frames.")
    ] = 0,
    seed: Annotated[int, Option(help="Picks what is planted, and where.")] = 0,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Measure how well trained models do as videos get longer.

    Plants words in footage, and asks about them. The same command resumes a run that was stopped.

    \b
    Example: mrope evaluate HuggingFaceTB/SmolVLM2-256M-Video-Instruct converted --frames 8,32
    """
    lengths = numbers("--frames", frames, int)
    options = given(tasks=None if tasks is None else tasks.split(","), trials=trials, video=video)
    options |= given(
        prune_video=prune_video, stream_after=stream_after, seed=seed, device=device, dtype=dtype
    )
    from mrope.evaluation.evaluate import evaluate

    with resumable("Finished videos are saved", seconds_between_lines=10) as progress:
        results = evaluate(models, out, frames=lengths, progress=progress, **options)
    write_picture(out, "mrope.evaluation.plot", results)
    printing.show(results.to_dict() if json else _tables(results))


def _tables(results: "Results") -> Group:
    from mrope.evaluation.tasks import TASKS

    parts: list[RenderableType] = []
    controls = results.scores(control=True)
    for task, by_model in results.scores().items():
        lengths = sorted({frames for by_frames in by_model.values() for frames in by_frames})
        table = new_table("model", *(f"{frames} frames" for frames in lengths), "control")
        for model, by_frames in by_model.items():
            control = next(iter(controls.get(task, {}).get(model, {}).values()), None)
            scores = (*map(by_frames.get, lengths), control)
            table.add_row(plain(model), *("" if score is None else score_cell(score) for score in scores))
        about = f": {TASKS[task].title}; chance is {TASKS[task].chance:.0%}"
        parts += [Text.assemble((task, "bold"), about), table]
    footnote = (
        "Accuracy in percent, and its 95% interval. The control is the shortest video with nothing planted."
    )
    return Group(*parts, Text(footnote, "dim"), bullets(map(plain, results.warnings())))
