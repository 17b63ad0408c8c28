"""`patch` and `unpatch`: changing all the modules of one transformers model, or none."""

import copy
import warnings
from typing import Any

from torch import nn

from mrope.integrations.hf import checkpoint, overrides, rotary_embedding
from mrope.integrations.hf.overrides import Override
from mrope.integrations.hf.state import Patch, patch_of, sliding_window
from mrope.schemes import Scheme, load
from mrope.schemes.compatibility import check_fit
from mrope.schemes.families import DECODERS, INEXPRESSIBLE, MODEL_TYPES, THINKERS, family_of
from mrope.schemes.releases import require_transformers
from mrope.spec.numbers import check_float


def patch[Model: nn.Module](
    model: Model, scheme: Scheme | str | None = None, *, deduplicate: bool = True, prune_video: float = 0.0
) -> Model:
    """Put this one model on mrope's positions, angles and fused norm and rotation, and return it.

    It may be inside a wrapper such as PEFT's. Its weights and `state_dict` stay as they are. Without `scheme`
    it runs the one that its config describes, and the name of a variant stands for that variant of it.
    Another scheme is written into the config, so that checkpoints hold it. With `deduplicate`, what the rows
    of a batch share is computed once, and a long prefill runs in pieces. `prune_video` drops that share of
    each video's tokens, which changes the results.
    """
    if not isinstance(deduplicate, bool):
        raise ValueError(f"deduplicate must be True or False; got {deduplicate!r:.80}")
    if not 0 <= check_float("prune_video", prune_video) < 1:
        raise ValueError(f"prune_video must be at least 0 and below 1; got {prune_video!r}")
    root = find_root(model)
    from mrope.integrations.hf.plan import find_parts, plan  # It imports transformers.

    _check_family(root)
    current, earlier = load(root.config), vars(root).get("_mrope")
    stock_config = checkpoint.stock_config(root.config)
    original = earlier.original_scheme if earlier else load(stock_config)
    wanted = _choose(scheme, current)
    if earlier and not _is_whole(root):
        if wanted != earlier.scheme or prune_video not in (0, earlier.prune_video):
            raise ValueError(
                "model must be the whole one that was patched for its scheme or pruning to change; got a part"
            )
        return model
    if earlier is None and scheme is None:
        checkpoint.check_parts_agree(root)
    check_fit(wanted, original, root.config)
    parts, paths = find_parts(root, original), {x: path for path, x in model.named_modules(prefix="model")}
    settings = earlier.original_settings if earlier else checkpoint.text_config(stock_config).rope_parameters
    edited = [
        paths[module]
        for module, spec in parts.rotary_modules(original)
        if not isinstance(module, Override) and not rotary_embedding.matches_spec(module, spec)
    ]
    state = Patch(
        scheme=wanted,
        original_scheme=original,
        original_settings=copy.deepcopy(settings),
        config_was_edited=earlier.config_was_edited if earlier else bool(edited),
        model_type=root.config.model_type,
        decoder_name=parts.decoder_name,
        audio_start=getattr(parts.head.config, "audio_start_token_id", None),
        recurrent=bool(parts.recurrent_modules()),
        window=sliding_window(parts.decoder.config),
        deduplicate=deduplicate,
        prune_video=float(prune_video),
    )
    if prune_video:
        _check_prunable(parts.head.config.model_type, state)
    changes = plan(parts, state)
    for module, (mixins, _) in changes.items():
        if not isinstance(module, Override):
            overrides.check_overridable(paths[module], module, mixins)
    if edited and not isinstance(scheme, Scheme):
        raise ValueError(
            f"{edited[0]} must rotate as the model's config says; got other angles, so the config or "
            "inv_freq was edited after loading. Say which scheme to run: "
            "mrope.patch(model, mrope.load(model.config)) takes the config's"
        )

    with overrides.all_or_nothing(paths):
        if wanted != current or (earlier is None and patch_of(root)):
            checkpoint.write_scheme(model, root, wanted, state)
        for module, (mixins, context) in changes.items():
            overrides.override(module, mixins, context)
    return model


def unpatch[Model: nn.Module](model: Model) -> Model:
    """Undo `patch`, its scheme included, and return the model. One that is not patched is left alone."""
    _check_module(model)
    patched = {x: path for path, x in model.named_modules(prefix="model") if isinstance(x, Override)}
    if not patched:
        return model
    for module, path in patched.items():
        overrides.check_restorable(path, module)
    roots = overrides.outermost(model, Override)
    if not all(map(_is_whole, roots)):
        raise ValueError("model must be the whole one that was patched; got a part of it")
    changed = [root for root in roots if root._mrope.scheme != root._mrope.original_scheme]
    if changed:
        warnings.warn(
            "the model goes back to its stock scheme, which is wrong for weights trained on another",
            stacklevel=2,
        )
    with overrides.all_or_nothing(model.modules()):
        for root in changed:
            checkpoint.write_scheme(model, root, root._mrope.original_scheme, root._mrope)
        for module in patched:
            overrides.restore(module)
    return model


def find_root(model: nn.Module) -> Any:
    """The one transformers model that `model` is or wraps."""
    transformers = require_transformers()
    _check_module(model)
    found = overrides.outermost(model, transformers.PreTrainedModel)
    if len(found) != 1:
        raise ValueError(
            f"model must be or wrap one transformers model; got {type(model).__name__} with {len(found)}"
        )
    return found[0]


def _choose(scheme: object, current: Scheme) -> Scheme:
    if scheme is None:
        return current
    if isinstance(scheme, str):
        return current.variant(scheme)
    if not isinstance(scheme, Scheme):
        raise ValueError(
            "scheme must be a Scheme, such as mrope.load returns, or the name of a variant; "
            f"got {type(scheme).__name__}"
        )
    return scheme


def _check_family(root: Any) -> None:
    name = root.config.model_type
    # A bare decoder may be a part of a model whose config is out of reach. `load` explains the inexpressible.
    if name not in {*MODEL_TYPES, *THINKERS, *INEXPRESSIBLE} and not (
        name in DECODERS and root.base_model is not root
    ):
        raise ValueError(
            f"model must be of the type {', '.join(MODEL_TYPES)}; got {name!r} ({type(root).__name__})"
        )


def _check_prunable(model_type: str, state: Patch) -> None:
    family = family_of(model_type)
    if family is None or not family.video:
        raise ValueError(f"prune_video needs a model that takes video; got the type {model_type!r}")
    if (rule := state.scheme.rule) and (rule.row_ends or rule.reads_markers):
        raise ValueError(
            f"prune_video needs frames that are plain grids of tokens; got the type {model_type!r}"
        )
    if state.window:
        raise ValueError("prune_video needs full attention; got a sliding window")


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a transformers model; got {type(model).__name__}")


def _is_whole(root: Any) -> bool:
    """Whether a patched module is the model that `patch` was given, and not a part of that."""
    return checkpoint.Saving in root._mixins and root._mrope.model_type == root.config.model_type
