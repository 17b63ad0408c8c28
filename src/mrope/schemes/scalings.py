"""A config's rope_type and its settings, as one of the scalings of `mrope.spec`."""

import math
from collections.abc import Callable
from typing import Any

from mrope.schemes.keys import Config, read_count
from mrope.spec import Dynamic, Linear, Llama3, LongRoPE, Proportional, Scaling, YaRN
from mrope.spec.numbers import check_float

_ORIGINAL = "original_max_position_embeddings"


def _linear(rope: Config, text: Config) -> Linear:
    return Linear(_required(rope, "factor"))


def _dynamic(rope: Config, text: Config) -> Dynamic:
    # Unlike the others, it ignores the original length that a config may state.
    return Dynamic(_required(rope, "factor"), read_count(text, "max_position_embeddings"))


def _yarn(rope: Config, text: Config) -> YaRN:
    _required(rope, "factor")
    factor = _factor_or_ratio(rope, text)
    amplitude = rope.get("attention_factor")
    if amplitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        over, under = (
            1 + 0.1 * check_float(name, rope[name], above=0) * math.log(max(factor, 1))
            for name in ("mscale", "mscale_all_dim")
        )
        amplitude = over / under
    betas = {name: rope[name] for name in ("beta_fast", "beta_slow") if rope.get(name)}
    original = _original_length(rope, text)
    return YaRN(factor, original, truncate=rope.get("truncate", True), amplitude=amplitude, **betas)


def _longrope(rope: Config, text: Config) -> LongRoPE:
    original, amplitude = _original_length(rope, text), rope.get("attention_factor")
    if amplitude is None:
        growth = math.log(max(_factor_or_ratio(rope, text), 1))
        amplitude = math.sqrt(1 + growth / math.log(check_float(_ORIGINAL, original, above=1)))
    return LongRoPE(_required(rope, "short_factor"), _required(rope, "long_factor"), original, amplitude)


def _llama3(rope: Config, text: Config) -> Llama3:
    low, high = _required(rope, "low_freq_factor"), _required(rope, "high_freq_factor")
    return Llama3(_required(rope, "factor"), _original_length(rope, text), low, high)


def _proportional(rope: Config, text: Config) -> Proportional:
    return Proportional(rope["partial_rotary_factor"], rope.get("factor", 1))


def _required(rope: Config, key: str) -> Any:
    if key not in rope:
        raise ValueError(f"{rope['rope_type']} scaling needs a {key}; got the keys {list(rope)}")
    return rope[key]


def _original_length(rope: Config, text: Config) -> int:
    return read_count({_ORIGINAL: text["max_position_embeddings"], **rope, **text}, _ORIGINAL)


def _factor_or_ratio(rope: Config, text: Config) -> float:
    if rope.get("factor") is None:
        return read_count(text, "max_position_embeddings") / _original_length(rope, text)
    return check_float("factor", rope["factor"], above=0)


# Each takes the rotary settings and the language model's config.
SCALINGS: dict[str, Callable[[Config, Config], Scaling]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}


def write_scaling(scaling: Scaling | None) -> dict[str, Any]:
    """The rotary settings that stand for a scaling. `Dynamic` has its length elsewhere in a config."""
    settings: dict[str, Any]
    match scaling:
        case None:
            return {"rope_type": "default"}
        case Linear():
            settings = {"rope_type": "linear"}
        case Dynamic():
            settings = {"rope_type": "dynamic"}
        case Proportional():
            settings = {"rope_type": "proportional", "partial_rotary_factor": float(scaling.share)}
        case Llama3():
            settings = {
                "rope_type": "llama3",
                _ORIGINAL: int(scaling.original_length),
                "low_freq_factor": float(scaling.low_turns),
                "high_freq_factor": float(scaling.high_turns),
            }
        case YaRN():
            settings = {"rope_type": "yarn", _ORIGINAL: int(scaling.original_length)}
            for name in ("beta_fast", "beta_slow"):
                if getattr(scaling, name) != getattr(YaRN, name):
                    settings[name] = float(getattr(scaling, name))
            if not scaling.truncate:
                settings["truncate"] = False
            if scaling.amplitude is not None:
                settings["attention_factor"] = float(scaling.amplitude)
        case LongRoPE():
            return {
                "rope_type": "longrope",
                _ORIGINAL: int(scaling.original_length),
                "short_factor": list(scaling.short_factors),
                "long_factor": list(scaling.long_factors),
                "attention_factor": float(scaling.amplitude),
                "factor": 1.0,  # transformers asks for one, and ignores it beside an attention_factor.
            }
    return {**settings, "factor": float(scaling.factor)}
