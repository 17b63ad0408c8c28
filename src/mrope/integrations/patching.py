"""`patch` and `unpatch`: finding the modules of one transformers model, and changing all or none."""

from collections.abc import Iterator
from importlib import import_module
from inspect import signature
from typing import Any, TypeVar

from torch import nn

from mrope.integrations import overrides
from mrope.integrations.overrides import Override
from mrope.integrations.support import FAMILIES, require_transformers
from mrope.integrations.tables import TextRotary, Tower, VisionRotary
from mrope.rotary import Rope
from mrope.schemes import Scheme, load

Model = TypeVar("Model", bound=nn.Module)
Change = tuple[nn.Module, type[Override], object]  # A module, its mixin and what the mixin needs.


def patch(model: Model) -> Model:
    """Put this one model on mrope's positions, table and fused norm and rotation, and return it.

    It is a Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Llama, Qwen2 or Qwen3, bare or inside a wrapper such as PEFT's.
    Its weights, `state_dict` and config stay as they are.
    """
    root = _find_root(model)
    changes = [change for change in _plan(root, load(root.config)) if not isinstance(change[0], Override)]
    names = {module: name for name, module in model.named_modules(prefix="model")}
    for module, mixin, _ in changes:
        overrides.check_overridable(names[module], module, mixin)
    for change in changes:
        overrides.override(*change)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return the model. One that is not patched is left alone."""
    _check_module(model)
    patched = {
        name: module for name, module in model.named_modules(prefix="model") if isinstance(module, Override)
    }
    for name, module in patched.items():
        overrides.check_restorable(name, module)
    for module in patched.values():
        overrides.restore(module)
    return model


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a transformers model; got {type(model).__name__}")


def _find_root(model: nn.Module) -> Any:
    """The one transformers model that `model` is or wraps."""
    kind = require_transformers().PreTrainedModel
    _check_module(model)

    def outermost(module: nn.Module) -> set[Any]:
        return {module} if isinstance(module, kind) else set().union(*map(outermost, module.children()))

    found = outermost(model)
    if len(found) != 1:
        raise ValueError(
            f"model must be or wrap one transformers model; got {type(model).__name__} with {len(found)}"
        )
    root = found.pop()
    if root.config.model_type not in FAMILIES:
        raise ValueError(
            f"model must be of the type {', '.join(FAMILIES)}; got {root.config.model_type!r} "
            f"({type(root).__name__})"
        )
    return root


def _plan(root: Any, scheme: Scheme) -> Iterator[Change]:
    from mrope.integrations.attention import Attention, TextAttention, VisionAttention
    from mrope.integrations.conversation import Generation, Multimodal, Placer

    family = root.config.model_type
    classes = FAMILIES[family]
    stock = import_module(f"transformers.models.{family}.modeling_{family}")

    def find(parent: nn.Module, name: str | None) -> list[Any]:
        kind = getattr(stock, str(name), ())
        found = [module for module in parent.modules() if isinstance(module, kind)]
        if not found:
            raise ValueError(f"model must have transformers' {name} in its {type(parent).__name__}; got none")
        return found

    # A library may have put a norm of its own under the stock name. That one is called, not fused.
    norm = getattr(stock, classes.qk_norm) if classes.qk_norm else None
    if norm is not None and norm.forward.__module__ != stock.__name__:
        norm = object
    text = Attention(Rope(scheme.text), stock.eager_attention_forward, norm)
    for decoder in find(root, classes.decoder):
        yield decoder.rotary_emb, TextRotary, text.rope
        for layer in decoder.layers:
            yield from ((module, TextAttention, text) for module in find(layer, classes.attention))
    if scheme.vision is None or scheme.rule is None:
        return

    vision = Attention(Rope(scheme.vision), stock.eager_attention_forward)
    arguments = tuple(signature(getattr(stock, str(classes.multimodal)).forward).parameters)[1:-1]
    for joined in find(root, classes.multimodal):
        yield joined, Multimodal, Placer(scheme, scheme.rule, arguments)
        tower = joined.visual
        yield tower, Tower, scheme
        yield getattr(tower, "rotary_pos_emb", None) or tower.rotary_emb, VisionRotary, vision.rope
        for block in tower.blocks:
            yield from ((module, VisionAttention, vision) for module in find(block, classes.vision_attention))
    if root.can_generate():
        yield root, Generation, None
