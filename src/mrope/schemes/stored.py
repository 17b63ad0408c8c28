"""A scheme that is stored in a model's config, because no stock setting can express it.

Each setting from which other software would build the stock scheme is replaced by a notice, and its value is
kept beside it under another name.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from mrope.schemes.families import WRAPPERS
from mrope.schemes.keys import read_section
from mrope.schemes.scheme import Scheme

STORED_KEY = "mrope_scheme"
CLASS_KEY = "mrope_model_class"  # In an adapter's config, which does not say what its base was loaded as.
NOTICE = "trained on another rotary scheme; load it with mrope.integrations.from_pretrained"
_KEPT = "stock_"
_REPLACED = ("rope_type", "rope_theta", "mrope_section", "hidden_act", "peft_type")


def read_stored(config: Mapping[str, Any]) -> Scheme | None:
    """Refuses rotary settings that were written in later: they would describe another scheme than this."""
    if config.get(STORED_KEY) is None:
        return None
    wrapper = WRAPPERS.get(str(config.get("model_type")))
    scheme = Scheme.from_dict(config[STORED_KEY])
    inner = read_section(config, wrapper.key if wrapper else "thinker_config") or config
    sections = [each for each in (config, inner, inner.get("text_config")) if isinstance(each, Mapping)]
    for section, key in product(sections, ("rope_parameters", "rope_scaling")):
        if isinstance(settings := section.get(key), Mapping) and any(map(_is_edited, rope_entries(settings))):
            raise ValueError(
                f"{key} must be left as it was saved, since the config holds its scheme under {STORED_KEY}; "
                f"got {settings!r:.120}. To add a scaling, load the model and call "
                "mrope.patch(model, mrope.load(model.config).scaled(mrope.YaRN(...)))"
            )
    return scheme


def rope_entries(settings: Mapping[str, Any]) -> list[Any]:
    """The rotary settings of each layer type, where a family has such, or else the one set."""
    return [each for each in settings.values() if isinstance(each, Mapping)] or [settings]


def replace_by_notice(section: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if section.get(key) not in (None, NOTICE):
            section.update({_KEPT + key: section[key], key: NOTICE})


def restore(section: dict[str, Any], *keys: str) -> None:
    section.update({key: section.pop(_KEPT + key) for key in keys if _KEPT + key in section})


def erased(settings: Any) -> Any:
    """Take the scheme and the notices out of a transformers config or a dict, in place."""
    for section in _sections(settings):
        for key in (STORED_KEY, CLASS_KEY):
            section.pop(key, None)
        restore(section, *_REPLACED)
    return settings


def _is_edited(settings: Mapping[str, Any]) -> bool:
    """Whether a notice was overwritten, or a scaling was added where none was saved."""
    is_overwritten = any(settings.get(key) != NOTICE for key in _REPLACED if _KEPT + key in settings)
    return is_overwritten or (
        "factor" in settings and settings.get(_KEPT + "rope_type", "default") == "default"
    )


def _sections(settings: object) -> Iterator[dict[str, Any]]:
    section = vars(settings) if hasattr(settings, "get_text_config") else settings
    if isinstance(section, dict):
        yield section
        for value in section.values():
            yield from _sections(value)
