"""Running the decoder without the pruned tokens, and giving its outputs the caller's shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from mrope.integrations.hf import media, position_cache, pruned_cache, video_tokens
from mrope.integrations.hf.call import Call, Source
from mrope.integrations.hf.deduplication import restore
from mrope.integrations.hf.inputs import Inputs, by_axis, cache_in, is_padding_mask, tokens_in, visual_mask
from mrope.integrations.hf.pruned_cache import FILLER
from mrope.integrations.hf.streaming import StreamingCache

Run = Callable[[Inputs, Source | None], Any]
_BY_TOKEN = ("inputs_embeds", "visual_pos_masks", "ple_input_ids", media.EXPERT_TYPES)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_pruned(run: Run, decoder: Any, inputs: Inputs, call: Call) -> Any:
    """For a call that brings video, or that goes on from a pruned one."""
    cache, tokens = cache_in(inputs), tokens_in(inputs)
    (rows, width), cached = tokens.shape[:2], position_cache.length_of(cache)
    earlier, mask = pruned_cache.kept_in(cache), inputs.get("attention_mask")
    _check_call(cache, mask)
    keep = _choose(decoder, inputs, call) if call.videos else None
    if mask is None and (keep is not None or (earlier and earlier.has_filler)):
        mask = torch.ones(rows, cached + width, dtype=torch.bool, device=tokens.device)
    if mask is not None:
        mask = mask[:, : cached + width]
        mask = earlier.select(mask) if earlier else mask
    inputs = inputs | {"attention_mask": mask, "position_ids": _three_axes(inputs, cached)}
    if keep is None:
        with pruned_cache.as_stored(cache):
            return run(inputs, call.source)

    assert mask is not None
    keep &= mask[:, -width:].to(keep.device).cumsum(1) > 0  # Padding on the left goes too.
    keep[:, -1] = True
    counts = keep.sum(1, keepdim=True)
    slots = int(counts.max())
    # Each row's kept tokens end at the right. Before them stand some that it does not keep, masked.
    chosen = keep.int().argsort(dim=1, stable=True)[:, -slots:]
    is_filler = ~keep.gather(1, chosen)
    if cached and decoder._mrope.recurrent and is_filler.any():
        raise ValueError(
            "with prune_video, the rows of a later turn must keep equally many tokens, since recurrent "
            "layers can't skip any. Give each conversation a cache of its own"
        )
    source = call.source
    if source is not None and source.input_ids is not None:
        source = source._replace(input_ids=_select(source.input_ids, chosen))
    with pruned_cache.as_stored(cache):
        outputs = run(_select_inputs(inputs, chosen, is_filler), source)
    if (cache := cache_in(outputs)) is not None:
        before = earlier.up_to(cached) if earlier else torch.arange(cached).expand(rows, -1)
        columns = torch.cat(
            [before.to(chosen.device), (chosen + cached).masked_fill(is_filler, FILLER)], dim=1
        )
        pruned_cache.write(cache, columns, cached + width)
    row_ends = slots * torch.arange(1, rows + 1, device=keep.device)[:, None]
    return restore(outputs, row_ends - counts + (keep.cumsum(1) - 1).clamp(min=0))


def _check_call(cache: Any, mask: Any) -> None:
    if cache is not None and (not isinstance(cache, DynamicCache) or any(cache.is_sliding)):
        raise ValueError(f"prune_video needs a DynamicCache without a window; got a {type(cache).__name__}")
    if mask is not None and not is_padding_mask(mask):
        raise ValueError("prune_video needs an attention_mask of shape [batch, tokens]; got a built one")


@torch.no_grad()
def _choose(decoder: Any, inputs: Inputs, call: Call) -> Tensor | None:
    """Which tokens stay, or None if all do."""
    embeds, cache = inputs["inputs_embeds"], cache_in(inputs)
    is_frame = isinstance(cache, StreamingCache) and cache.has_frames
    choose = cache.history.least_changed if is_frame else video_tokens.least_changed
    features, share = embeds.flatten(0, 1), decoder._mrope.prune_video
    dropped = torch.cat([choose(features, video, share) for video in call.videos])
    keep = features.new_ones(len(features), dtype=torch.bool).index_fill_(0, dropped, False)
    return keep.view(embeds.shape[:2]) if len(dropped) else None


def _three_axes(inputs: Inputs, cached: int) -> Tensor:
    """transformers takes a jump in any other form of ids for the start of a packed sample."""
    tokens, ids = tokens_in(inputs), inputs["position_ids"]
    if ids is None:
        ids = torch.arange(cached, cached + tokens.shape[1], device=tokens.device)[None]
    return by_axis(ids).expand(3, len(tokens), -1)


def _select_inputs(inputs: Inputs, chosen: Tensor, is_filler: Tensor) -> Inputs:
    selected: Inputs = {key: _select(inputs[key], chosen) for key in _BY_TOKEN if inputs.get(key) is not None}
    mask, width = inputs["attention_mask"], inputs["inputs_embeds"].shape[1]
    new_mask = _select(mask[:, -width:], chosen).masked_fill(is_filler.to(mask.device), 0)
    selected["attention_mask"] = torch.cat([mask[:, :-width], new_mask], dim=1)
    selected["position_ids"] = _select(inputs["position_ids"].movedim(0, -1), chosen).movedim(-1, 0)
    if inputs.get("deepstack_visual_embeds") is not None:
        is_visual = visual_mask(inputs)
        slots = _select(is_visual.flatten().cumsum(0).view_as(is_visual) - 1, chosen)
        slots = slots[_select(is_visual, chosen)]
        selected["deepstack_visual_embeds"] = [
            x[slots.to(x.device)] for x in inputs["deepstack_visual_embeds"]
        ]
    return inputs | selected | {"return_dict": True}


def _select(x: Tensor, chosen: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], chosen.to(x.device)]
