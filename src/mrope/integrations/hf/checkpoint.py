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
from mrope.integrations.hf.state import Patch, patch_of
from mrope.schemes import Scheme, load, stored
from mrope.schemes.spellings import inner_config
from mrope.schemes.stock import stock_settings
from mrope.schemes.stored import CLASS_KEY, STORED_KEY


class Saving(Override):
    _mrope: Patch

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        with marked_adapters(self, getattr(self, "peft_config", {})), _with_second_notice(self.config):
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


def check_parts_agree(model: Any) -> None:
    """`patch` on a part can't reach the config of the model around it, which would be saved as stock."""
    patch = None if isinstance(model, Saving) else patch_of(model)
    if patch is not None and patch.scheme != patch.original_scheme:
        raise ValueError(
            f"the whole {type(model).__name__} must be on the scheme of its part, or its checkpoints would "
            "not say so; got only the part patched. Call mrope.patch(model, mrope.describe(model).scheme)"
        )


@contextmanager
def marked_adapters(model: Any, adapters: dict[str, Any]) -> Iterator[None]:
    """An adapter is saved without the model's config, so it gets a scheme that its base does not have."""
    check_config_agrees(model)
    patch, originals = model._mrope, dict(adapters)
    is_changed = patch.scheme != patch.original_scheme or patch.config_was_edited
    try:
        for name, adapter in originals.items() if is_changed else ():
            adapters[name] = copy.copy(adapter)  # Other models may have been adapted with the same object.
            entries = {STORED_KEY: patch.scheme.to_dict(), CLASS_KEY: type(model).__name__}
            overrides.override(adapters[name], (_AdapterConfig,), entries)
        yield
    finally:
        adapters.update(originals)


@contextmanager
def _with_second_notice(config: Any) -> Iterator[None]:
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
    inner = inner_config(config)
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

    # Other instances may share the old config. A part that was patched alone has a copy of its own.
    by_class = {type(each): each for each in _configs_within(config)}
    for module in model.modules():
        held = vars(module)
        for name, old in [(name, x) for name, x in held.items() if _is_config(x)]:
            is_of_a_part = isinstance(module, Override) and type(old) in by_class
            held[name] = copies.get(id(old), by_class[type(old)] if is_of_a_part else old)


def _configs_within(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if _is_config(value):
            yield from _configs_within(value)


def _store(config: Any, scheme: Scheme) -> None:
    inner, text = inner_config(config), text_config(config)
    if scheme.vision != load(config).vision:
        stored.replace_by_notice(inner.vision_config.rope_parameters, "rope_type")
    # These configs refuse to be saved with another type or other sections.
    is_strict = text.model_type in ("cosmos3_edge_text", "hy_v4_vl_text")
    for settings in stored.rope_entries(text.rope_parameters):
        stored.replace_by_notice(
            settings, "rope_theta", *(() if is_strict else ("rope_type", "mrope_section"))
        )
    for holder in (config, inner):
        setattr(holder, STORED_KEY, scheme.to_dict())


def _is_config(value: object) -> bool:
    return hasattr(type(value), "get_text_config") and not isinstance(value, nn.Module)
