"""A transformers config, in any of its spellings, as a `Scheme`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from math import isqrt
from typing import Any

from mrope.positions.rule import Rule
from mrope.schemes.families import (
    DECODERS,
    FAMILIES,
    INEXPRESSIBLE,
    MODEL_TYPES,
    TEXT_FAMILIES,
    THINKERS,
    TOWERS,
    Decoder,
    Family,
    Tower,
    family_of,
)
from mrope.schemes.keys import Config, read_count, read_head_dim, read_rope, read_section, stated_rope
from mrope.schemes.scalings import SCALINGS
from mrope.schemes.scheme import Scheme
from mrope.spec import Spec
from mrope.spec.numbers import check_int, check_list

_UNSCALED = ("default", "mrope")  # Qwen2-VL's first configs say "mrope" where later ones say "default".
_NOT_OF_A_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section")


def read_config(config: Config) -> Scheme:
    decoder, path = find_decoder(config)
    *outer, section = accumulate(path, read_section, initial=config)
    if decoder.by_layer_type:
        section = _shared_by_layers(decoder, section)
    for level in outer:
        _check_nothing_dropped(decoder, level, section, ".".join(path))
    text = _text_spec(decoder, section)
    family = _find_family(config)
    if family is None:
        return Scheme(text)
    if path[:1] == ("thinker_config",):
        config = read_section(config, "thinker_config")
    tower = family.tower
    if "vision_config" in family.borrows:
        tower = _borrowed(config, "vision_config", TOWERS, tower)
    vision = {**tower.defaults, **read_section(config, "vision_config")}
    if family.tile_tokens is not None:
        config = {**family.defaults, **config}
        return Scheme(text, None, _tile_rule(family.tile_tokens(config, vision), config))
    rule = _rule(family, tower, config, vision)
    return Scheme(text, _vision_spec(tower, vision) if tower.rotates else None, rule)


def find_decoder(config: Config) -> tuple[Decoder, tuple[str, ...]]:
    """The language model's row, and the keys that lead from `config` to its settings."""
    family, name = _find_family(config), config["model_type"]
    if family is None:
        return TEXT_FAMILIES.get(name) or DECODERS[name], ()
    if f"{name}_thinker" in THINKERS:
        return family.decoder, ("thinker_config", "text_config")
    if family.may_be_flat and config.get("text_config") is None:
        return family.decoder, ()
    if "text_config" in family.borrows:
        known = TEXT_FAMILIES if family.tile_tokens else DECODERS
        return _borrowed(config, "text_config", known, family.decoder), ("text_config",)
    return family.decoder, ("text_config",)


def text_section(config: Config) -> Config:
    return reduce(read_section, find_decoder(config)[1], config)


def _find_family(config: Config) -> Family | None:
    """None for a language model on its own."""
    name = config.get("model_type")
    if isinstance(name, str) and (reason := INEXPRESSIBLE.get(name.removesuffix("_text"))):
        raise ValueError(f"no scheme describes a {name} model: {reason}")
    if not isinstance(name, str) or name not in {*TEXT_FAMILIES, *DECODERS, *FAMILIES, *THINKERS}:
        raise ValueError(
            f"model_type must be one of {', '.join(MODEL_TYPES)}; got {name!r}. For a model that is derived "
            "from one of these, name that one: mrope.load(source, family=...)"
        )
    return family_of(name)


def _borrowed[Part: (Decoder, Tower)](
    config: Config, key: str, known: Mapping[str, Part], default: Part
) -> Part:
    name = read_section(config, key).get("model_type")
    if name is None:
        return default
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"the model_type of {key} must be one of {', '.join(known)}; got {name!r}")
    return known[name]


def _rule(family: Family, tower: Tower, config: Config, vision: Config) -> Rule:
    # Only the keys that the class has count: Qwen3-Omni's checkpoints carry others that it never reads.
    own = {key: vision[key] for key in tower.defaults}
    for key, default in family.defaults.items():
        own[key] = config.get(key, config.get(family.old_names.get(key, key), default))
    markers = tuple(own[key] for key in ("video_start_token_id", "video_end_token_id") if key in own)
    fields = {
        "merge_size": read_count(own, "spatial_merge_size"),
        "image_token_id": own["image_token_id"],
        "video_token_id": own.get("video_token_id"),
        "tokens_per_second": own.get("position_id_per_seconds", own.get("tokens_per_second")),
        "temporal_merge_size": own.get("temporal_merge_size", 1),
        "patch_order": tower.patch_order,
        "video_markers": markers or None,
        "audio_token_id": own.get("audio_token_id"),
        "seconds_per_chunk": own.get("seconds_per_chunk"),
        "fractional": family.fractional,
        **family.rule_fields(own),
    }
    return Rule(family.video_time, **fields)


def _tile_rule(tokens: int, config: Config) -> Rule:
    if not tokens or isqrt(tokens) ** 2 != tokens:
        raise ValueError(f"a tile must be a square of tokens; got {tokens} tokens")
    return Rule("timestamps", 1, config["image_token_id"], None, tile_side=isqrt(tokens))


def _vision_spec(tower: Tower, vision: Config) -> Spec:
    rope = read_rope(vision, ("axial", "default"))
    heads_key = "num_attention_heads" if "num_attention_heads" in vision else "num_heads"
    return Spec.axial(read_head_dim(vision, tower.width_key, heads_key), base=rope["rope_theta"])


