"""Checks on the files that users name."""

import os
from pathlib import Path

FilePath = str | os.PathLike[str]
PICTURES = (".png", ".svg")


def check_source(kind: str, path: FilePath) -> Path:
    source = Path(os.path.expanduser(path))
    if not os.path.isfile(source):
        raise ValueError(f"{kind} must be a file that exists; got {os.fspath(path)!r}")
    return source


def check_target(path: FilePath, suffixes: tuple[str, ...], overwrite: bool) -> Path:
    name = os.fspath(path)
    target = Path(os.path.realpath(os.path.expanduser(name)))
    if Path(name).suffix.lower() not in suffixes:
        raise ValueError(f"the file's name must end in {' or '.join(suffixes)}; got {name!r}")
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"the path must name a file in a folder that exists; got {name!r}")
    if target.exists() and not overwrite:
        raise ValueError(f"{name!r} exists; to replace it, pass --force (overwrite=True in Python)")
    return target
