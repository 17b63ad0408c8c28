"""Which modules of a model get which of our mixins. They are found by the model's structure."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from mrope.integrations.hf import rotary_embedding
from mrope.integrations.hf.attention import TextAttention, VisionAttention
from mrope.integrations.hf.checkpoint import Saving
from mrope.integrations.hf.forward import Decoder, Entrance, RopeIndex
from mrope.integrations.hf.fusion import Fusion
from mrope.integrations.hf.generation import Generation
from mrope.integrations.hf.head import Head
from mrope.integrations.hf.overrides import Mixins, Override, outermost, stock_class
from mrope.integrations.hf.recurrent import Recurrent
from mrope.integrations.hf.rotary_embedding import (
    CountedRotary,
    Rotary,
    TextRotary,
    Tower,
    VisionRotary,
    WindowedTower,
)
from mrope.integrations.hf.state import Patch, TowerSettings, find_decoder, thinker_of
from mrope.integrations.hf.tower import DistinctFrames
from mrope.integrations.hf.wrappers import KeepsGrids, StockGeneration
from mrope.rotary import Rope
from mrope.schemes import Scheme, configs
from mrope.schemes.families import WRAPPERS
from mrope.schemes.spellings import respelled
from mrope.spec import Spec

Change = tuple[nn.Module, type[Override], object]  # A module, a mixin and what that needs.


class Parts(NamedTuple):
    """An Omni model's talker is no part of this, and stays stock."""

    root: Any
    head: Any
    decoder: Any
    decoder_name: str
    joined: Any  # The model that holds the decoder and the tower; None if we place no media.
    towers: list[Any]  # PEFT's `modules_to_save` makes copies.
    places_itself: bool  # Its own code gives the decoder the positions, and only the rotation is ours.
    is_latent: bool

    def table_spec(self, spec: Spec) -> Spec:
        """Latent attention pairs adjacent channels, yet takes cos and sin as for pairs half a head apart."""
        return replace(spec, pairing="half") if self.is_latent else spec

    def rotary_modules(self, scheme: Scheme) -> Iterator[tuple[Any, Spec]]:
        yield self.decoder.rotary_emb, self.table_spec(scheme.text)
        if scheme.vision is not None:
            yield from ((rotary, scheme.vision) for _, rotary in self.tower_rotaries())

    def tower_rotaries(self) -> list[tuple[Any, Any]]:
        return [(tower, rotary) for tower in self.towers for rotary in _rotaries(tower)]

    def recurrent_modules(self) -> list[nn.Module]:
        return _children_named(self.decoder, "linear_attn", "ple")


def find_parts(root: Any, stock: Scheme) -> Parts:
    head = thinker_of(root)
    path, decoder = find_decoder(root)
    owner, _, name = path.rpartition(".")
    places_itself = stock.rule.reads_markers if stock.rule else root.config.model_type in WRAPPERS
    joined = head.get_submodule(owner) if stock.rule and not places_itself else None
    models = [] if joined is None else _models_within(joined)
    towers = [
        model for model in models if model is not decoder and model.config.base_config_key == "vision_config"
    ]
    if stock.vision is not None and not any(map(_rotaries, towers)):
        raise ValueError("model must have a vision tower with a rotary embedding; got none")
    row, _ = configs.find_decoder(respelled(root.config.to_dict()))
    return Parts(root, head, decoder, name, joined, towers, places_itself, row.slice_key is not None)


def plan(parts: Parts, patch: Patch) -> dict[nn.Module, tuple[Mixins, object]]:
    changes: dict[nn.Module, tuple[Mixins, object]] = {}
    for module, mixin, context in (*_plan_entrances(parts, patch), *_plan_rotation(parts, patch)):
        changes[module] = (*changes.get(module, ((), None))[0], mixin), context
    return changes


def _plan_entrances(parts: Parts, patch: Patch) -> Iterator[Change]:
    for model in dict.fromkeys([parts.root, parts.head]):
        yield model, Saving, patch
    if parts.head.can_generate():
        yield parts.head, StockGeneration if parts.places_itself else Generation, patch
    if (wrapper := WRAPPERS.get(patch.model_type)) and wrapper.drops_grids:
        yield parts.root, KeepsGrids, patch
    if parts.head not in (parts.decoder, parts.joined):
        yield parts.head, Head, patch
    yield parts.decoder, Decoder, patch
    if parts.joined is not None:
        yield parts.joined, Entrance, patch
    if parts.joined is not None and not patch.scheme.tile_side:
        yield parts.joined, RopeIndex, patch
        if parts.head is not parts.joined and hasattr(parts.head, "get_rope_index"):
            yield parts.head, RopeIndex, patch
    # A tower that adds the ends of rows gives features that are not in proportion to a frame's pixels.
    if patch.scheme.rule is not None and not patch.scheme.rule.row_ends:
        settings = TowerSettings(patch.scheme, patch.deduplicate)
        yield from ((tower, DistinctFrames, settings) for tower in parts.towers)
    yield from ((module, Recurrent, None) for module in parts.recurrent_modules())


def _plan_rotation(parts: Parts, patch: Patch) -> Iterator[Change]:
    scheme, stock = patch.scheme, patch.original_scheme
    rotary = _rotary(parts.decoder.rotary_emb, scheme.text, stock.text)
    if parts.is_latent:
        rotary = replace(rotary, rope=Rope(parts.table_spec(scheme.text)))
    yield parts.decoder.rotary_emb, TextRotary, rotary
    if stock.tile_side:
        yield parts.decoder.rotary_emb, CountedRotary, rotary
    yield from _plan_attention(_children_named(parts.decoder, "self_attn"), rotary, TextAttention)
    if scheme.vision is None or stock.vision is None:
        return
    settings = TowerSettings(scheme, patch.deduplicate)
    for tower, module in parts.tower_rotaries():
        rotary = _rotary(module, scheme.vision, stock.vision)
        yield module, VisionRotary, rotary
        yield from _plan_attention(_children_named(tower, "attn", "self_attn"), rotary, VisionAttention)
        yield tower, Tower, settings
        if hasattr(tower, "window_size"):
            yield tower, WindowedTower, settings


def _rotary(module: Any, spec: Spec, stock: Spec) -> Rotary:
    if isinstance(module, Override):
        stays_float32 = vars(module)["_mrope"].stays_float32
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


def _rotaries(tower: nn.Module) -> list[Any]:
    return [module for module in tower.modules() if type(module).__name__.endswith("RotaryEmbedding")]


def _models_within(module: nn.Module) -> list[Any]:
    return [model for child in module.children() for model in outermost(child, PreTrainedModel)]


def _children_named(parent: nn.Module, *names: str) -> list[Any]:
    return [module for path, module in parent.named_modules() if path.rpartition(".")[2] in names]
