"""What a model's config says beyond its scheme: its class, its head counts and where its processor is."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mrope.schemes import Scheme
from mrope.schemes.presets import PRESETS
from mrope.schemes.scheme import FORMAT
from mrope.schemes.sources import CONFIG_NAME, file_on_disk
from mrope.spec import Spec


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any]  # Empty for a scheme, which names no model.
    home: str | None = None  # The folder or hub id that may hold the processor's files.
    preset: str | None = None

    @property
    def family(self) -> str:
        return str(self.config.get("model_type", "")).removesuffix("_thinker")


def find_checkpoint(model: object) -> Checkpoint:
    """`load` must have accepted `model`, so its file is sound and, if it is from the hub, in the cache."""
    if isinstance(model, Scheme | Spec):
        return Checkpoint({})
    if not isinstance(model, str | os.PathLike):
        return _holding(model.to_dict() if hasattr(model, "to_dict") else model, None)
    name = os.fspath(model)
    if file := file_on_disk(name):
        return _holding(json.loads(Path(file).read_bytes()), str(Path(file).parent.absolute()))
    if name in PRESETS:
        preset = PRESETS[name]
        return Checkpoint({} if isinstance(preset, Scheme) else preset, preset=name)
    from huggingface_hub import hf_hub_download

    cached = hf_hub_download(name, CONFIG_NAME, local_files_only=True)
    return _holding(json.loads(Path(cached).read_bytes()), name)


def _holding(document: Any, home: str | None) -> Checkpoint:
    return Checkpoint({} if document.get("format") == FORMAT else document, home)
