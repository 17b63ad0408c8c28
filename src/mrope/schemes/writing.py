"""Writing a file so that a failure loses nothing."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory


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
