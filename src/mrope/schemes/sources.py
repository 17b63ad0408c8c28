"""`load`: find a config or a saved scheme, wherever it is."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mrope.schemes.configs import read_config
from mrope.schemes.presets import PRESETS
from mrope.schemes.scheme import FORMAT, Scheme

MAX_FILE_BYTES = 2**24
STORED_KEY = "mrope_scheme"  # Where a patched model's config keeps a scheme other than its family's.
CONFIG_NAME = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)")


def load(source: object) -> Scheme:
    """The scheme of a preset, hub id, folder, JSON file, dict or transformers config.

    >>> load("qwen3-vl").text.head_dim
    128
    """
    if isinstance(source, Scheme):
        return source
    if isinstance(source, str | os.PathLike):
        return _load_named(source)
    document = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(document, Mapping):
        raise ValueError(
            "source must be a preset, hub id, folder, JSON file, dict or transformers config; "
            f"got {type(source).__name__}"
        )
    return _read(document)


def _read(document: Mapping[str, Any]) -> Scheme:
    if document.get(STORED_KEY) is not None:
        return Scheme.from_dict(document[STORED_KEY])
    return Scheme.from_dict(document) if document.get("format") == FORMAT else read_config(document)


def file_on_disk(name: str) -> str | None:
    """As in transformers, a checkpoint on disk goes before anything else of its name."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        path = os.path.join(path, CONFIG_NAME)
    return path if os.path.isfile(path) else None


def _load_named(source: str | os.PathLike[str]) -> Scheme:
    name = os.fspath(source)
    if (path := file_on_disk(name)) is None:
        if source in PRESETS:
            return load(PRESETS[name])
        if os.path.isdir(os.path.expanduser(name)):
            raise ValueError(f"the folder {name!r} has no {CONFIG_NAME}")
        if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
            raise ValueError(
                f"there is no file or folder {name!r}, and it is neither a hub id (owner/model) nor a preset "
                f"({', '.join(PRESETS)})"
            )
        path = _download(source)
    try:
        return _read(_parse(path))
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


def _download(hub_id: str) -> str:
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise ValueError(f"{hub_id!r} is not on disk, and hub ids need `pip install mrope[hf]`") from error
    try:
        # This asks once, where a download would retry an unreachable hub for half a minute or more.
        hub.get_hf_file_metadata(hub.hf_hub_url(hub_id, CONFIG_NAME))
        return hub.hf_hub_download(hub_id, CONFIG_NAME)
    except Exception as error:  # Its errors share no base class, and differ between versions.
        with suppress(ValueError):
            if isinstance(cached := hub.try_to_load_from_cache(hub_id, CONFIG_NAME), str):
                return cached
        cause = " ".join(str(error).split())
        raise ValueError(
            f"{hub_id!r} is not on disk, and its {CONFIG_NAME} could not be fetched from the hub "
            f"({type(error).__name__}: {cause})"
        ) from error
