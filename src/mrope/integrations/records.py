"""Writing a model's scheme where it is saved, in such a way that transformers and PEFT can't load it alone.

A setting that the loader must understand is replaced by a notice, and its value is kept beside it.
"""

import copy
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from mrope.integrations import overrides
from mrope.integrations.overrides import Override
from mrope.schemes import Scheme, load
from mrope.schemes.sources import STORED_KEY

CLASS_KEY = "mrope_model_class"
NOTICE = "trained on another rotary scheme; load it with mrope.integrations.from_pretrained"
_KEPT = "stock_"
_SPOILED = ("rope_type", "rope_theta", "peft_type")


class AdapterHost(Override):
    """A model on a scheme of its own. PEFT saves its adapters without the config, so they get the scheme."""

    hides_nothing = True

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        _mark_adapters(self)
        return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

    @property
    def model_tags(self) -> Any:
        """Reading this is all that a `PeftModel` is sure to do to its model before it saves."""
        _mark_adapters(self)
        return vars(self).get("model_tags")

    @model_tags.setter
    def model_tags(self, tags: Any) -> None:
        vars(self)["model_tags"] = tags


class _AdapterConfig(Override):
    _mrope: dict[str, Any]

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)  # type: ignore[misc]
        file = Path(save_directory, "adapter_config.json")
        document = json.loads(file.read_text(encoding="utf-8")) | self._mrope
        _spoil(document, "peft_type")
        file.write_text(json.dumps(document, indent=2), encoding="utf-8")


def has_record(config: Any) -> bool:
    return getattr(config, STORED_KEY, None) is not None


def stock_scheme(config: Any) -> Scheme:
    return load(erased(config.to_dict()))


def erased(settings: Any) -> Any:
    """Take the scheme and the notices out of a config or a dict, in place."""
    for section in _sections(settings):
        for key in (STORED_KEY, CLASS_KEY):
            section.pop(key, None)
        section.update({key: section.pop(_KEPT + key) for key in _SPOILED if _KEPT + key in section})
    return settings


def check_whole(root: nn.Module) -> None:
    """Refuse a part of a model: the config that the whole model saves is out of its reach."""
    if _find_owner(root) is None:
        return
    gc.collect()  # The owner may have been dropped.
    if owner := _find_owner(root):
        raise ValueError(
            f"model must be the whole {owner} for its scheme to change, or its checkpoints would not say so; "
            f"got the {type(root).__name__} inside it"
        )


def record(model: nn.Module, root: Any, scheme: Scheme | None) -> None:
    """Give `root`, inside `model`, a config that holds `scheme`, or a stock one for None.

    It is a copy, since other instances may share the config.
    """
    copies: dict[int, Any] = {}
    config = erased(copy.deepcopy(root.config, copies))
    if scheme is not None:
        inner = getattr(config, "thinker_config", config)
        if scheme.vision != load(config).vision:
            _spoil(inner.vision_config.rope_parameters, "rope_type")
        text = getattr(inner, "text_config", inner)
        # Cosmos 3 Edge's config refuses to be saved with another type.
        _spoil(text.rope_parameters, "rope_theta" if text.model_type == "cosmos3_edge_text" else "rope_type")
        for holder in (config, inner):
            setattr(holder, STORED_KEY, scheme.to_dict())
    for module in model.modules():
        held = vars(module)
        held.update({name: copies[id(x)] for name, x in held.items() if _is_config(x) and id(x) in copies})
        for adapter in held.get("peft_config", {}).values():
            if isinstance(adapter, _AdapterConfig):
                overrides.restore(adapter)


def _find_owner(module: nn.Module) -> str | None:
    """The class of a transformers model that holds `module`, which has no link to its parent."""
    models = (each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel))
    owners = (model for model in models if module in vars(model).get("_modules", {}).values())
    return next((type(owner).__name__ for owner in owners), None)


def _mark_adapters(model: Any) -> None:
    adapters = vars(model).get("peft_config", {})
    for name, adapter in adapters.items():
        adapters[name] = own = copy.copy(adapter)  # Other models may have been adapted with the same object.
        entries = {
            STORED_KEY: getattr(model.config, STORED_KEY),
            CLASS_KEY: model._mixins_and_stock[1].__name__,
        }
        overrides.override(own, (_AdapterConfig,), entries)


def _spoil(section: dict[str, Any], key: str) -> None:
    section.update({_KEPT + key: section[key], key: NOTICE})


def _is_config(value: object) -> bool:
    return isinstance(value, PreTrainedConfig)


def _sections(settings: object) -> Iterator[dict[str, Any]]:
    section = vars(settings) if _is_config(settings) else settings
    if isinstance(section, dict):
        yield section
        for value in section.values():
            yield from _sections(value)
