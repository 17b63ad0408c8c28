"""An experiment's folder. Its results file is whole after every run, so the experiment can always resume."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self, TypeVar

from mrope.schemes.files import FilePath, write_atomically

RESULTS, PICTURE = "results.json", "accuracy.png"
MAX_FILE_BYTES = 2**26


class Resumable(Protocol):
    """An experiment's results. Its methods raise `ValueError` for a damaged file or for other settings."""

    @property
    def runs(self) -> Sequence[object]: ...

    def joined(self, other: Self) -> Self: ...

    def to_json(self) -> str: ...

    @classmethod
    def from_json(cls, text: bytes) -> Self: ...


Results = TypeVar("Results", bound=Resumable)


def add_to_folder(path: FilePath, results: Results) -> Results:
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


def folder_of(path: FilePath) -> Path:
    return Path(os.path.expanduser(path))
