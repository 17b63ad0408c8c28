"""The pieces of Rich tables and text that several commands share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from mrope.analysis.formatting import format_count, format_number
from mrope.analysis.specs import COLOURS, allocation_name, letters
from mrope.cli.printing import plain
from mrope.spec import Spec

if TYPE_CHECKING:
    from mrope.analysis.spectrum import Band

PERIODS = "Periods are in steps. A gap is a range of the head's periods that an axis lacks."


def heading(name: str, spec: Spec) -> list[Text]:
    """A model's name and layout, and its strip: a letter for each pair, fastest first."""
    about = f"{allocation_name(spec)}, {format_count(len(spec.axes), 'pair')} in {spec.head_dim} channels"
    lines = [Text.assemble((plain(name), "bold"), f": {about}, {spec.pairing} pairing")]
    rows = letters(spec)
    for row in dict.fromkeys(rows):
        strip = Text.assemble(*((letter, f"#FFFFFF on {COLOURS[letter]}") for letter in row), overflow="fold")
        lines.append(strip.append(f" {format_count(rows.count(row), 'KV head')}" if spec.head_axes else ""))
    return lines


def band_cells(band: "Band") -> list[str]:
    low, high = band.gap
    gap = (
        f"{format_number(low)} to {format_number(high)} ({format_number(high / low)}x)"
        if high > low
        else "none"
    )
    return [str(band.pairs), format_number(band.shortest), format_number(band.longest), gap]


def new_table(*headers: str, left: int = 1) -> Table:
    """The first `left` columns hold words, and the others numbers. No cell is ever cut short."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right", overflow="fold")
    return table


def bullets(items: Iterable[str]) -> Table:
    grid = Table.grid(padding=(0, 1))
    for item in items:
        grid.add_row("-", Text(item, overflow="fold"))
    return grid


def warning_lines(name: str, warnings: Iterable[str]) -> list[Text]:
    label = f"Warning for {plain(name)}: "
    return [Text.assemble("\n", (label, "bold yellow"), warning) for warning in warnings]


def axis_label(name: str) -> Text:
    return Text(name, f"bold {COLOURS[name]}")


def format_position(value: float) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".")
