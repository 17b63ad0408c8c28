"""The package's timing, and tables for the docs."""

import ctypes
import sys
from collections.abc import Iterable, Sequence

from mrope.analysis.timing import Work, race, wall_clock
from mrope.rotary import allocator

__all__ = ["Work", "equalize_memory", "markdown_table", "race", "wall_clock"]


def equalize_memory() -> None:
    """Give every contender the same memory: glibc's heap, told to keep its pages, and not our pool."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    libc = ctypes.CDLL(None)
    if not (hasattr(libc, "mallopt") and libc.mallopt(trim_threshold, -1) and libc.mallopt(mmap_max, 0)):
        sys.exit("equal memory needs glibc")
    allocator.SMALLEST_BYTES = sys.maxsize


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
