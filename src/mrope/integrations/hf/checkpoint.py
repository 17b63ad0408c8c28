"""The scheme's one home is the model's config. This writes it there, and into the adapters that are saved."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from mrope.integrations.hf import overrides
from mrope.integrations.hf.overrides import Override
from mrope.integrations.hf.state import Patch
from mrope.schemes import Scheme, load, stored
from mrope.schemes.stock import stock_settings
from mrope.schemes.stored import CLASS_KEY, STORED_KEY


class Saving(Override):
    _mrope: Patch

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        with marked_adapters(self, getattr(self, "peft_config", {})), _unloadable(self.config):
            return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]


class _AdapterConfig(Override):
    _mrope: dict[str, Any]

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)  # type: ignore[misc]
        file = Path(save_directory, "adapter_config.json")
        document = json.loads(file.read_text(encoding="utf-8")) | self._mrope
        stored.replace_by_notice(document, "peft_type")
        file.write_text(json.dumps(document, indent=2), encoding="utf-8")


def check_config_agrees(model: Any) -> None:
    if differences := model._mrope.scheme.differences(load(model.config)):
        raise ValueError(
            "the config must describe the scheme that the model runs on; got one that was edited after "
            f"mrope.patch ({'; '.join(differences)}). mrope.patch(model) again puts the model on it"
        )


@contextmanager
def marked_adapters(model: Any, adapters: dict[str, Any]) -> Iterator[None]:
    """An adapter is saved without the model's config, so it gets a scheme that its base does not have."""
    check_config_agrees(model)
    patch, originals = model._mrope, dict(adapters)
    try:
        for name, adapter in originals.items() if patch.scheme != patch.original_scheme else ():
            adapters[name] = copy.copy(adapter)  # Other models may have been adapted with the same object.
            entries = {STORED_KEY: patch.scheme.to_dict(), CLASS_KEY: type(model).__name__}
            overrides.override(adapters[name], (_AdapterConfig,), entries)
        yield
    finally:
        adapters.update(originals)


@contextmanager
def _unloadable(config: Any) -> Iterator[None]:
    """A user may paste new rotary settings over the notice. One more, elsewhere, keeps transformers out."""
    text = vars(text_config(config))
    before = dict(text)
    try:
        if getattr(config, STORED_KEY, None) is not None:
            if text.get("output_gate_type", "") is None:  # Qwen4 would take the notice for this too.
                text["output_gate_type"] = text["hidden_act"]
            stored.replace_by_notice(text, "hidden_act")
        yield
    finally:
        stored.restore(text, "hidden_act")
        if "output_gate_type" in before:
            text["output_gate_type"] = before["output_gate_type"]


def text_config(config: Any) -> Any:
    inner = getattr(config, "thinker_config", config)
    return getattr(inner, "text_config", inner)


def stock_config(config: Any) -> Any:
    return stored.erased(copy.deepcopy(config))


def write_scheme(model: nn.Module, root: Any, scheme: Scheme, patch: Patch) -> None:
    """Make the config of `root`, inside `model`, describe `scheme`: in stock settings, if those can."""
    copies: dict[int, Any] = {}
    config = stored.erased(copy.deepcopy(root.config, copies))
    text = text_config(config)
    text.rope_parameters = copy.deepcopy(patch.original_settings)
    if scheme != load(config):
        settings = stock_settings(scheme, config.to_dict())
        if settings is None:
            _store(config, scheme)
        else:
            text.rope_parameters = settings

    if _may_be_a_part(root):  # The model around it, which we can't see, must save the scheme too.
        _copy_into(root.config, config)
        return
    for module in model.modules():  # Other instances may share the old config.
        held = vars(module)
        held.update({name: copies[id(x)] for name, x in held.items() if _is_config(x) and id(x) in copies})


def configs_within(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if _is_config(value):
            yield from configs_within(value)


def _store(config: Any, scheme: Scheme) -> None:
    inner, text = getattr(config, "thinker_config", config), text_config(config)
    if scheme.vision != load(config).vision:
        stored.replace_by_notice(inner.vision_config.rope_parameters, "rope_type")
    # Cosmos 3 Edge's config refuses to be saved with another type or other sections.
    is_strict = text.model_type == "cosmos3_edge_text"
    stored.replace_by_notice(
        text.rope_parameters, "rope_theta", *(() if is_strict else ("rope_type", "mrope_section"))
    )
    for holder in (config, inner):
        setattr(holder, STORED_KEY, scheme.to_dict())


def _may_be_a_part(root: Any) -> bool:
    return root.config.model_type.endswith("_thinker") or (
        root.base_model is root and not root.can_generate()
    )


def _copy_into(target: Any, source: Any) -> None:
    for ours, theirs in zip(list(configs_within(target)), configs_within(source), strict=True):
        settings = {name: x for name, x in vars(theirs).items() if not _is_config(x)}
        vars(ours).pop(STORED_KEY, None)
        vars(ours).update(settings)


def _is_config(value: object) -> bool:
    return hasattr(type(value), "get_text_config") and not isinstance(value, nn.Module)
