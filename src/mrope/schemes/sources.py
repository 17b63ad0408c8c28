"""`load`: find a config or a saved scheme, wherever it is."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from mrope.schemes.configs import read_config
from mrope.schemes.families import Family, family_of
from mrope.schemes.gguf_metadata import is_gguf, read_gguf
from mrope.schemes.keys import Config
from mrope.schemes.presets import PRESETS, Preset
from mrope.schemes.scheme import FORMAT, Scheme
from mrope.schemes.spellings import as_family, check_family, respelled
from mrope.schemes.stored import read_stored

MAX_FILE_BYTES = 2**24
CONFIG_NAME = "config.json"
_REVISION = re.compile(r"\w[\w.+-]*(?:/\w[\w.+-]*)*")
_HUB_ID = re.compile(rf"(\w[\w.-]*/\w[\w.-]*(?<!\.json))(?:@({_REVISION.pattern}))?")


@dataclass(frozen=True)
class Checkpoint:
    """A scheme, and what else its source says about the model."""

    scheme: Scheme
    config: Config = field(default_factory=dict)  # Empty if the source is a scheme, which names no model.
    home: str | None = None  # The folder or hub id that may hold the processor's files.
    revision: str | None = None
    preset: Preset | None = None

    @property
    def family(self) -> Family | None:
        return family_of(str(self.config.get("model_type")))


def load(source: object, *, revision: str | None = None, family: str | None = None) -> Scheme:
    """The scheme of a preset, hub id, folder, JSON or GGUF file, dict or transformers config.

    `revision` is a branch, tag or commit of a hub id, which can also be written "owner/model@revision".
    `family` is the model_type to read a config as, for a model that is derived from it under another name.

    >>> load("qwen3-vl").text.head_dim
    128
    """
    return open_checkpoint(source, revision, family).scheme


def open_checkpoint(source: object, revision: str | None = None, family: str | None = None) -> Checkpoint:
    if family is not None:
        check_family(family)
    if revision is not None and (not isinstance(revision, str) or not _REVISION.fullmatch(revision)):
        raise ValueError(f"revision must be the name of a branch, tag or commit; got {revision!r}")
    if isinstance(source, str | os.PathLike):
        return _open_named(source, revision, family)
    if revision is not None:
        raise ValueError(f"a revision needs a hub id; got {type(source).__name__}")
    if isinstance(source, Scheme) and family is None:
        return Checkpoint(source)
    document = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(document, Mapping):
        raise ValueError(
            "source must be a preset, hub id, folder, JSON or GGUF file, dict or transformers config; "
            f"got {type(source).__name__}"
        )
    is_scheme = document.get("format") == FORMAT.name
    if is_scheme and family is not None:
        raise ValueError("a family needs a config; got a scheme")
    document = respelled(document) if family is None else as_family(document, family)
    scheme = read_stored(document) or (Scheme.from_dict(document) if is_scheme else read_config(document))
    return Checkpoint(scheme, {} if is_scheme else document)


def file_on_disk(name: str) -> str | None:
    """As in transformers, a checkpoint on disk goes before anything else of its name."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        path = os.path.join(path, CONFIG_NAME)
    return path if os.path.isfile(path) else None


def _open_named(source: str | os.PathLike[str], revision: str | None, family: str | None) -> Checkpoint:
    name = os.fspath(source)
    if (path := file_on_disk(name)) is not None:  # As in transformers, it has no revisions to choose from.
        return replace(_open_file(path, name, family), home=os.path.dirname(os.path.abspath(path)))
    if source in PRESETS:
        if revision is not None:
            raise ValueError(f"a revision needs a hub id; got the preset {name!r}")
        if family is not None:
            raise ValueError(f"a family needs a config; got the preset {name!r}")
        return replace(open_checkpoint(PRESETS[name].source), preset=PRESETS[name])
    if os.path.isdir(os.path.expanduser(name)):
        raise ValueError(f"the folder {name!r} has no {CONFIG_NAME}")
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if match is None:
        raise ValueError(
            f"there is no file or folder {name!r}, and it is neither a hub id (owner/model) nor a preset "
            f"({', '.join(PRESETS)})"
        )
    hub_id, named = match.groups()
    if named and revision not in (None, named):
        raise ValueError(f"{name!r} names a revision already; got revision={revision!r} as well")
    revision = named or revision
    return replace(_open_file(_download(hub_id, revision), name, family), home=hub_id, revision=revision)


def _open_file(path: str, name: str, family: str | None) -> Checkpoint:
    try:
        if is_gguf(path):
            return Checkpoint(*read_gguf(path, family))
        return open_checkpoint(_parse(path), family=family)
    except RecursionError:
        raise ValueError(f"{name}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def _parse(path: str) -> Mapping[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"the file cannot be read: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"the file is too large for a config: over {MAX_FILE_BYTES >> 20} MiB")
    if not content.strip():
        raise ValueError("the file is empty")
    try:
        document = json.loads(content)
    except ValueError as error:
        raise ValueError(f"the file is cut short or is not JSON: {error}") from error
    if not isinstance(document, dict):
        raise ValueError(f"the file must hold a JSON object; got {type(document).__name__}")
    return document


def _download(hub_id: str, revision: str | None) -> str:
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise ValueError(f"{hub_id!r} is not on disk, and hub ids need `pip install mrope[hf]`") from error
    try:
        # This asks once, where a download would retry an unreachable hub for half a minute or more.
        hub.get_hf_file_metadata(hub.hf_hub_url(hub_id, CONFIG_NAME, revision=revision))
        return hub.hf_hub_download(hub_id, CONFIG_NAME, revision=revision)
    except Exception as error:  # Its errors share no base class, and differ between versions.
        with suppress(ValueError):
            if isinstance(cached := hub.try_to_load_from_cache(hub_id, CONFIG_NAME, revision=revision), str):
                return cached
        cause = " ".join(str(error).split())
        file = f"{CONFIG_NAME} at the revision {revision!r}" if revision else CONFIG_NAME
        raise ValueError(
            f"{hub_id!r} is not on disk, and its {file} could not be fetched from the hub "
            f"({type(error).__name__}: {cause})"
        ) from error
