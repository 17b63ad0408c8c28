"""A config under the model_type of its family, whatever name it came with and whatever wraps it."""

from typing import Any

from mrope.schemes.configs import find_decoder, text_section
from mrope.schemes.families import DECODERS, FAMILIES, MODEL_TYPES, THINKERS, WRAPPERS
from mrope.schemes.keys import Config, read_section, stated_rope
from mrope.schemes.stored import STORED_KEY


def respelled(config: Config) -> Config:
    """The config of the model that rotates, under the model_type that transformers has for it."""
    given = config.get("model_type")
    if isinstance(given, str) and given in WRAPPERS:
        config = _unwrapped(config, WRAPPERS[given].key, WRAPPERS[given].default_type)
        given = config["model_type"]
    for name, row in FAMILIES.items():
        if isinstance(given, str) and given in row.other_types:
            return {**row.other_types[given](config), "model_type": name}
    return config


def inner_config(config: Any) -> Any:
    """Of a transformers config object: the wrapped model's config, or an Omni model's thinker's."""
    if config.model_type in WRAPPERS:
        config = getattr(config, WRAPPERS[config.model_type].key)
    return getattr(config, "thinker_config", config)


def check_family(family: object) -> None:
    if not isinstance(family, str) or family not in {*MODEL_TYPES, *DECODERS, *THINKERS}:
        raise ValueError(f"family must be one of {', '.join(MODEL_TYPES)}; got {family!r:.80}")


def as_family(config: Config, family: str) -> Config:
    """A derived model's config as one of `family`. Settings in another place would give way to defaults."""
    config = respelled({**config, "model_type": family})
    decoder, path = find_decoder(config)
    text, place = text_section(config), ".".join(path) or "the top level"
    if not {"hidden_size", "head_dim"} & text.keys():
        raise ValueError(
            f"as a {family}, the config must have its language model's settings in {place}; "
            "got no hidden_size or head_dim there"
        )
    if decoder.allocation == "plain" and "mrope_section" in stated_rope(text):
        raise ValueError(
            f"family must have several axes, since the config has an mrope_section; got {family}"
        )
    return config


def _unwrapped(config: Config, key: str, default_type: str) -> Config:
    inner = {"model_type": default_type, **read_section(config, key)}
    if isinstance(inner["model_type"], str) and inner["model_type"] in WRAPPERS:
        raise ValueError(f"{key} must describe a model that wraps no other; got {inner['model_type']}")
    if config.get(STORED_KEY) is not None:
        inner[STORED_KEY] = config[STORED_KEY]
    if stray := stated_rope(config):
        raise ValueError(
            f"the rotary settings {stray!r:.200} stand outside {key}, where transformers ignores them; "
            "move them into it, or remove them"
        )
    return inner
