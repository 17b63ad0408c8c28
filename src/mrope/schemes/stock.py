"""The inverse of `load`: the settings with which stock transformers runs a scheme."""

from collections.abc import Sequence
from typing import Any

from mrope.schemes.configs import find_decoder, read_config, rope_by_layer_type, text_section
from mrope.schemes.families import Decoder
from mrope.schemes.keys import Config, read_section, stated_rope
from mrope.schemes.scalings import write_scaling
from mrope.schemes.scheme import Scheme
from mrope.schemes.spellings import respelled
from mrope.schemes.variants import sections_of
from mrope.spec import Spec
from mrope.spec.origin import find_origin


def stock_settings(scheme: Scheme, config: Config) -> dict[str, Any] | None:
    """The `rope_parameters` of the text config with which `config` gives exactly `scheme`, or None.

    They take the place of its own `rope_parameters` and `rope_scaling`. No other setting changes,
    so a scheme with a layout, another rule or another tower has none.
    """
    config = respelled(config)
    decoder, path = find_decoder(config)
    if (found := find_origin(scheme.text)) is None:
        return None
    origin, _ = found
    settings = {
        "rope_theta": origin.base,
        **_allocation_settings(decoder, scheme.text),
        **write_scaling(origin.scaling),
    }
    text = text_section(config)
    if decoder.slice_key and stated_rope(text).get("mscale_all_dim"):
        return None  # Latent attention scales its scores by that key, and these settings would lose it.
    if decoder.by_layer_type:
        settings = {
            name: None if own is None else {**settings} for name, own in rope_by_layer_type(text).items()
        }
    try:
        return settings if read_config(_with_settings(config, path, settings)) == scheme else None
    except ValueError:  # The family refuses these sections or this scaling.
        return None


def _allocation_settings(decoder: Decoder, spec: Spec) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if decoder.partial:
        settings["partial_rotary_factor"] = spec.rotary_dim / spec.head_dim
    if decoder.allocation != "plain":
        time, height, width = sections_of(spec, decoder.allocation)
        space_first = decoder.allocation == "space_first"
        settings["mrope_section"] = [height, width, time] if space_first else [time, height, width]
    if decoder.allocation == "interleaved":
        settings["mrope_interleaved"] = True  # transformers ignores it, but servers read it.
    return settings


def _with_settings(config: Config, path: Sequence[str], settings: Config) -> Config:
    if not path:
        return {**config, "rope_scaling": None, "rope_parameters": settings}
    return {**config, path[0]: _with_settings(read_section(config, path[0]), path[1:], settings)}
