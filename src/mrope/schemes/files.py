"""Checks on the files that users name, and writing one so that a failure loses nothing."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

FilePath = str | os.PathLike[str]


def check_source(kind: str, path: FilePath) -> Path:
    source = Path(os.path.expanduser(path))
    if not os.path.isfile(source):
        raise ValueError(f"{kind} must be a file that exists; got {os.fspath(path)!r}")
    return source


def check_target(path: FilePath, suffixes: tuple[str, ...], overwrite: bool) -> Path:
    name = os.fspath(path)
    if Path(name).suffix.lower() not in suffixes:
        raise ValueError(f"the file's name must end in {' or '.join(suffixes)}; got {name!r}")
    target = resolve_target(path)
    if target.exists() and not overwrite:
        raise ValueError(f"{name!r} exists; to replace it, pass --force (overwrite=True in Python)")
    return target


def resolve_target(path: FilePath) -> Path:
    """Links are followed, so that the file is replaced and not the link."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"the path must name a file in a folder that exists; got {os.fspath(path)!r}")
    return target


def write_atomically(target: Path, content: bytes) -> None:
    """The file appears whole or not at all."""
    try:
        with TemporaryDirectory(prefix=".mrope-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise ValueError(f"{str(target)!r} cannot be written: {error.strerror or error}") from error
