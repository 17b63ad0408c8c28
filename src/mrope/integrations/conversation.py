"""Our positions in the models that take images: in `forward`, in `generate` and from turn to turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from mrope.integrations import ledger, media, resuming
from mrope.integrations.attention import CACHE_ARGUMENT
from mrope.integrations.overrides import Override
from mrope.integrations.packed import check_uncut
from mrope.integrations.streaming import StreamingCache
from mrope.positions.result import Positions
from mrope.positions.rule import Rule
from mrope.schemes import Scheme

_extend_outside_graphs = torch.compiler.disable(ledger.extend)


class Placed(NamedTuple):
    """The tokens that follow a cache. `end` is the next position where the last token might not tell it."""

    ids: Tensor
    end: Tensor | None
    changes: dict[str, Any]


@dataclass(frozen=True)
class Placer:
    """A scheme, and what it takes to apply it to one model's inputs."""

    scheme: Scheme
    rule: Rule
    arguments: tuple[str, ...]  # Those of the stock `forward`, in order.
    audio_start: int | None
    placement: str

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def place_media(
        self, inputs: Mapping[str, Any], new: int, mask: Tensor | None, start: Tensor | None
    ) -> tuple[Positions, dict[str, Any]]:
        """The positions of the last `new` tokens, and the changes to `inputs` that leave out cached media."""
        types = media.token_types(inputs, self.rule)
        changes = (
            {} if start is None else media.without_cached(inputs, types, new, self.rule, self.audio_start)
        )
        batch = {**inputs, **changes, "mm_token_type_ids": types[:, -new:], "attention_mask": mask}
        return self.scheme.positions(batch | {"input_ids": None, "cu_seq_lens_q": None}, start), changes

    def check_collator(self, placed_by: str) -> None:
        if placed_by != self.placement:
            raise ValueError(
                f"the collator must place tokens as the model does, by {self.placement}; got {placed_by}. "
                "Make it from model.config after mrope.patch"
            )


class Multimodal(Override):
    """The model that joins the tower to the decoder."""

    _mrope: Placer

    def forward(self, *args: Any, **inputs: Any) -> Any:
        for name, value in zip(self._mrope.arguments, args, strict=False):
            inputs[name] = value
        tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        cache: Any = inputs.get(CACHE_ARGUMENT, inputs.get("past_key_values"))
        stock_forward = super().forward  # type: ignore[misc]
        if tokens is None:
            raise ValueError("the model needs input_ids or inputs_embeds; got neither")
        if "placed_by" in inputs:
            self._mrope.check_collator(inputs.pop("placed_by"))
        check_uncut(inputs.get("packed_lengths"), inputs)  # Before the tower trips over its pixels.
        rows, new = tokens.shape[:2]
        if inputs.get(media.EXPERT_TYPES) is not None:  # In 5.17, `generate` leaves the cached ones on.
            inputs[media.EXPERT_TYPES] = inputs[media.EXPERT_TYPES][:, -new:]
        is_placed, end = inputs.get("position_ids") is not None, None
        if is_placed:
            inputs["position_ids"], end = resuming.detach(inputs["position_ids"])
        counts_on = inputs.pop("counts_on", False)
        if is_placed and (counts_on or (cache is not None and _goes_unrecorded(cache, new, inputs))):
            return stock_forward(**inputs)

        cached = 0 if cache is None else _length(cache)
        if isinstance(cache, StreamingCache):
            cache.check_input(rows, inputs.pop("attention_mask", None))
        mask = _mask_of_new(inputs.get("attention_mask"), cached, new)
        if not is_placed:
            inputs["position_ids"], end, _ = _place(self, inputs, tokens, cache, cached, new, mask)
        outputs = stock_forward(**inputs)
        for output in outputs if isinstance(outputs, tuple) else outputs.values():
            if isinstance(output, Cache):
                extend = _extend_outside_graphs if output.is_compileable else ledger.extend
                extend(output, cached, rows, inputs["position_ids"], mask, end)
        return outputs


