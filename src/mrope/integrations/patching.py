"""`patch` and `unpatch`: changing all the modules of one transformers model, or none."""

import warnings
from typing import Any, TypeVar

from torch import nn

from mrope.integrations import overrides
from mrope.integrations.fitting import check_fit
from mrope.integrations.overrides import Override
from mrope.integrations.support import family_of
from mrope.schemes import Scheme, load
from mrope.schemes.releases import require_transformers

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, scheme: Scheme | None = None) -> Model:
    """Put this one model on mrope's positions, table and fused norm and rotation, and return it.

    It may be inside a wrapper such as PEFT's. Its weights and `state_dict` stay as they are. Without `scheme`
    it keeps the one that it has. With another than its stock one, it gets a config of its own that holds the
    scheme, and only `mrope.integrations.from_pretrained` loads its checkpoints.
    """
    root = _find_root(model)
    from mrope.integrations import records
    from mrope.integrations.plan import plan

    family, stock = family_of(root), records.stock_scheme(root.config)
    if scheme is None:
        scheme = load(root.config)
    elif not isinstance(scheme, Scheme):
        raise ValueError(f"scheme must be a Scheme, such as mrope.load returns; got {type(scheme).__name__}")
    is_stock = scheme == stock
    if not is_stock:
        check_fit(scheme, stock, root.config)
    changes = plan(root, family, scheme, is_stock)
    names = {module: name for name, module in model.named_modules(prefix="model")}
    for module, (mixins, _) in changes.items():
        if not isinstance(module, Override):
            overrides.check_overridable(names[module], module, mixins)

    is_recorded = scheme == load(root.config) and isinstance(root, records.AdapterHost)
    if not is_recorded and (not is_stock or records.has_record(root.config)):
        records.check_whole(root)
        _restore(model)
        records.record(model, root, None if is_stock else scheme)
    for module, change in changes.items():
        if not isinstance(module, Override):
            overrides.override(module, *change)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, its scheme included, and return the model. One that is not patched is left alone."""
    _check_module(model)
    if not any(isinstance(module, Override) for module in model.modules()):
        return model
    from mrope.integrations import records

    roots = [root for root in _outermost(model) if records.has_record(root.config)]
    for root in roots:
        records.check_whole(root)
    if roots:
        warnings.warn(
            "the model goes back to its stock scheme, which is wrong for weights trained on another",
            stacklevel=2,
        )
    _restore(model)
    for root in roots:
        records.record(model, root, None)
    return model


def _restore(model: nn.Module) -> None:
    patched = {
        name: module for name, module in model.named_modules(prefix="model") if isinstance(module, Override)
    }
    for name, module in patched.items():
        overrides.check_restorable(name, module)
    for module in patched.values():
        overrides.restore(module)


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a transformers model; got {type(model).__name__}")


def _outermost(module: nn.Module) -> set[Any]:
    if isinstance(module, require_transformers().PreTrainedModel):
        return {module}
    return set().union(*map(_outermost, module.children()))


def _find_root(model: nn.Module) -> Any:
    """The one transformers model that `model` is or wraps."""
    require_transformers()
    _check_module(model)
    found = _outermost(model)
    if len(found) != 1:
        raise ValueError(
            f"model must be or wrap one transformers model; got {type(model).__name__} with {len(found)}"
        )
    return found.pop()
