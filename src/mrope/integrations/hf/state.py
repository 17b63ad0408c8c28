"""What a patched model knows about its patch."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from mrope.schemes import Scheme


@dataclass
class Log:
    latest_call: str | None = None  # What deduplication did with it, for `describe`.


@dataclass(frozen=True)
class Patch:
    """It is derived from the model's config, which is the scheme's home, and replaced on each `patch`."""

    scheme: Scheme
    original_scheme: Scheme  # The one that `unpatch` goes back to, and the settings that give it.
    original_settings: dict[str, Any]
    config_was_edited: bool  # After loading, so the checkpoint of the weights has another scheme.
    model_type: str  # Of the outermost model that was patched.
    decoder_name: str  # The decoder's attribute in the model that joins it to the tower.
    audio_start: int | None
    recurrent: bool  # Some layers carry a state from token to token, so no mask can hide a token from them.
    window: int | None  # Of the layers with sliding attention.
    deduplicate: bool
    prune_video: float
    log: Log = field(default_factory=Log, compare=False)
    has_grids: bool = field(init=False)  # Images and video take other positions than text would.
    digest: str = field(init=False)  # Caches carry it, so that keys of two schemes are never mixed.
    placement: str = field(init=False)  # The same for the batches of a collator.

    def __post_init__(self) -> None:
        vars(self)["has_grids"] = self.scheme.rule is not None and self.scheme.axes == 3
        vars(self)["placement"] = describe_placement(self.scheme)
        document = self.scheme.to_dict() | {"origin": None}  # Equal schemes may differ in that.
        vars(self)["digest"] = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class TowerSettings:
    scheme: Scheme
    deduplicate: bool
    remembered: dict[Any, Any] | None = None  # The features of frames from earlier calls.


def describe_placement(scheme: Scheme) -> str:
    own = "its own layout" if scheme.axes == 3 else "counting"
    return f"{scheme.layout or own} under {scheme.rule}"


def sliding_window(config: Any, layer: int | None = None) -> int | None:
    """That of the mask which transformers builds for this layer, or for any. Qwen3-MoE has no layer types."""
    if kinds := getattr(config, "layer_types", None):
        is_sliding = "sliding_attention" in (kinds if layer is None else [kinds[layer]])
    else:
        is_sliding = config.model_type == "qwen3_moe"
    return config.sliding_window if is_sliding else None


def thinker_of(model: Any) -> Any:
    """The part of an Omni model that reads and writes text. Any other model is its own."""
    return getattr(model, "thinker", model)


def find_decoder(model: Any) -> tuple[str, Any]:
    """The stack of text layers, and its path in `thinker_of(model)`."""
    head = thinker_of(model)
    parts = {"embed_tokens", "layers", "rotary_emb"}
    found = [(path, x) for path, x in head.named_modules() if parts <= dict(x.named_children()).keys()]
    if len(found) != 1:
        raise ValueError(
            "model must have one decoder with embed_tokens, layers and rotary_emb; "
            f"got {len(found)} in its {type(head).__name__}"
        )
    return found[0]


def patch_of(model: object) -> Patch | None:
    """The patch of `model` or of the model that it wraps."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    contexts = (vars(module).get("_mrope") for module in modules)
    return next((context for context in contexts if isinstance(context, Patch)), None)
