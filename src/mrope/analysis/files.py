"""Checks on the files that users name."""

import os
from pathlib import Path

from mrope.schemes.writing import place_for_file

FilePath = str | os.PathLike[str]
PICTURES = (".png", ".svg")


def check_source(kind: str, path: FilePath) -> Path:
    source = Path(os.path.expanduser(path))
    if not os.path.isfile(source):
        raise ValueError(f"{kind} must be a file that exists; got {os.fspath(path)!r}")
    return source


def check_target(path: FilePath, suffixes: tuple[str, ...], overwrite: bool) -> Path:
    name = os.fspath(path)
    if Path(name).suffix.lower() not in suffixes:
        raise ValueError(f"the file's name must end in {' or '.join(suffixes)}; got {name!r}")
    target = place_for_file(path)
    if target.exists() and not overwrite:
        raise ValueError(f"{name!r} exists; to replace it, pass --force (overwrite=True in Python)")
    return target
