"""What the commands that run for minutes share: progress, Ctrl-C, and the picture of their results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from typer import Exit

from mrope.analysis.formatting import printable
from mrope.cli import printing

if TYPE_CHECKING:
    from mrope.experiments.intervals import Score

INTERRUPTED = 130


@contextmanager
def resumable(saved: str, seconds_between_lines: float = 0) -> Iterator[Callable[[int, int, str], None]]:
    """Progress as a bar on a terminal, and as lines in a log. `saved` says what Ctrl-C does not lose."""
    due = 0.0

    def log(done: int, total: int, latest: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            note(f"{done}/{total} {latest}")
            due = time.monotonic() + seconds_between_lines

    try:
        with printing.progress_bar() as bar:
            on_terminal = printing.console(stderr=True).is_terminal
            yield (lambda done, total, latest: bar(done, total, printable(latest))) if on_terminal else log
    except KeyboardInterrupt:
        note(f"Stopped. {saved}, and the same command resumes.")
        raise Exit(INTERRUPTED) from None


def write_picture(folder: str, plots: str, results: object) -> None:
    """`plots` is the module whose `accuracy` draws `results`. It can be imported only with Matplotlib."""
    from mrope.experiments.resuming import PICTURE, RESULTS, folder_of

    path = folder_of(folder)
    note(f"Wrote {path / RESULTS}.")
    try:
        from mrope.analysis.plots import save

        draw = import_module(plots).accuracy
    except ImportError as error:
        note(f"No picture: {error}. The same command then draws it without running again.")
    else:
        save(draw(results), path / PICTURE, overwrite=True)
        note(f"Wrote {path / PICTURE}.")


def note(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def score_cell(score: "Score") -> str:
    return f"{100 * score.mean:.0f}" + (f" +-{100 * score.reach:.0f}" if score.reach is not None else "")
