"""Numbers, lists, errors and users' strings as text for messages, tables and plots."""

from collections.abc import Iterable


def format_number(value: float) -> str:
    """Three significant digits below 1,000, and whole numbers from there."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def printable(text: object) -> str:
    """Escape the control characters that a terminal would obey and that SVG forbids."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def format_error(error: BaseException) -> str:
    """An error from code that is not ours, on one line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message:.300}" if message else type(error).__name__


def shorten(name: str, longest: int) -> str:
    """The end is kept, since that is where paths differ."""
    return name if len(name) <= longest else f"...{name[3 - longest :]}"
