"""Single settings of a config, checked as they are read."""

from collections.abc import Mapping
from typing import Any

from mrope.spec.numbers import check_float, check_int

Config = Mapping[str, Any]


def read_count(config: Config, key: str) -> int:
    return check_int(key, config[key], 1, 2**53)


def read_section(config: Config, key: str) -> Config:
    section = config.get(key)
    if section is not None and not isinstance(section, Mapping):
        raise ValueError(f"{key} must be a mapping; got {type(section).__name__}")
    return section or {}


def read_head_dim(config: Config, width_key: str, heads_key: str) -> int:
    if config.get("head_dim") is not None:
        return read_count(config, "head_dim")
    return read_count(config, width_key) // read_count(config, heads_key)


def stated_rope(config: Config) -> dict[str, Any]:
    """The old and new spellings of the rotary settings as one mapping, with transformers' precedence."""
    given = read_section(config, "rope_scaling") or read_section(config, "rope_parameters")
    beside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return {**({"rope_type": given["type"]} if "type" in given else {}), **beside, **given}


def read_rope(config: Config, known_types: tuple[str, ...]) -> dict[str, Any]:
    """The rotary settings, checked and with their defaults."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": None, **stated_rope(config)}
    if config.get("per_layer_config") or any(isinstance(value, Mapping) for value in rope.values()):
        raise ValueError("all layers must share one rotation; got settings by layer or by layer type")
    check_float("rope_theta", rope["rope_theta"], above=1)
    if rope["rope_type"] not in known_types:
        raise ValueError(f"rope_type must be one of {', '.join(known_types)}; got {rope['rope_type']!r}")
    share = rope["partial_rotary_factor"]
    rope["partial_rotary_factor"] = 1.0 if share is None else check_float("partial_rotary_factor", share)
    return rope
