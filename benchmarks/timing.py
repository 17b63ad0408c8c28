"""The package's timing, and tables for the docs."""

from collections.abc import Iterable, Sequence

from mrope.analysis.timing import Work, race, wall_clock

__all__ = ["Work", "markdown_table", "race", "wall_clock"]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
