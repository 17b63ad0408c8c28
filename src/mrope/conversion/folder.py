"""Where a conversion ends up, and the file beside it from which an interrupted one goes on."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mrope.analysis.formatting import format_error
from mrope.schemes.files import FilePath
from mrope.schemes.sources import CONFIG_NAME

SECONDS_BETWEEN_SAVES = 20


class Destination:
    """`sources` are the files and folders that the conversion reads, and so must outlive it."""

    def __init__(self, out: FilePath, overwrite: bool, sources: Sequence[FilePath]) -> None:
        self.folder, self._overwrite = Path(os.path.realpath(os.path.expanduser(out))), overwrite
        for source in sources:
            if os.path.exists(source) and Path(source).resolve().is_relative_to(self.folder):
                raise ValueError(
                    f"{os.fspath(out)!r} holds {os.fspath(source)!r}, which is read; choose another folder"
                )
        self._check_free()
        self.unfinished = self.folder.with_name(f"{self.folder.name}.unfinished")
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES
        with self._scratch():  # A folder that can't be written must not cost a whole run.
            pass

    def read_state(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """What an earlier run with the same `settings` saved."""
        if not os.path.lexists(self.unfinished):
            return None
        try:
            state: dict[str, Any] = torch.load(self.unfinished, "cpu", weights_only=True)
            changed = [name for name, value in settings.items() if state["settings"][name] != value]
        except Exception as error:  # A damaged file shows as one of many errors.
            raise self._cannot_resume(f"it is damaged ({format_error(error)})") from error
        if changed:
            raise self._cannot_resume(f"it was begun with another value of {changed[0]}")
        return state

    def save_state_if_due(self, state: Callable[[], dict[str, Any]]) -> None:
        if (began := time.monotonic()) < self._due:
            return
        with self._scratch() as scratch:
            torch.save(state(), scratch / "state")
            (scratch / "state").replace(self.unfinished)
        # A large model's state takes long to write, and saving should take at most a twentieth of the time.
        self._due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - began))

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A new folder, which takes the destination's place once it is whole."""
        with self._scratch() as scratch:
            (scratch / "new").mkdir()
            yield scratch / "new"
            self._check_free()
            try:
                if self.folder.exists():
                    self.folder.rename(scratch / "old")
                (scratch / "new").rename(self.folder)
            finally:
                if (scratch / "old").exists() and not self.folder.exists():
                    (scratch / "old").rename(self.folder)
        self.unfinished.unlink(missing_ok=True)

    def _cannot_resume(self, reason: str) -> ValueError:
        name = str(self.unfinished)
        return ValueError(f"cannot resume from {name!r}: {reason}; delete it, or choose another folder")

    def _check_free(self) -> None:
        name = str(self.folder)
        if not self.folder.exists() or (self.folder.is_dir() and not any(self.folder.iterdir())):
            return
        if not (self.folder / CONFIG_NAME).is_file():
            raise ValueError(f"{name!r} exists and is no checkpoint; choose another folder")
        if not self._overwrite:
            raise ValueError(f"{name!r} exists; to replace it, pass --force (overwrite=True in Python)")

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".mrope-", dir=self.folder.parent) as scratch:
            yield Path(scratch)
