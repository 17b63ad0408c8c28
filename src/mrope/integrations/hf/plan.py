"""Which modules of a model get which of our mixins. They are found by the model's structure."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from mrope.integrations.hf import rotary_embedding
from mrope.integrations.hf.attention import TextAttention, VisionAttention
from mrope.integrations.hf.checkpoint import Saving
from mrope.integrations.hf.forward import Decoder, Entrance, RopeIndex
from mrope.integrations.hf.fusion import Fusion, transformers_own
from mrope.integrations.hf.generation import Generation
from mrope.integrations.hf.overrides import Mixins, Override, stock_class
from mrope.integrations.hf.rotary_embedding import Rotary, TextRotary, Tower, VisionRotary, WindowedTower
from mrope.integrations.hf.segments import Recurrent
from mrope.integrations.hf.state import Patch
from mrope.rotary import Rope
from mrope.schemes import Scheme
from mrope.spec import Spec

Change = tuple[nn.Module, type[Override], object]  # A module, a mixin and what that needs.


class Parts(NamedTuple):
    """An Omni model's talker is no part of this, and stays stock."""

    root: Any
    head: Any
    decoder: Any
    decoder_name: str
    joined: Any  # The model that holds the decoder and the tower. It and the rest are None for text alone.
    tower: Any
    tower_rotary: Any

    def rotary_modules(self, scheme: Scheme) -> Iterator[tuple[Any, Spec]]:
        yield self.decoder.rotary_emb, scheme.text
        if scheme.vision is not None:
            yield self.tower_rotary, scheme.vision

    def recurrent_modules(self) -> list[nn.Module]:
        return _children_named(self.decoder, "linear_attn", "ple")


def find_parts(root: Any, stock: Scheme) -> Parts:
    head = getattr(root, "thinker", root)
    found = [(path, x) for path, x in head.named_modules() if {"layers", "rotary_emb"} <= _child_names(x)]
    decoders = [(path, module) for path, module in found if "embed_tokens" in _child_names(module)]
    if len(decoders) != 1:
        raise ValueError(
            "model must have one decoder with embed_tokens, layers and rotary_emb; "
            f"got {len(decoders)} in its {type(head).__name__}"
        )
    (owner, _, name), decoder = decoders[0][0].rpartition("."), decoders[0][1]
    joined = head.get_submodule(owner) if stock.rule else None
    if stock.vision is None:
        return Parts(root, head, decoder, name, joined, None, None)
    towers = [
        (child, module)
        for child in head.get_submodule(owner).children()
        for module in child.modules()
        if child is not decoder and type(module).__name__.endswith("RotaryEmbedding")
    ]
    if len(towers) != 1:
        raise ValueError(f"model must have one vision tower with a rotary embedding; got {len(towers)}")
    return Parts(root, head, decoder, name, joined, *towers[0])


def plan(parts: Parts, patch: Patch) -> dict[nn.Module, tuple[Mixins, object]]:
    changes: dict[nn.Module, tuple[Mixins, object]] = {}
    for module, mixin, context in (*_plan_entrances(parts, patch), *_plan_rotation(parts, patch)):
        changes[module] = (*changes.get(module, ((), None))[0], mixin), context
    return changes


def _plan_entrances(parts: Parts, patch: Patch) -> Iterator[Change]:
    for model in dict.fromkeys([parts.root, parts.head]):
        yield model, Saving, patch
    if parts.head.can_generate():
        yield parts.head, Generation, patch
    yield parts.decoder, Decoder, patch
    if parts.joined is not None:
        yield parts.joined, Entrance, patch
        yield parts.joined, RopeIndex, patch
        if parts.head is not parts.joined and hasattr(parts.head, "get_rope_index"):
            yield parts.head, RopeIndex, patch
    yield from ((module, Recurrent, None) for module in parts.recurrent_modules())


def _plan_rotation(parts: Parts, patch: Patch) -> Iterator[Change]:
    scheme, stock = patch.scheme, patch.original_scheme
    rotary = _rotary(parts.decoder.rotary_emb, scheme.text, stock.text)
    yield parts.decoder.rotary_emb, TextRotary, rotary
    yield from _plan_attention(_children_named(parts.decoder, "self_attn"), rotary, TextAttention)
    if scheme.vision is None or stock.vision is None:
        return
    rotary = _rotary(parts.tower_rotary, scheme.vision, stock.vision)
    yield parts.tower_rotary, VisionRotary, rotary
    yield from _plan_attention(_children_named(parts.tower, "attn", "self_attn"), rotary, VisionAttention)
    yield parts.tower, Tower, scheme
    if hasattr(parts.tower, "window_size"):
        yield parts.tower, WindowedTower, scheme


def _rotary(module: Any, spec: Spec, stock: Spec) -> Rotary:
    if isinstance(module, Override):
        stays_float32 = vars(module)["_mrope"].stays_float32
    elif transformers_own(type(module).forward) is not type(module).forward:
        raise ValueError(
            f"{type(module).__name__}.forward must be transformers' own, since ours takes its place"
        )
    else:
        stays_float32 = rotary_embedding.run_stock(module, stock, torch.bfloat16)[1].dtype == torch.float32
    return Rotary(Rope(spec), stays_float32, not rotary_embedding.fits_stock_attention(spec, stock))


def _plan_attention(modules: list[Any], rotary: Rotary, mixin: type[Override]) -> Iterator[Change]:
    fusions: dict[type, Fusion] = {}
    for module in modules:
        stock = stock_class(module)
        if stock not in fusions:
            fusions[stock] = Fusion(
                rotary, stock, type(getattr(module, "q_norm", None)), mixin is VisionAttention
            )
        if rotary.table_only and (obstacle := fusions[stock].why_not(module)):
            raise ValueError(
                "the scheme must keep the model's pairing and rotary width, and give no heads to an axis, "
                f"since mrope's attention can't stand in for {stock.__name__}: {obstacle}"
            )
        yield module, mixin, fusions[stock]


def _child_names(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_children()}


def _children_named(parent: nn.Module, *names: str) -> list[Any]:
    return [module for path, module in parent.named_modules() if path.rpartition(".")[2] in names]
