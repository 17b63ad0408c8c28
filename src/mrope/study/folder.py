"""The folder that holds a study. Its results file is whole after every run, so a study can always resume."""

import os
from pathlib import Path

from mrope.schemes.files import FilePath, write_atomically
from mrope.study.results import Results

RESULTS, PICTURE = "results.json", "accuracy.png"
MAX_FILE_BYTES = 2**26


def add_to_folder(path: FilePath, results: Results) -> Results:
    """Save `results` together with what the folder holds, and return the two joined.

    The file is read anew each time, so that a second study in the same folder does not undo this one's runs.
    """
    folder = folder_of(path)
    file = folder / RESULTS
    try:
        if os.path.lexists(file):
            if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is not a file of at most {MAX_FILE_BYTES >> 20} MiB")
            if (saved := Results.from_json(file.read_bytes())).runs:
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
