"""Writing JSON, and writing a file so that a failure loses nothing."""

import os
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mrope.spec import Spec


def json_fields(value: Any) -> dict[str, Any]:
    """A dataclass as a JSON object, for the `default` of `json.dumps`."""
    if isinstance(value, Spec):
        return value.to_dict()
    return {each.name: getattr(value, each.name) for each in fields(value)}


def place_for_file(path: str | os.PathLike[str]) -> Path:
    """Links are followed, so that the file is replaced and not the link."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"the path must name a file in a folder that exists; got {os.fspath(path)!r}")
    return target


def write_whole(target: Path, content: bytes) -> None:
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
