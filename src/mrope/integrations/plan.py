"""Which modules of a model get which of our mixins."""

from collections.abc import Iterator
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import Any

from torch import nn

from mrope.integrations.attention import Attention, TextAttention, VisionAttention
from mrope.integrations.collator import describe_placement
from mrope.integrations.conversation import Generation, Multimodal, Placer, RopeIndex
from mrope.integrations.overrides import Mixins
from mrope.integrations.packed import Recurrent, UnrotatedTower
from mrope.integrations.records import AdapterHost
from mrope.integrations.support import Family, Stack
from mrope.integrations.tables import TextRotary, Tower, VisionRotary
from mrope.rotary import Rope
from mrope.schemes import Scheme
from mrope.spec import Spec

Change = tuple[nn.Module, Mixins, object]  # A module, its mixins and what they need.


def plan(root: Any, family: Family, scheme: Scheme, is_stock: bool) -> dict[nn.Module, tuple[Mixins, object]]:
    """Raises if a module that the family should have is missing. An Omni model's talker stays stock."""
    head = getattr(root, "thinker", root)
    changes = {module: (mixins, context) for module, mixins, context in _plan_model(head, family, scheme)}
    for host in () if is_stock else {root, head}:
        mixins, context = changes.get(host, ((), None))
        changes[host] = (*mixins, AdapterHost), context
    return changes


def _plan_model(root: Any, family: Family, scheme: Scheme) -> Iterator[Change]:
    own, stacks = _modeling(family.module), _modeling(family.stacks_from or family.module)
    for decoder in _find(root, stacks, family.decoder.model):
        yield from _plan_decoder(decoder, family.decoder, stacks, scheme.text)
    if family.tower is None or scheme.rule is None:
        return

    for tower in _find(root, stacks, family.tower.model):
        yield from _plan_tower(tower, family.tower, stacks, scheme)
    if family.audio_tower:
        yield from ((tower, (UnrotatedTower,), None) for tower in _find(root, own, family.audio_tower))

    name = next((name for name in family.joined if hasattr(own, name)), family.joined[0])
    joined = _find(root, own, name)
    arguments = tuple(signature(getattr(own, name).forward).parameters)[1:-1]
    audio_start = getattr(root.config, "audio_start_token_id", None)
    placer = Placer(scheme, scheme.rule, arguments, audio_start, describe_placement(scheme))
    for module in dict.fromkeys([*joined, root]):
        applies = {
            Multimodal: module in joined,
            Generation: module is root and root.can_generate(),
            RopeIndex: hasattr(module, "get_rope_index"),
        }
        if mixins := tuple(mixin for mixin in applies if applies[mixin]):
            yield module, mixins, placer


def _plan_decoder(decoder: Any, stack: Stack, modeling: ModuleType, spec: Spec) -> Iterator[Change]:
    shared = _shared(stack, modeling, spec)
    yield decoder.rotary_emb, (TextRotary,), shared.rope
    for layer in decoder.layers:
        if stack.recurrent and hasattr(layer, "linear_attn"):
            yield from ((module, (Recurrent,), None) for module in _find(layer, modeling, stack.recurrent))
        else:
            yield from (
                (module, (TextAttention,), shared) for module in _find(layer, modeling, stack.attention)
            )


def _plan_tower(tower: Any, stack: Stack, modeling: ModuleType, scheme: Scheme) -> Iterator[Change]:
    if scheme.vision is None:
        yield tower, (UnrotatedTower,), None
        return
    shared = _shared(stack, modeling, scheme.vision)
    yield tower, (Tower,), scheme
    encoder = tower if hasattr(tower, "blocks") else tower.vision_model.encoder
    yield getattr(encoder, "rotary_pos_emb", None) or encoder.rotary_emb, (VisionRotary,), shared.rope
    for block in encoder.blocks if encoder is tower else encoder.layers:
        yield from (
            (module, (VisionAttention,), shared) for module in _find(block, modeling, stack.attention)
        )


def _shared(stack: Stack, modeling: ModuleType, spec: Spec) -> Attention:
    # A library may have put a norm of its own under the stock name. That one is called, not fused.
    norm = getattr(modeling, stack.qk_norm) if stack.qk_norm else None
    if norm is not None and norm.forward.__module__ != modeling.__name__:
        norm = object
    return Attention(Rope(spec), modeling.eager_attention_forward, stack, norm)


def _modeling(name: str) -> ModuleType:
    return import_module(f"transformers.models.{name}.modeling_{name}")


def _find(parent: nn.Module, modeling: ModuleType, name: str | None) -> list[Any]:
    kind = getattr(modeling, str(name), ())
    found = [module for module in parent.modules() if isinstance(module, kind)]
    if not found:
        raise ValueError(f"model must have transformers' {name} in its {type(parent).__name__}; got none")
    return found
