"""`from_pretrained`: a checkpoint or an adapter, on the scheme that it was saved with."""

import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from mrope.integrations.patching import patch
from mrope.schemes import Scheme
from mrope.schemes.releases import require_transformers
from mrope.schemes.sources import STORED_KEY

_ACCESS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_PLACE = ("revision", "subfolder")


def from_pretrained(path: str | os.PathLike[str], **options: Any) -> Any:
    """Load what `save_pretrained` wrote, from a folder or the hub, and patch it with its scheme.

    The model is of the class that was saved. For a PEFT adapter it is a `PeftModel` around its base.
    `options`, such as `dtype` and `device_map`, go to transformers.
    """
    transformers = require_transformers()
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be a folder or a hub id; got {type(path).__name__}")
    if "config" in options:
        raise ValueError(
            "options must leave the config to the checkpoint, which holds the scheme; got config"
        )
    path = os.fspath(path)
    adapter = transformers.utils.find_adapter_config_file(path, **_pick(options, _ACCESS + _PLACE))
    if adapter is not None:
        return _load_adapter(path, json.loads(Path(adapter).read_text(encoding="utf-8")), options)
    model, scheme = _load_unpatched(path, None, options)
    return patch(model, scheme=scheme)


def _load_unpatched(path: str, class_name: str | None, options: dict[str, Any]) -> tuple[Any, Scheme | None]:
    from mrope.integrations import records

    transformers = require_transformers()
    hub = _pick(options, _ACCESS + _PLACE)
    document = transformers.PreTrainedConfig.get_config_dict(path, **hub)[0]
    class_name = class_name or (document.get("architectures") or [None])[0]
    kind: Any = getattr(transformers, str(class_name), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(
            f"path must hold a config.json whose architectures name a class of transformers; "
            f"got {class_name!r} in {path!r}"
        )
    model_class: Any = kind
    scheme = _stored(document.get(STORED_KEY))
    if scheme is None:
        return model_class.from_pretrained(path, **options), None
    if model_class.config_class.model_type.endswith("_thinker"):  # An adapter's base may be the whole Omni.
        document = document.get("thinker_config", document)
    # Some options are settings of the config. These two are the loader's, though the config has them too.
    own = _pick(options, ("dtype", "quantization_config"))
    settings = {key: value for key, value in options.items() if key not in own}
    config, rest = model_class.config_class.from_dict(
        records.erased(document), return_unused_kwargs=True, **settings
    )
    return model_class.from_pretrained(path, config=config, **own, **rest), scheme


def _load_adapter(path: str, document: dict[str, Any], options: dict[str, Any]) -> Any:
    from mrope.integrations import records

    peft = import_module("peft")
    scheme, base = _stored(document.get(STORED_KEY)), document.get("base_model_name_or_path")
    if not base:
        raise ValueError(f"the adapter in {path!r} must name its base_model_name_or_path; got {base!r}")
    for_base = {key: value for key, value in options.items() if key not in _PLACE}
    model, scheme_of_base = _load_unpatched(base, document.get(records.CLASS_KEY), for_base)
    if scheme is None and scheme_of_base is not None:
        raise ValueError(f"the adapter in {path!r} must hold a scheme, as its base {base!r} does; got none")
    config = peft.PeftConfig.from_peft_type(**records.erased(document))
    hub = _pick(options, _ACCESS + _PLACE)
    return peft.PeftModel.from_pretrained(patch(model, scheme=scheme), path, config=config, **hub)


def _stored(saved: Any) -> Scheme | None:
    return None if saved is None else Scheme.from_dict(saved)


def _pick(options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: options[key] for key in keys if key in options}
