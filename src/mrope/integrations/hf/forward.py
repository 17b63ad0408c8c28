"""The forward pass of a patched model: its entrance reads the `Call`, and its decoder acts on it."""

from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from mrope.integrations.hf import pieces, position_cache, pruned_cache
from mrope.integrations.hf.attention import TextAttention, attention_modules, passes_kwargs_on, why_masked
from mrope.integrations.hf.call import Call, Source, read_call
from mrope.integrations.hf.deduplication import deduplicate, restore
from mrope.integrations.hf.inputs import Inputs, cache_in, setting, tokens_in, visual_mask
from mrope.integrations.hf.internals import attention_name
from mrope.integrations.hf.media_positions import Margins
from mrope.integrations.hf.overrides import Override, by_name
from mrope.integrations.hf.pruning import run_pruned
from mrope.integrations.hf.rotary_embedding import as_counts
from mrope.integrations.hf.segments import Segments, find_lengths, no_mask
from mrope.integrations.hf.state import Patch
from mrope.integrations.hf.streaming import StreamingCache
from mrope.rotary import traced


class Entrance(Override):
    """The model that joins the tower to the decoder. Trainers that fuse the loss call it past the head."""

    _mrope: Patch

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs, decoder = by_name(self, args, kwargs), getattr(self, self._mrope.decoder_name)
        call = read_call(self, decoder, inputs)
        if call.deltas is not None:
            self.rope_deltas = call.deltas  # Only for code that reads it; we never do.
        if call.margins is not None:
            _add_margins(inputs, call.margins, decoder)
        inputs.update(position_ids=call.position_ids, positions=call)
        return super().forward(**inputs)  # type: ignore[misc]


class RopeIndex(Override):
    _mrope: Patch
    optional = True

    def get_rope_index(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        given = signature(super().get_rope_index).bind_partial(*args, **kwargs).arguments  # type: ignore[misc]
        scheme = self._mrope.scheme
        assert scheme.rule is not None
        timing = {scheme.rule.timing_key: given.get("second_per_grids")}  # The Omni models' name.
        positions = scheme.positions(timing | given)
        return positions.ids, positions.deltas


class Decoder(Override):
    """The stack of text layers. It is the entrance of a model for text alone."""

    _mrope: Patch

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(self, args, kwargs)
        is_read = isinstance(inputs.get("positions"), Call)
        call: Call = inputs.pop("positions") if is_read else read_call(self, self, inputs)
        inputs["position_ids"] = call.position_ids
        if call.margins is not None:
            _remove_margins(inputs, call.margins)
        if call.segments is not None:
            _keep_samples_apart(self, inputs, call.segments)
        wants_tuple = setting(self, inputs, "return_dict") is False
        cache, stock = cache_in(inputs), super().forward  # type: ignore[misc]
        if isinstance(cache, StreamingCache):
            inputs["position_ids"] = cache.in_stream_time(inputs["position_ids"])
        if call.videos or pruned_cache.kept_in(cache):
            outputs = run_pruned(partial(_run_layers, stock, self), self, inputs, call)
        else:
            outputs = _run_layers(stock, self, inputs, call.source)
        if wants_tuple and not isinstance(outputs, tuple):
            outputs = outputs.to_tuple()
        if call.step_to:
            position_cache.count_step(cache, call.step_to)
        elif call.tokens is not None:
            for output in outputs if isinstance(outputs, tuple) else outputs.values():
                if isinstance(output, Cache):
                    position_cache.write(output, call.tokens, self._mrope.digest)
        return outputs


def _run_layers(stock: Any, decoder: Any, inputs: Inputs, source: Source | None) -> Any:
    try:
        return _run_distinct(stock, decoder, inputs, source)
    except BaseException:
        position_cache.mark_interrupted(cache_in(inputs), len(decoder.layers))
        raise


def _run_distinct(stock: Any, decoder: Any, inputs: Inputs, source: Source | None) -> Any:
    """Compute each distinct token once, and a long prefill in pieces."""
    if source is None:
        return _run_stock(stock, decoder, inputs)
    if not torch.compiler.is_compiling() and pieces.is_long(inputs):
        outputs = pieces.prefill(partial(_run_stock, stock, decoder), decoder, inputs, source)
        if outputs is not None:
            return outputs
    inputs = deduplicate(decoder, inputs, source)
    outputs = _run_stock(stock, decoder, inputs)
    return outputs if inputs.get("segments") is None else restore(outputs, inputs["segments"].rows.places)


def _run_stock(stock: Any, decoder: Any, inputs: Inputs) -> Any:
    if decoder._mrope.scheme.tile_side and inputs["position_ids"] is not None:
        inputs = inputs | {"position_ids": as_counts(inputs["position_ids"])}
    return stock(**inputs)


def _keep_samples_apart(decoder: Any, inputs: Inputs, segments: Segments) -> None:
    position_ids, device = inputs["position_ids"], tokens_in(inputs).device
    # A graph that read the lengths would serve only this batch.
    lengths = () if torch.compiler.is_compiling() and not decoder._mrope.recurrent else segments.lengths
    has_own_mask = inputs.get("attention_mask") is not None  # One that is built for attention.
    obstacle = why_masked(decoder)
    if traced.is_exporting() or setting(decoder, inputs, "output_attentions"):
        obstacle = "the call is exported, or asks for attention weights"
    unmasked = not has_own_mask and obstacle is None
    inputs.update(segments=Segments(lengths, segments.sample_ids, unmasked=unmasked), use_cache=False)
    if decoder._mrope.recurrent and not all(map(passes_kwargs_on, decoder.layers)):
        raise ValueError("packed samples need transformers' own forward in recurrent layers; got another")
    if unmasked:
        inputs["attention_mask"] = no_mask(device)
    if unmasked or has_own_mask:
        return
    is_unknown = any(isinstance(x, TextAttention) and x._mrope.unknown for x in attention_modules(decoder))
    if is_unknown or attention_name(decoder) not in ("sdpa", "eager"):
        inputs.update(segments.varlen(device))
    if position_ids.dim() == 2 and lengths and tuple(find_lengths(position_ids)) != lengths:
        raise ValueError(
            "the positions of packed samples must rise by one within each, and by no other step between "
            f"them, unless attention runs sample by sample; it does not, because {obstacle}"
        )


def _add_margins(inputs: Inputs, margins: Margins, decoder: Any) -> None:
    key = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
    before, after = (margin.clamp(min=0).to(inputs[key].device) for margin in margins)
    if key == "inputs_embeds":
        before, after = decoder.embed_tokens(before), decoder.embed_tokens(after)
    inputs[key] = torch.cat([before, inputs[key], after], dim=1)


def _remove_margins(inputs: Inputs, margins: Margins) -> None:
    width = inputs["inputs_embeds"].shape[1]
    kept = slice(margins.before.shape[1], width - margins.after.shape[1])
    if inputs.get("deepstack_visual_embeds") is not None:
        columns = visual_mask(inputs).nonzero()[:, 1]
        inside = (columns >= kept.start) & (columns < kept.stop)
        inputs["deepstack_visual_embeds"] = [
            x[inside.to(x.device)] for x in inputs["deepstack_visual_embeds"]
        ]
    for key in ("inputs_embeds", "visual_pos_masks", "ple_input_ids"):
        if inputs.get(key) is not None and inputs[key].shape[1] == width:
            inputs[key] = inputs[key][:, kept]
