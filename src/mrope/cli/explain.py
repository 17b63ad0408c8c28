"""`mrope explain`."""

from typing import TYPE_CHECKING, Annotated

from rich.console import Group
from rich.text import Text
from typer import Argument, Option

import mrope
from mrope.cli import printing
from mrope.cli.options import SOURCES, Json, Vision, numbers
from mrope.cli.tables import axis_label, format_position, new_table
from mrope.spec import AXIS_NAMES

if TYPE_CHECKING:
    from mrope.analysis.explain import Explanation


def explain(
    model: Annotated[str | None, Argument(metavar="MODEL", help=SOURCES)] = None,
    vector: Annotated[str | None, Option(metavar="X,X,...", help="A number for each channel.")] = None,
    position: Annotated[str | None, Option(metavar="T,H,W", help="Three numbers, or one for all.")] = None,
    head: Annotated[int, Option(help="The KV head, where whole heads are given to the axes.")] = 0,
    vision: Vision = False,
    json: Json = False,
) -> None:
    """Rotate one vector, pair by pair.

    Without a model, it is 1,0,2,1,0,3 at position 1, under 1D RoPE with base 10,000 and adjacent pairs. With
    one, it is all ones at 1,2,3.

    \b
    Example: mrope explain qwen3-vl --position 5,9,12
    """
    explanation = mrope.explain(
        model,
        None if vector is None else numbers("--vector", vector, float),
        None if position is None else numbers("--position", position, float),
        vision=vision,
        head=head,
    )
    printing.show(explanation if json else _tables(explanation))


def _tables(result: "Explanation") -> Group:
    table = new_table("channels", "axis", "frequency", "period", "angle", "before", "after", left=2)
    for pair in result.turns:
        table.add_row(
            "{}, {}".format(*pair.channels),
            axis_label(pair.axis),
            f"{pair.frequency:.4g}",
            "never" if pair.period is None else f"{pair.period:,.{2 if pair.period < 1e5 else 0}f}",
            f"{pair.angle:.4g}",
            "{:g}, {:g}".format(*pair.before),
            "{:.4f}, {:.4f}".format(*pair.after),
        )
    where = ", ".join(
        f"{name} = {format_position(value)}" for name, value in zip(AXIS_NAMES, result.position, strict=True)
    )
    scale = "" if result.spec.amplitude == 1 else f", times {result.spec.amplitude:.6g}"
    return Group(
        Text(f"At {where}, a pair's angle is its axis's position times its frequency, in radians."),
        Text(f"(x, y) becomes (x cos - y sin, x sin + y cos){scale}."),
        table,
        Text(f"Result: [{', '.join(f'{value:.4f}' for value in result.result)}]"),
    )
