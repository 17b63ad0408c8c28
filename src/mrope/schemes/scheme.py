"""`Scheme`, and the JSON that it is saved as."""

import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mrope.positions.rule import Rule
from mrope.spec import Spec

if TYPE_CHECKING:
    from torch import Tensor

    from mrope.positions.result import Positions

FORMAT = "mrope-scheme"
VERSION = 1
_PARTS: dict[str, type[Spec | Rule]] = {"text": Spec, "vision": Spec, "rule": Rule}


@dataclass(frozen=True)
class Scheme:
    """A model's rotation for text, for its vision tower, and its rule for placing images and video."""

    text: Spec
    vision: Spec | None = None
    rule: Rule | None = None

    def __post_init__(self) -> None:
        for name, kind in _PARTS.items():
            part = getattr(self, name)
            if not isinstance(part, kind) and (part is not None or name == "text"):
                raise ValueError(f"{name} must be a {kind.__name__}; got {part!r}")

    def positions(
        self,
        batch: Mapping[str, Any],
        start: object = None,
        cu_seqlens: object = None,
        *,
        truncated: bool = False,
    ) -> "Positions":
        """Where each token of a processor's `batch` is, on the device of its `input_ids`.

        `start` is the first position, for all samples or for each. `cu_seqlens` bounds the samples of a
        packed row, and defaults to the batch's `cu_seq_lens_q`. `truncated` lets a sample end inside an image
        or a video.
        """
        from mrope.positions.batch import batch_positions  # It loads torch, and reading a config must not.

        axes = 3 if self.rule or any(self.text.axes) else 1
        return batch_positions(batch, self.rule, axes, start, cu_seqlens, truncated)

    def vision_ids(self, grid_thw: object) -> "Tensor":
        """The vision tower's (h, w) ids, int64 `[2, patches]`, in the processor's order of patches."""
        from mrope.positions.grids import vision_ids

        if self.rule is None:
            raise ValueError(
                "vision_ids needs the scheme of a model that takes images; got one for text alone"
            )
        return vision_ids(grid_thw, self.rule.merge_size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that `load` reads back. The file appears whole or not at all."""
        target = Path(path).resolve()
        if not target.parent.is_dir() or (target.exists() and not target.is_file()):
            raise ValueError(f"path must name a file in a folder that exists; got {os.fspath(path)!r}")
        document = {"format": FORMAT, "version": VERSION, **asdict(self)}
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("x", encoding="utf-8") as file:
                file.write(json.dumps(document, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def read_saved(document: Mapping[str, Any]) -> Scheme:
    """The scheme that `save` wrote. Nothing has a default, so that no later default can change a file."""
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"a saved scheme's version must be a positive integer; got {version!r}")
    if version > VERSION:
        raise ValueError(
            f"the scheme is of version {version} and this mrope reads up to {VERSION}; upgrade it"
        )
    _check_keys("a saved scheme", document, ["format", "version", *_PARTS])
    parts: dict[str, Any] = dict.fromkeys(_PARTS)
    for name, kind in _PARTS.items():
        if document[name] is not None:
            _check_keys(name, document[name], [field.name for field in fields(kind)])
            parts[name] = kind(**document[name])
    return Scheme(**parts)


def _check_keys(name: str, part: object, keys: list[str]) -> None:
    if not isinstance(part, Mapping) or set(part) != set(keys):
        found = list(part) if isinstance(part, Mapping) else type(part).__name__
        raise ValueError(f"{name} must have the keys {keys}; got {found}")
