"""`from_pretrained`: a checkpoint or an adapter, on the scheme that it was saved with."""

import json
import os
from collections.abc import Iterable
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from mrope.integrations.hf.patch import patch
from mrope.schemes import Scheme
from mrope.schemes.releases import require_transformers
from mrope.schemes.stored import CLASS_KEY, erased, read_stored

_ACCESS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_PLACE = ("revision", "subfolder")


def from_pretrained(path: str | os.PathLike[str], **options: Any) -> Any:
    """Load what `save_pretrained` wrote, from a folder or the hub, and patch it with its scheme.

    The model is of the class that was saved. For a PEFT adapter it is a `PeftModel` around its base.
    `options`, such as `dtype` and `device_map`, go to transformers, and those of PEFT's loader to that.
    """
    require_transformers()
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be a folder or a hub id; got {type(path).__name__}")
    if "config" in options:
        raise ValueError(
            "options must leave the config to the checkpoint, which holds the scheme; got config"
        )
    path = os.fspath(path)
    if (adapter := read_adapter_config(path, options)) is not None:
        return _load_adapter(path, adapter, options)
    return patch(*_load_unpatched(path, None, options))


def read_adapter_config(path: str, options: dict[str, Any]) -> dict[str, Any] | None:
    file = require_transformers().utils.find_adapter_config_file(path, **_pick(options, _ACCESS + _PLACE))
    return None if file is None else json.loads(Path(file).read_text(encoding="utf-8"))


def read_config(path: str, options: dict[str, Any]) -> dict[str, Any]:
    found = require_transformers().PreTrainedConfig.get_config_dict(path, **_pick(options, _ACCESS + _PLACE))
    return found[0]  # type: ignore[no-any-return]


def with_stock_config(model_class: Any, document: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options under which transformers loads the weights of a checkpoint that stores its scheme."""
    if model_class.config_class.model_type.endswith("_thinker"):  # An adapter's base may be the whole Omni.
        document = document.get("thinker_config", document)
    # Some options are settings of the config. These two are the loader's, though the config has them too.
    own = _pick(options, ("dtype", "quantization_config"))
    settings = {key: value for key, value in options.items() if key not in own}
    config, rest = model_class.config_class.from_dict(erased(document), return_unused_kwargs=True, **settings)
    return {"config": config, **own, **rest}


def find_class(path: str, document: dict[str, Any], name: str | None = None) -> Any:
    transformers, name = require_transformers(), name or (document.get("architectures") or [None])[0]
    found = getattr(transformers, str(name), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"path must hold a config.json whose architectures name a class of transformers; "
            f"got {name!r} in {path!r}"
        )
    return found


def _load_unpatched(path: str, class_name: str | None, options: dict[str, Any]) -> tuple[Any, Scheme | None]:
    document = read_config(path, options)
    model_class, scheme = find_class(path, document, class_name), read_stored(document)
    if scheme is not None:
        options = with_stock_config(model_class, document, options)
    return model_class.from_pretrained(path, **options), scheme


def _load_adapter(path: str, document: dict[str, Any], options: dict[str, Any]) -> Any:
    peft = import_module("peft")
    scheme, base = read_stored(document), document.get("base_model_name_or_path")
    if not base:
        raise ValueError(f"the adapter in {path!r} must name its base_model_name_or_path; got {base!r}")
    for_peft = _pick(options, (*_PLACE, *signature(peft.PeftModel.from_pretrained).parameters))
    for_base = {key: value for key, value in options.items() if key not in for_peft}
    if document.get("revision") is not None:
        for_base["revision"] = document["revision"]
    model, scheme_of_base = _load_unpatched(base, document.get(CLASS_KEY), for_base)
    if scheme is None and scheme_of_base is not None:
        raise ValueError(f"the adapter in {path!r} must hold a scheme, as its base {base!r} does; got none")
    config = peft.PeftConfig.from_peft_type(**erased(document))
    for_peft |= _pick(options, _ACCESS)
    return peft.PeftModel.from_pretrained(patch(model, scheme), path, config=config, **for_peft)


def _pick(options: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: options[key] for key in keys if key in options}
