"""`mrope inspect`."""

from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

import mrope
from mrope.cli import printing
from mrope.cli.options import Figure, Force, Json, Length, Model, Plot, Vision
from mrope.cli.tables import PERIODS, axis_label, band_cells, heading, new_table, warning_lines

if TYPE_CHECKING:
    from mrope.analysis.spectrum import Spectrum


def inspect(
    model: Model,
    vision: Vision = False,
    length: Length = None,
    plot: Plot = None,
    figure: Figure = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Show which pairs each axis gets, and what their periods mean.

    \b
    Example: mrope inspect qwen2.5-vl --plot periods.png
    """
    spectrum = mrope.spectrum(model, vision=vision, length=length)
    draw_spectra({model: spectrum}, figure, plot, force)
    printing.show(spectrum if json else _tables(model, spectrum))


def _tables(name: str, result: "Spectrum") -> Group:
    table = new_table("axis", "pairs", "shortest period", "longest period", "largest gap")
    for band in result.bands:
        table.add_row(axis_label(band.axis), *band_cells(band))
    notes = [*map(Text, result.notes), *warning_lines(name, result.warnings)]
    return Group(*heading(name, result.spec), table, Text(PERIODS, "dim"), "", *notes)


def draw_spectra(spectra: "dict[str, Spectrum]", figure: str | None, path: str | None, force: bool) -> None:
    if path is not None:
        from mrope.analysis import plots

        drawn = getattr(plots, figure or "periods")({name: each.spec for name, each in spectra.items()})
        plots.save(drawn, path, overwrite=force)
    elif figure is not None:
        raise ValueError("--figure needs --plot FILE")