def rope_by_layer_type(text: Config) -> dict[str, Config | None]:
    """The rotary settings of each type of layer that the model has. None stands for no rotation."""
    given, types = stated_rope(text), text.get("layer_types") or ["full_attention"]
    if not isinstance(types, list | tuple) or not all(isinstance(name, str) for name in types):
        raise ValueError(f"layer_types must be a list of names; got {types!r:.80}")
    if missing := [name for name in types if name not in given]:
        raise ValueError(
            f"rope_parameters must have an entry for each layer type; got none for {missing[0]!r:.80}"
        )
    return {name: None if given[name] is None else read_section(given, name) for name in types}


def _shared_by_layers(decoder: Decoder, text: Config) -> Config:
    """The config with the one set of rotary settings that its rotating layers share."""
    entries = [each for each in rope_by_layer_type(text).values() if each is not None]
    flat = [{**text, "rope_scaling": None, "rope_parameters": each} for each in entries]
    if not all("rope_theta" in stated_rope(each) for each in flat):  # The class has no default.
        raise ValueError("the rope_parameters of each layer type must have a rope_theta; got some without")
    if (count := len({_text_spec(decoder, each) for each in flat})) != 1:
        raise ValueError(f"the layers that rotate must share one rotation; got {count} rotations")
    return flat[0]


def _text_spec(decoder: Decoder, section: Config) -> Spec:
    text = {**decoder.defaults, **section}
    if decoder.slice_key:
        text["head_dim"] = read_count(text, decoder.slice_key)
    unscaled = ("default",) if decoder.allocation == "plain" else _UNSCALED
    rope = read_rope(text, (*unscaled, *SCALINGS) if decoder.scalable else unscaled)
    head_dim = read_head_dim(text, "hidden_size", "num_attention_heads")
    rotary_dim = _rotary_dim(decoder, rope, head_dim)
    table: dict[str, Any] = {"base": rope["rope_theta"], "pairing": decoder.pairing, "rotary_dim": rotary_dim}
    if rope["rope_type"] in SCALINGS:
        table["scaling"] = SCALINGS[rope["rope_type"]](rope, text)
    if decoder.allocation == "plain":
        return Spec.plain(head_dim, **table)

    sections: Any = rope.get("mrope_section", decoder.defaults["mrope_section"])
    pairs = rotary_dim // 2
    if decoder.allocation == "chunked":
        return Spec.chunked(head_dim, sections, **table)
    if decoder.allocation == "space_first":
        return Spec.pattern(head_dim, _space_first(sections, pairs), **table)
    if "mrope_section" not in rope:
        # The class fits its own sections to any width: t takes every pair that h and w leave.
        height, width = min(sections[1], (pairs + 1) // 3), min(sections[2], pairs // 3)
        sections = (pairs - height - width, height, width)
    return Spec.interleaved(head_dim, sections, **table)


def _check_nothing_dropped(decoder: Decoder, outer: Config, text: Config, place: str) -> None:
    """transformers silently drops rotary settings that stand beside the text config and not in it.

    Older releases saved a copy there, which may be stale. So the text config's own base and sections
    prevail, and only a scaling must be the same in both places.
    """
    stray, own = stated_rope(outer), stated_rope(text)
    applied = {**stray, **own}
    if stray.get("rope_type", "default") not in _UNSCALED:
        applied |= {key: value for key, value in stray.items() if key not in _NOT_OF_A_SCALING}
    if applied == own:
        return
    with suppress(ValueError):
        if _text_spec(decoder, {**text, "rope_scaling": applied}) == _text_spec(decoder, text):
            return
    dropped = {key: value for key, value in applied.items() if own.get(key) != value}
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    raise ValueError(
        f"the rotary settings {dropped!r:.200} stand outside {place}, where transformers ignores them; "
        f"move them into {place}.{key}, or remove them"
    )


def _rotary_dim(decoder: Decoder, rope: Config, head_dim: int) -> int:
    share, kind = rope["partial_rotary_factor"], rope["rope_type"]
    if kind == "proportional":  # It spans the head, and leaves the pairs past its share unrotated.
        return head_dim
    if decoder.partial:
        if not 0 < share <= 1:
            raise ValueError(f"partial_rotary_factor must be above 0 and at most 1; got {share:g}")
        return int(head_dim * share)
    # Unscaled, the other families ignore this key; scaled, they cannot run with it.
    if share != 1 and kind in SCALINGS:
        raise ValueError(f"partial_rotary_factor must be 1 under {kind} in this family; got {share:g}")
    return head_dim


def _space_first(sections: object, pairs: int) -> str:
    """h and w alternate, and t follows. These sections are spelled (h, w, t)."""
    counts = [
        check_int("each of mrope_section", n, 0, pairs) for n in check_list("mrope_section", sections, 3, 3)
    ]
    if counts[0] != counts[1] or sum(counts) != pairs:
        raise ValueError(
            f"mrope_section must give h and w, its first two, equally many pairs, and add up; got {counts}: "
            f"{sum(counts)} pairs given, {pairs} needed"
        )
    return "hw" * counts[0] + "t" * counts[2]
