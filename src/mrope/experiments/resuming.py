"""An experiment's folder. Its results file is whole after every run, so the experiment can always resume."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    def runs(self) -> Sequence[object]: ...

    def joined(self, other: Self) -> Self: ...

    def to_json(self) -> str: ...

    @classmethod
    def from_json(cls, text: bytes) -> Self: ...


def add_to_folder[Results: Resumable](path: FilePath, results: Results) -> Results:
    """Save `results` together with what the folder holds, and return the two joined.

    The file is read anew each time, so that two experiments in one folder do not undo each other's runs.
    """
    folder = folder_of(path)
    file = folder / RESULTS
    try:
        if os.path.lexists(file):
            if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is not a file of at most {MAX_FILE_BYTES >> 20} MiB")
            if (saved := results.from_json(file.read_bytes())).runs:
                results = saved.joined(results)
        elif os.path.lexists(file := folder / PICTURE):
            raise ValueError(f"it exists, with no {RESULTS} beside it")
    except ValueError as error:
        raise ValueError(
            f"cannot resume from {str(file)!r}: {error}; choose another folder with --out"
        ) from error
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"the folder {str(folder)!r} cannot be made: {error.strerror}") from error
    write_atomically(folder / RESULTS, results.to_json().encode())
    return results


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
