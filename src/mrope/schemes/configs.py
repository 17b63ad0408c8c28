"""A transformers config, in any of its spellings, as a `Scheme`."""

import math
from collections.abc import Mapping
from typing import Any

from mrope.positions.rule import Rule
from mrope.schemes.families import FAMILIES, Family
from mrope.schemes.scheme import Scheme
from mrope.spec import Spec, YaRN
from mrope.spec.numbers import finite, whole

Config = Mapping[str, Any]
_LARGEST = 2**53


def read_config(config: Config) -> Scheme:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(f"model_type must be one of {', '.join(sorted(FAMILIES))}; got {name!r}")
    family = FAMILIES[name]
    if family.video_time is None:
        return Scheme(_text_spec(family, config))

    flat = family.may_be_flat and config.get("text_config") is None
    text = _text_spec(family, config if flat else _section(config, "text_config"))
    tower = {**family.vision, **_section(config, "vision_config")}
    rule = Rule(
        family.video_time,
        whole("spatial_merge_size", tower["spatial_merge_size"], 1, _LARGEST),
        tokens_per_second=tower["tokens_per_second"] if family.video_time == "seconds" else None,
        **{key: config.get(key, default) for key, default in family.tokens.items()},
    )
    return Scheme(text, _vision_spec(family, tower), rule)


def _text_spec(family: Family, section: Config) -> Spec:
    text = {**family.text, **section}
    rope = _rope_parameters(text)
    # Qwen2-VL's first configs say "mrope" where later ones say "default".
    _check_type(rope, ("default", "mrope", "yarn") if family.allocate else ("default", "yarn"))
    scaling = _yarn(rope, text) if rope["rope_type"] == "yarn" else None
    head_dim = _head_dim(text, "hidden_size", "num_attention_heads")
    if family.allocate is None:
        return Spec.plain(head_dim, base=rope["rope_theta"], scaling=scaling)
    sections = rope.get("mrope_section", family.text["mrope_section"])
    return family.allocate(head_dim, sections, base=rope["rope_theta"], scaling=scaling)


def _vision_spec(family: Family, tower: Config) -> Spec:
    rope = _rope_parameters(tower)
    _check_type(rope, ("axial", "default"))
    heads_key = "num_attention_heads" if "num_attention_heads" in tower else "num_heads"
    return Spec.axial(_head_dim(tower, family.vision_width_key, heads_key), base=rope["rope_theta"])


def _rope_parameters(config: Config) -> dict[str, Any]:
    """The old and new spellings as one mapping, with transformers' precedence."""
    given = _section(config, "rope_scaling") or _section(config, "rope_parameters")
    if config.get("per_layer_config") or any(isinstance(value, Mapping) for value in given.values()):
        raise ValueError("all layers must share one rotation; got settings by layer or by layer type")
    rope = {"rope_type": given.get("type", "default"), "rope_theta": config["rope_theta"], **given}
    finite("rope_theta", rope["rope_theta"], above=1)
    return rope


def _check_type(rope: Config, known: tuple[str, ...]) -> None:
    if rope["rope_type"] not in known:
        raise ValueError(f"rope_type must be one of {', '.join(known)}; got {rope['rope_type']!r}")


def _head_dim(config: Config, width_key: str, heads_key: str) -> int:
    if config.get("head_dim") is not None:
        return whole("head_dim", config["head_dim"], 1, _LARGEST)
    return whole(width_key, config[width_key], 1, _LARGEST) // whole(
        heads_key, config[heads_key], 1, _LARGEST
    )


def _yarn(rope: Config, text: Config) -> YaRN:
    # These families turn the whole head. Unscaled, they ignore this key; under YaRN they cannot run with it.
    partial = rope.get("partial_rotary_factor", text.get("partial_rotary_factor"))
    if partial not in (None, 1):
        raise ValueError(f"partial_rotary_factor must be 1 under YaRN in this family; got {partial!r}")

    key = "original_max_position_embeddings"
    longest = text["max_position_embeddings"]
    original = whole(key, text.get(key, rope.get(key, longest)), 1, _LARGEST)
    if "factor" not in rope:
        raise ValueError(f"YaRN needs a factor; got the keys {list(rope)}")
    factor = rope["factor"]
    if factor is None:
        factor = whole("max_position_embeddings", longest, 1, _LARGEST) / original
    factor = finite("factor", factor, above=0)

    amplitude = rope.get("attention_factor")
    if amplitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        over, under = (
            1 + 0.1 * finite(name, rope[name], above=0) * math.log(max(factor, 1))
            for name in ("mscale", "mscale_all_dim")
        )
        amplitude = over / under
    betas = {name: rope[name] for name in ("beta_fast", "beta_slow") if rope.get(name)}
    return YaRN(factor, original, truncate=rope.get("truncate", True), amplitude=amplitude, **betas)


def _section(config: Config, key: str) -> Config:
    section = config.get(key)
    if section is not None and not isinstance(section, Mapping):
        raise ValueError(f"{key} must be a mapping; got {type(section).__name__}")
    return section or {}
