"""A config's rope_type and its settings, as one of the scalings of `mrope.spec`."""

import math
from collections.abc import Callable

from mrope.schemes.keys import Config, read_count
from mrope.spec import YaRN
from mrope.spec.numbers import finite

_ORIGINAL = "original_max_position_embeddings"


def _yarn(rope: Config, text: Config) -> YaRN:
    original = _original_length(rope, text)
    if "factor" not in rope:
        raise ValueError(f"YaRN needs a factor; got the keys {list(rope)}")
    factor = _factor_or_ratio(rope, text)
    amplitude = rope.get("attention_factor")
    if amplitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        over, under = (
            1 + 0.1 * finite(name, rope[name], above=0) * math.log(max(factor, 1))
            for name in ("mscale", "mscale_all_dim")
        )
        amplitude = over / under
    betas = {name: rope[name] for name in ("beta_fast", "beta_slow") if rope.get(name)}
    return YaRN(factor, original, truncate=rope.get("truncate", True), amplitude=amplitude, **betas)


def _original_length(rope: Config, text: Config) -> int:
    return read_count({_ORIGINAL: text["max_position_embeddings"], **rope, **text}, _ORIGINAL)


def _factor_or_ratio(rope: Config, text: Config) -> float:
    if rope.get("factor") is None:
        return read_count(text, "max_position_embeddings") / _original_length(rope, text)
    return finite("factor", rope["factor"], above=0)


# Each takes the rotary settings and the language model's config.
SCALINGS: dict[str, Callable[[Config, Config], YaRN]] = {"yarn": _yarn}
