"""The few places where transformers, PEFT and TRL work past a patched model, and would lose its scheme
or its labels.

Nothing on a model instance can reach them, so these functions of theirs are wrapped once they are imported.
The wrappers leave every model and checkpoint alone that is neither patched nor on another scheme.
"""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any
from weakref import WeakValueDictionary

import torch
import wrapt

from mrope.integrations.hf import checkpoint, head, loading, position_cache
from mrope.integrations.hf.overrides import outermost
from mrope.integrations.hf.patch import patch
from mrope.integrations.hf.state import Patch, patch_of
from mrope.schemes import Scheme, load
from mrope.schemes.releases import require_transformers
from mrope.schemes.stored import read_stored


class _ModelId(str):
    """A checkpoint's name, with the scheme of the model that is asked to be copied from it."""

    scheme: Scheme
    patch: Patch | None


# TRL finds its reference model by the config alone, after it has given the Trainer the model to train.
_models_by_config: WeakValueDictionary[int, Any] = WeakValueDictionary()


def install() -> None:
    wrappers = (
        ("transformers.modeling_utils", "PreTrainedModel.save_pretrained", _save_whole),
        ("transformers.trainer", "Trainer.__init__", _note_model),
        ("transformers.trainer", "Trainer.train", _train),
        ("peft.peft_model", "PeftModel.save_pretrained", _save_adapter),
        ("peft.peft_model", "PeftModel.get_prompt", _place_prefix),
        ("peft.tuners.tuners_utils", "BaseTuner.forward", _show_labels),
        ("trl.trainer.utils", "get_config_model_id", _name_with_scheme),
        ("trl.trainer.utils", "create_model_from_path", _load_on_scheme),
    )
    for module, name, wrapper in wrappers:
        wrapt.register_post_import_hook(partial(_wrap, name, wrapper), module)


def _wrap(path: str, wrapper: Callable[..., Any], module: Any) -> None:
    try:
        owner, name, original = wrapt.resolve_path(module, path)
    except AttributeError:
        warnings.warn(
            f"{module.__name__} has no {path}, so this release can lose the scheme of a patched model",
            stacklevel=2,
        )
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    package = module.__name__.partition(".")[0] + "."
    for each in [loaded for key, loaded in list(sys.modules.items()) if key.startswith(package)]:
        if getattr(each, "__dict__", {}).get(name) is original:  # It was imported there by name.
            setattr(each, name, wrapped)


def _save_whole(save: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint.check_parts_agree(model)
    return save(model, *args, **kwargs)


def _save_adapter(save: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    base = model.get_base_model()
    if not isinstance(base, checkpoint.Saving):
        return _save_whole(save, model, *args, **kwargs)
    with checkpoint.marked_adapters(base, model.peft_config):
        return save(model, *args, **kwargs)


def _place_prefix(get_prompt: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Prefix tuning makes a cache of learned keys, which stand for text at the start."""
    prompt = get_prompt(model, *args, **kwargs)
    if isinstance(model.get_base_model(), checkpoint.Saving) and hasattr(prompt, "layers"):
        ends = torch.arange(position_cache.length_of(prompt), device=model.device) + 1
        tokens = position_cache.text(ends.expand(position_cache.rows_of(prompt), -1))
        position_cache.write(prompt, tokens, None)
    return prompt


def _show_labels(forward: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT calls the model's `forward` itself, which TRL and Liger replace on the instance."""
    return head.run_head(tuner.model, partial(forward, tuner), args, kwargs)


def _note_model(initialize: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    initialize(trainer, *args, **kwargs)
    _models_by_config[id(getattr(trainer.model, "config", None))] = trainer.model


def _train(train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer takes only the weights from a checkpoint, for the model that it was given."""
    for model in outermost(trainer.model, require_transformers().PreTrainedModel):
        checkpoint.check_parts_agree(model)  # Now, and not at the first checkpoint.
    folder = args[0] if args else kwargs.get("resume_from_checkpoint")
    if folder is True:
        folder = sys.modules["transformers.trainer_utils"].get_last_checkpoint(trainer.args.output_dir)
    if folder and os.path.isdir(folder):
        _check_same_scheme(trainer.model, os.fspath(folder))
    return train(trainer, *args, **kwargs)


def _check_same_scheme(model: Any, folder: str) -> None:
    state, adapter = patch_of(model), loading.read_adapter_config(folder, {})
    document = loading.read_config(folder, {}) if adapter is None else adapter
    saved = read_stored(document)
    if saved is None and state is not None and document:
        saved = load(document) if adapter is None else state.original_scheme
    if saved is not None and (state is None or saved != state.scheme):
        differences = "it is not patched" if state is None else "; ".join(saved.differences(state.scheme))
        raise ValueError(
            f"the model must be on the scheme of the checkpoint {folder!r} to resume from it; got another "
            f"({differences}). Patch it as the earlier run did, or get it from "
            "mrope.integrations.from_pretrained"
        )


def _name_with_scheme(get_name: Any, config: Any) -> Any:
    """TRL builds a reference model by loading the checkpoint of this name again."""
    name = _ModelId(get_name(config))
    name.patch = patch_of(_models_by_config.get(id(config)))
    with suppress(ValueError):  # A family that we don't know.
        name.scheme = load(config)
        return name
    return str(name)


def _load_on_scheme(create: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
    document = loading.read_config(model_id, kwargs)
    scheme = saved = read_stored(document)
    if isinstance(model_id, _ModelId):
        with suppress(ValueError):
            scheme = None if saved is None and model_id.scheme == load(document) else model_id.scheme
    if saved is not None:
        kwargs = loading.with_stock_config(loading.find_class(model_id, document), document, kwargs)
    model = create(str(model_id), *args, **kwargs)
    if isinstance(model_id, _ModelId) and model_id.patch is not None:  # It saves the same work as the policy.
        policy = model_id.patch
        return patch(model, scheme, deduplicate=policy.deduplicate, prune_video=policy.prune_video)
    return model if scheme is None else patch(model, scheme)
