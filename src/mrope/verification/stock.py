"""The installed transformers' rotation and position rule for a config, as plain functions.

No model is built, so this takes no memory, and nothing that a config names is fetched or run.
"""

import copy
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from types import ModuleType
from typing import Any

from torch import Tensor

from mrope.analysis.formatting import format_error
from mrope.schemes.releases import require_transformers
from mrope.schemes.sources import Checkpoint
from mrope.schemes.stored import read_stored
from mrope.verification.markers import find_markers

MAX_NESTING, MAX_COUNT = 32, 2**16
_INSTEAD = "give a function or a probe to check"


class Stock:
    def __init__(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.config:
            raise ValueError(f"this model has no class in transformers; {_INSTEAD}")
        if read_stored(checkpoint.config) is not None:
            raise ValueError(f"transformers cannot run this checkpoint's own scheme; {_INSTEAD}")
        transformers = require_transformers()
        self.name = f"transformers {transformers.__version__}"
        _check_size(checkpoint.config)
        settings = copy.deepcopy(dict(checkpoint.config))
        model_type = settings["model_type"]
        if model_type not in transformers.CONFIG_MAPPING:
            raise ValueError(f"{self.name} has no model_type {model_type!r}; {_INSTEAD}")
        try:
            config = transformers.CONFIG_MAPPING[model_type](**settings)
        except Exception as error:  # Its validation errors share no base class.
            raise ValueError(f"{self.name} refuses this config ({format_error(error)})") from error
        self.config = getattr(config, "thinker_config", config)
        if (rule := checkpoint.scheme.rule) and rule.audio_token_id is not None:
            # The Omni models find media by the marker before them, which their configs may leave undefined.
            self.config.vision_start_token_id = find_markers(rule, checkpoint.config).image_start

    def rotate_text(self, x: Tensor, ids: Tensor) -> Tensor:
        config = self.config.get_text_config()
        modeling = _modeling(config)
        rotary = _rotary_class(modeling, vision=False)(config).to(x.device)
        multimodal = hasattr(rotary, "mrope_section")
        # Where layer types have settings of their own, `load` has seen that those which rotate agree.
        layer_type = list(rotary.rope_type)[:1] if isinstance(rotary.rope_type, dict) else []
        x = x.transpose(1, 2)
        tables = rotary(x, ids if multimodal else ids[0], *layer_type)
        if hasattr(modeling, "apply_rotary_pos_emb"):
            rotated: Tensor = modeling.apply_rotary_pos_emb(x, x, *tables)[0]
        else:  # Latent attention writes each pair's two channels half a slice apart, in q and k alike.
            halves = modeling.apply_rotary_pos_emb_interleave(x, x, *tables)[0]
            rotated = halves.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
        return rotated.transpose(1, 2)

    def rotate_vision(self, x: Tensor, ids: Tensor) -> Tensor:
        modeling = _modeling(self.config.vision_config)
        rotary = _rotary_class(modeling, vision=True)(self.config.vision_config).to(x.device)
        rotated: Tensor = modeling.apply_rotary_pos_emb_vision(x[0], x[0], *rotary(x, ids[1:, 0].T))[0]
        return rotated[None]

    def place(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        model_class = next(
            kind for kind in _classes(_modeling(self.config)) if "get_rope_index" in vars(kind)
        )
        model, config = object.__new__(model_class), self.config
        vars(model).update(
            config=config, spatial_merge_size=getattr(config.vision_config, "spatial_merge_size", None)
        )
        given = {**batch, "second_per_grids": batch.get("video_second_per_grid")}
        parameters = signature(model.get_rope_index).parameters
        ids, deltas = model.get_rope_index(**{key: given[key] for key in given if key in parameters})
        return ids, deltas


def _check_size(value: object, key: str = "", depth: int = 0) -> None:
    """transformers copies a config by recursion, and makes a list entry for each layer and each label."""
    if depth > MAX_NESTING:
        raise ValueError(f"the config is nested too deeply for transformers: over {MAX_NESTING} levels")
    if key.endswith(("num_labels", "layers", "depth")) and isinstance(value, int) and value > MAX_COUNT:
        raise ValueError(f"the config's {key!r:.80} may be at most {MAX_COUNT:,}; got {value:,}")
    if isinstance(value, Mapping | list):
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            _check_size(inner, str(name), depth + 1)


def _modeling(config: object) -> ModuleType:
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    # Some types have a config class of their own, and another's model class.
    return import_module(
        name if find_spec(name) else require_transformers().MODEL_MAPPING[type(config)].__module__
    )


def _classes(modeling: ModuleType) -> list[Any]:
    """The module's own classes, in the order of their definition."""
    kinds = (value for value in vars(modeling).values() if isinstance(value, type))
    return [kind for kind in kinds if kind.__module__ == modeling.__name__]


def _rotary_class(modeling: ModuleType, vision: bool) -> Any:
    """The first one, as those of an Omni model's speech output come after its thinker's."""
    rotaries = (kind for kind in _classes(modeling) if kind.__name__.endswith("RotaryEmbedding"))
    return next(kind for kind in rotaries if ("Vision" in kind.__name__) == vision)
