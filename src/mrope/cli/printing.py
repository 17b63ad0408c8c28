"""Writing to the terminal. No string is ever read as markup."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group

from mrope.analysis.formatting import printable
from mrope.schemes.formats import json_fields


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(result: object) -> None:
    """Print tables as they are, and anything else as JSON."""
    if isinstance(result, Group):
        console().print(result)
    else:
        print(json.dumps(result, indent=2, default=json_fields, allow_nan=False), flush=True)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    """A bar on stderr, if that is a terminal. It has no thread of its own, which would disturb a timing."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    screen = console(stderr=True)
    if not screen.is_terminal:  # Older releases of Rich end even a disabled bar with a blank line.
        yield lambda done, total, doing: None
        return
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=screen, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("")
        yield lambda done, total, doing: bar.update(
            task, completed=done, total=total, description=doing, refresh=True
        )


def plain(text: object) -> str:
    """A user's text, in characters that this terminal can show and will not obey."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
