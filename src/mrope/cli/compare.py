"""`mrope compare`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument

import mrope
from mrope.cli import printing
from mrope.cli.inspect import draw_spectra
from mrope.cli.options import SOURCES, Figure, Force, Json, Length, Plot, Vision
from mrope.cli.printing import plain
from mrope.cli.tables import PERIODS, axis_label, band_cells, bullets, heading, new_table, warning_lines
from mrope.spec import AXIS_NAMES

if TYPE_CHECKING:
    from mrope.analysis.spectrum import Comparison


def compare(
    models: Annotated[list[str], Argument(metavar="MODEL", help=f"Two to eight models. {SOURCES}")],
    vision: Vision = False,
    length: Length = None,
    plot: Plot = None,
    figure: Figure = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Show models side by side, and how each differs from the first.

    \b
    Example: mrope compare qwen2.5-vl qwen3-vl --plot both.svg --figure similarity
    """
    comparison = mrope.compare(models, vision=vision, length=length)
    draw_spectra(dict(zip(models, comparison.spectra, strict=True)), figure, plot, force)
    printing.show({"models": models, **vars(comparison)} if json else _tables(models, comparison))


def _tables(names: Sequence[str], result: "Comparison") -> Group:
    table = new_table("axis", "model", "pairs", "shortest", "longest", "largest gap", left=2)
    for axis in AXIS_NAMES:
        for name, each in zip(names, result.spectra, strict=True):
            for band in (band for band in each.bands if band.axis == axis):
                table.add_row(axis_label(axis), plain(name), *band_cells(band))
    lines: list[RenderableType] = []
    for name, each in zip(names, result.spectra, strict=True):
        lines += heading(name, each.spec)
    lines += [table, Text(PERIODS, "dim")]
    for name, each in zip(names, result.spectra, strict=True):
        lines += ["", Text(f"{plain(name)}:", "bold"), bullets(each.notes)]
    for name, each, changes in zip(names[1:], result.spectra[1:], result.differences[1:], strict=True):
        is_read_alike = each.warnings == result.spectra[0].warnings
        same = "nothing changes" if is_read_alike else "transformers runs both alike, but see the warning"
        title = Text(f"From {plain(names[0])} to {plain(name)}:", "bold")
        lines += ["", title, bullets(changes or [same])]
    for name, each in zip(names, result.spectra, strict=True):
        lines += warning_lines(name, each.warnings)
    return Group(*lines)
