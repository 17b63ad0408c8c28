"""Whether a model can run on a scheme that is not its own."""

from typing import Any

from mrope.positions.rule import Rule
from mrope.schemes import Scheme
from mrope.schemes.spellings import inner_config
from mrope.spec import Spec

# What the processor and the tower fix. A rule can only choose where the tokens go.
_FIXED = (
    "merge_size",
    "temporal_merge_size",
    "patch_order",
    "image_token_id",
    "video_token_id",
    "audio_token_id",
    "video_markers",
    "tile_side",
    "row_ends",
    "image_markers",
    "canvas_markers",
)


def check_fit(scheme: Scheme, stock: Scheme, config: Any) -> None:
    for name in ("vision", "rule"):
        if (getattr(scheme, name) is None) != (getattr(stock, name) is None):
            expected, found = ("None", "one") if getattr(stock, name) is None else ("given", "None")
            raise ValueError(f"scheme.{name} must be {expected} for a {config.model_type} model; got {found}")
    config = inner_config(config)
    text = config.get_text_config()
    _check_spec("text", scheme.text, stock.text, text.num_key_value_heads or text.num_attention_heads)
    if scheme.vision and stock.vision:
        _check_spec("vision", scheme.vision, stock.vision, config.vision_config.num_attention_heads)
        if scheme.vision.axes_read != "hw":
            raise ValueError(f"scheme.vision must read the axes 'hw'; got {scheme.vision.axes_read!r}")
    if scheme.rule and stock.rule:
        _check_rule(scheme.rule, stock.rule)
        if stock.rule.reads_markers and (scheme.rule, scheme.layout) != (stock.rule, None):
            raise ValueError(
                f"the scheme must keep the rule of a {config.model_type} model and have no layout, since "
                "that model's own code places its tokens"
            )


def _check_spec(name: str, spec: Spec, stock: Spec, kv_heads: int) -> None:
    if spec.head_dim != stock.head_dim:
        raise ValueError(f"scheme.{name}.head_dim must be the model's, {stock.head_dim}; got {spec.head_dim}")
    if spec.head_axes and len(spec.head_axes) != kv_heads:
        raise ValueError(
            f"scheme.{name}.head_axes must have a letter for each of the model's {kv_heads} KV heads; "
            f"got {spec.head_axes!r}"
        )


def _check_rule(rule: Rule, stock: Rule) -> None:
    # A processor that writes frames like images can't be read as if it didn't.
    for name in (*_FIXED, "video_time") if stock.places_frames_alone else _FIXED:
        expected, found = getattr(stock, name), getattr(rule, name)
        if found != expected:
            raise ValueError(f"scheme.rule.{name} must be the model's, {expected!r}; got {found!r}")