class RopeIndex(Override):
    _mrope: Placer

    def get_rope_index(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        given = signature(super().get_rope_index).bind_partial(*args, **kwargs).arguments  # type: ignore[misc]
        timing = {self._mrope.rule.timing_key: given.get("second_per_grids")}  # The Omni models' name.
        positions = self._mrope.scheme.positions(timing | given)
        return positions.ids, positions.deltas


class Generation(Override):
    """The model with `generate`, which asks once for the prompt's positions and counts on from the last."""

    def _prepare_position_ids_for_generation(
        self: Any, inputs_tensor: Tensor, model_kwargs: dict[str, Any]
    ) -> Tensor:
        rows, given = inputs_tensor.shape[:2]
        cache = model_kwargs.get(CACHE_ARGUMENT)
        cached = 0 if cache is None else _length(cache)
        mask = model_kwargs.get("attention_mask")
        if isinstance(cache, StreamingCache):
            cache.check_input(rows, mask)
            mask = torch.ones(rows, cached + given, dtype=torch.long, device=inputs_tensor.device)
            model_kwargs["attention_mask"] = mask
        elif mask is None:
            mask = torch.ones(rows, given, dtype=torch.long, device=inputs_tensor.device)
        new = min(given, mask.shape[1] - cached)
        if new < 1:
            raise ValueError(
                f"attention_mask must cover the {cached} cached tokens and at least one more; "
                f"got {mask.shape[1]} columns"
            )

        inputs = {**model_kwargs, "input_ids": inputs_tensor if inputs_tensor.dim() == 2 else None}
        if inputs["input_ids"] is None and model_kwargs["input_ids"].shape[1] == given:
            inputs["input_ids"] = model_kwargs["input_ids"]
        counts = (mask.long().cumsum(1) - 1).masked_fill(mask == 0, 0)
        if cached or media.has_media(inputs):
            joined = self if isinstance(self, Multimodal) else self.model
            ids, end, changes = _place(joined, inputs, inputs_tensor, cache, cached, new, mask[:, -new:])
        else:
            ids, end, changes = counts[:, -new:].expand(3, -1, -1), None, {}
        if cache is not None and cache.is_compileable:  # A compiled prefill would not enter them.
            ledger.extend(cache, cached, rows, ids, mask[:, -new:], end)
        for key, value in changes.items():
            if value is None:
                del model_kwargs[key]
            else:
                model_kwargs[key] = value
        position_ids = counts.to(ids.dtype).repeat(4, 1, 1)
        position_ids[1:, :, -new:] = ids
        return resuming.attach(position_ids, end)

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        model_kwargs = super()._update_model_kwargs_for_generation(*args, **kwargs)  # type: ignore[misc]
        model_kwargs["counts_on"] = True  # The steps after the prompt are text, which needs no ledger entry.
        return model_kwargs


def _place(
    model: Any,
    inputs: Mapping[str, Any],
    tokens: Tensor,
    cache: Any,
    cached: int,
    new: int,
    mask: Tensor | None,
) -> Placed:
    rows, device = tokens.shape[0], tokens.device
    start = ledger.read(cache, cached, rows)[:, -1].to(device) if cached else None
    if media.has_media(inputs):
        positions, changes = model._mrope.place_media(inputs, new, mask, start)
        positions = positions.to(device)
        if start is None:
            model.rope_deltas = positions.deltas  # Only for code that reads it; we never do.
        # Under a model's own layout the last token tells. `next` may lie further, past a long video.
        return Placed(positions.ids, positions.next if model._mrope.scheme.layout else None, changes)
    # Text takes tensor operations alone, so that it compiles whole.
    steps = torch.arange(new, device=device)
    if start is not None:
        steps = start[:, None] + (steps if mask is None else (mask.to(device) != 0).cumsum(1) - 1)
    return Placed(steps.expand(3, rows, new), None, {})


def _goes_unrecorded(cache: Any, new: int, inputs: Mapping[str, Any]) -> bool:
    """Whether a call that brings its own positions must leave the ledger alone.

    On a static cache it may be a CUDA graph, which can neither read a length nor keep a tensor.
    """
    if not isinstance(cache, Cache):  # A paged cache mixes conversations.
        return True
    if not cache.is_compileable or any(inputs.get(medium.pixels) is not None for medium in media.MEDIA):
        return False
    return torch.compiler.is_compiling() or (new == 1 and ledger.exists(cache))


def _length(cache: Any) -> int:
    length = cache.get_seq_length()
    return int(length) if isinstance(length, Tensor) else length


def _mask_of_new(mask: object, cached: int, new: int) -> Tensor | None:
    """The padding mask of the new tokens. Masks that are already built for attention tell us nothing."""
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    if mask.shape[1] < cached + new:
        raise ValueError(
            f"attention_mask must cover the {cached} cached tokens and the {new} new ones; "
            f"got {mask.shape[1]} columns"
        )
    return mask[:, cached : cached + new]
