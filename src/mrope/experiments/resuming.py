"""An experiment's folder. Its results file is whole after every run, so the experiment can always resume."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, Self

from mrope.schemes.files import FilePath, write_atomically
from mrope.schemes.formats import Document, Format

RESULTS, PICTURE = "results.json", "accuracy.png"
MAX_FILE_BYTES = 2**26
MAX_SEED = 2**32
Progress = Callable[[int, int, str], None]  # How much is done, of how much, and the latest news.


class Resumable(Protocol):
    """An experiment's results. Its methods raise `ValueError` for a damaged file or for other settings."""

    @property
    def empty(self) -> bool: ...

    def joined(self, other: Self) -> Self: ...

    def to_json(self) -> str: ...

    @classmethod
    def from_json(cls, text: bytes) -> Self: ...


def read_folder[Results: Resumable](path: FilePath, kind: type[Results]) -> Results | None:
    """What the folder holds, or None if no work is in it yet."""
    file, picture = folder_of(path) / RESULTS, folder_of(path) / PICTURE
    if not os.path.lexists(file):
        if os.path.lexists(picture):
            raise _cannot_resume(picture, f"it exists, with no {RESULTS} beside it")
        return None
    if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
        raise _cannot_resume(file, f"it is not a file of at most {MAX_FILE_BYTES >> 20} MiB")
    try:
        saved = kind.from_json(file.read_bytes())
    except ValueError as error:
        raise _cannot_resume(file, error) from error
    return None if saved.empty else saved


def add_to_folder[Results: Resumable](path: FilePath, results: Results) -> Results:
    """Save `results` together with what the folder holds, and return the two joined.

    The file is read anew each time, so that two experiments in one folder do not undo each other's runs.
    """
    folder = folder_of(path)
    if saved := read_folder(folder, type(results)):
        try:
            results = saved.joined(results)
        except ValueError as error:
            raise _cannot_resume(folder / RESULTS, error) from error
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"the folder {str(folder)!r} cannot be made: {error.strerror}") from error
    write_atomically(folder / RESULTS, results.to_json().encode())
    return results


def _cannot_resume(file: Path, reason: object) -> ValueError:
    return ValueError(f"cannot resume from {str(file)!r}: {reason}; choose another folder with --out")


def to_json(document: Document) -> str:
    return json.dumps(document, indent=1, default=asdict, allow_nan=False) + "\n"


@contextmanager
def reading(text: str | bytes, stored: Format, holder: str) -> Iterator[Document]:
    """The document in the current version. Whatever the block trips over is reported as damage."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != stored.name:
        raise ValueError(f"it does not hold {holder}'s results")
    document = stored.upgrade(document)
    try:
        yield document
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error!s:.100})") from error


def check_same_settings(ours: object, theirs: object) -> None:
    for name, value in vars(ours).items():
        if getattr(theirs, name) != value:
            raise ValueError(f"its runs have {name} = {value}, not {getattr(theirs, name)}")


def join_definitions(
    kind: str, ours: Mapping[str, Any], theirs: Mapping[str, Any], most: int
) -> dict[str, Any]:
    """What is compared, by name. A name cannot come to stand for two things."""
    for name, definition in theirs.items():
        if ours.get(name, definition) != definition:
            raise ValueError(f"it has another {kind} under the name {name!r}")
    joined = {**ours, **theirs}
    if len(joined) > most:
        raise ValueError(f"it would hold {len(joined)} {kind}s, and the limit is {most}")
    return joined


def folder_of(path: FilePath) -> Path:
    return Path(os.path.expanduser(path))
