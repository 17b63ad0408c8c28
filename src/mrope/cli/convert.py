"""`mrope convert`."""

from typing import TYPE_CHECKING, Annotated

from rich.console import Group
from rich.text import Text
from typer import Argument, Option

from mrope.cli import printing
from mrope.cli.options import Device, Json, Precision, given
from mrope.cli.printing import plain
from mrope.cli.running import resumable
from mrope.cli.tables import new_table

if TYPE_CHECKING:
    from mrope.conversion.convert import Conversion


def convert(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id or a checkpoint's folder.")],
    out: Annotated[str, Option(metavar="FOLDER", help="For the converted checkpoint.")],
    to: Annotated[
        str,
        Option(metavar="SCHEME", help="interleaved, chunked, another variant, or a saved scheme's .json."),
    ] = "interleaved",
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Your images and videos: a file or a folder. May be repeated."),
    ] = None,
    steps: Annotated[int | None, Option(help="Training steps.  [default: 600]")] = None,
    examples: Annotated[int | None, Option(help="Pictures and texts to learn from.  [default: 200]")] = None,
    seed: Annotated[int, Option(help="Picks the examples.")] = 0,
    device: Device = None,
    dtype: Precision = None,
    force: Annotated[
        bool, Option("--force", help="Replace the checkpoint in --out if there is one.")
    ] = False,
    json: Json = False,
) -> None:
    """Move a trained model to another scheme.

    The model learns from its former self, so no labels are needed. The same command resumes a run that was
    stopped.

    \b
    Example: mrope convert HuggingFaceTB/SmolVLM2-256M-Video-Instruct --to interleaved --out converted
    """
    from mrope.conversion.convert import convert

    options = given(data=data, steps=steps, examples=examples, device=device, dtype=dtype)
    with resumable("All but the last moments are saved", seconds_between_lines=10) as progress:
        result = convert(model, to, out, seed=seed, overwrite=force, progress=progress, **options)
    printing.show(result if json else _table(result))


def _table(result: "Conversion") -> Group:
    table = new_table("held-out samples", "distillation", "same next token", "KL divergence", left=2)
    for kind in result.after:
        for when, agreement in (("before", result.before[kind]), ("after", result.after[kind])):
            table.add_row(kind, when, f"{agreement.same_token:.1%}", f"{agreement.divergence:.3f}")
    saved = f"Wrote {plain(result.folder)}. Load it with mrope.integrations.from_pretrained."
    return Group(Text("Agreement with the original model", "bold"), table, Text(saved))
