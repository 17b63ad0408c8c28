"""Running the decoder on one row of a batch's distinct tokens, and giving its outputs the caller's shapes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.utils.generic import is_flash_attention_requested
from transformers.utils.import_utils import is_tracing

from mrope.integrations.hf import media, obstacles
from mrope.integrations.hf.call import Source
from mrope.integrations.hf.inputs import Inputs, cache_in, keeps_cache, needs_gradient, tokens_in, visual_mask
from mrope.integrations.hf.prefixes import Distinct, find_distinct
from mrope.integrations.hf.segments import Rows, Segments, Shared, no_mask
from mrope.positions.arrays import Array
from mrope.rotary import internals

# Gathering tokens and calling attention for each segment must cost less than it saves.
_LEAST_SHARE_SAVED = 0.1
# Without FlashAttention, a GPU waits for each segment's launch about as long as it computes so many tokens.
GPU_TOKENS_PER_SEGMENT = 256
_LONG_ROW = 2048  # From here on, the mask that one pad token brings costs more than the gathering.
_COMPARED_AT_ONCE = 1024


class Batch(NamedTuple):
    """The decoder's inputs by token, with the rows laid end to end."""

    embeds: Tensor
    position_ids: Tensor  # `[axes, tokens]`
    input_ids: Tensor | None
    expert_types: Tensor | None
    deepstack: list[Tensor]  # Features that are added in later layers, for the visual tokens alone.
    slots: Tensor | None  # Each token's row in those, or -1.


@torch.compiler.disable  # type: ignore[untyped-decorator]
def deduplicate(decoder: Any, inputs: Inputs, source: Source) -> Inputs:
    """The inputs for one row of distinct tokens, with its `segments`, or else those for the whole batch."""
    log = decoder._mrope.log
    real = obstacles.why_not_cache(cache_in(inputs)) or read_mask(decoder, inputs, source)
    if isinstance(real, str):
        log.latest_call = f"computed every token, because {real}"
        return inputs
    inputs = embedded(decoder, inputs)
    batch = flatten(inputs, source)
    found, obstacle = choose(decoder, batch, real, source)
    because = "" if obstacle is None else f", because {obstacle}"
    if found is None:
        log.latest_call = f"computed every token{because}"
        return inputs
    unshared = f" and shared none{because}" if because else ""
    log.latest_call = f"computed {len(found.kept):,} of {real.size:,} tokens{unshared}"
    segments = _segments(found, real, batch.embeds.device)
    bounds = segments.varlen(batch.embeds.device) if is_flash_attention_requested(decoder.config) else {}
    return inputs | as_row(inputs, batch, found.kept, segments) | bounds


def embedded(decoder: Any, inputs: Inputs) -> Inputs:
    if inputs.get("inputs_embeds") is not None:
        return inputs
    return inputs | {"input_ids": None, "inputs_embeds": decoder.embed_tokens(inputs["input_ids"])}


def restore(outputs: Any, places: Tensor) -> Any:
    """The decoder's outputs, as if it had run on every token. `places` tells which output each one gets."""
    index = places.flatten()

    def by_row(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        return torch.unflatten(x.flatten(0, 1).index_select(0, index.to(x.device)), 0, places.shape)

    last = outputs.last_hidden_state
    outputs["last_hidden_state"] = by_row(last)
    if outputs.get("hidden_states") is not None:
        states = outputs["hidden_states"]
        outputs["hidden_states"] = tuple(
            outputs.last_hidden_state if x is last else by_row(x) for x in states
        )
    if outputs.get("router_logits") is not None:  # So the auxiliary loss counts a token once for each row.
        outputs["router_logits"] = tuple(
            x.index_select(0, index.to(x.device)) for x in outputs["router_logits"]
        )
    return outputs


def read_mask(decoder: Any, inputs: Inputs, source: Source, cached: int = 0) -> Array | str:
    """Which of the cached and the new tokens are no padding, or why this call must stay as it is."""
    tokens, mask, ids = tokens_in(inputs), inputs.get("attention_mask"), inputs["position_ids"]
    shape = len(tokens), cached + tokens.shape[1]
    if is_tracing(tokens) or internals.is_transformed():
        return "the call is traced or transformed"
    if tokens.device.type not in ("cpu", "cuda"):
        return f"the model is on {tokens.device.type}"
    if obstacle := obstacles.why_not_call(decoder, inputs) or obstacles.why_not_decoder(decoder):
        return obstacle
    expected = ((mask, shape), (source.input_ids, tokens.shape[:2]))
    if any(x is not None and x.shape != own for x, own in expected):
        return "the mask or the token ids have another shape than the embeddings"
    if mask is None:
        if _has_jumps(ids) and not keeps_cache(decoder, inputs):
            return "transformers takes a jump in the position ids for the start of a packed sample"
        return np.ones(shape, bool)
    mask = mask.cpu()
    real = mask != 0
    if (mask != real).any():
        return "the mask holds other values than 0 and 1"
    new = real[:, cached:]
    if not new.all() and (obstacle := obstacles.why_not_padding(decoder, inputs, new)):
        return obstacle
    return real.numpy()  # type: ignore[no-any-return]


def _has_jumps(ids: Tensor | None) -> bool:
    """Of three axes, none counts the tokens."""
    if ids is None or (ids.dim() == 3 and len(ids) == 3):
        return False
    return bool(((ids if ids.dim() == 2 else ids[0]).diff() != 1).any())


def flatten(inputs: Inputs, source: Source) -> Batch:
    embeds, ids = inputs["inputs_embeds"], inputs["position_ids"]
    rows, width = embeds.shape[:2]
    ids = torch.arange(width, device=embeds.device)[None] if ids is None else ids
    ids = (ids[None] if ids.dim() == 2 else ids).expand(-1, rows, width).flatten(1)
    input_ids, types = (
        None if x is None else x.flatten() for x in (source.input_ids, inputs.get(media.EXPERT_TYPES))
    )
    deepstack, slots = list(inputs.get("deepstack_visual_embeds") or ()), None
    if deepstack:
        is_visual = visual_mask(inputs).flatten()
        slots = torch.where(is_visual, is_visual.cumsum(0) - 1, -1)
    return Batch(embeds.flatten(0, 1), ids, input_ids, types, deepstack, slots)


def choose(decoder: Any, batch: Batch, real: Array, source: Source) -> tuple[Distinct | None, str | None]:
    """The layout to run, if any, and what stands against a shorter one.

    The modules are scanned last, so that a batch with nothing to save does not pay for that.
    """
    keys = _keys(batch).reshape(*real.shape, -1) if len(real) > 1 else None
    found = find_distinct(keys, real)
    if not _pays(decoder, found, batch):
        return None, "too few are shared or padding"
    if obstacle := obstacles.why_not_modules(decoder):
        return None, obstacle
    if len(found.kept) < real.sum():
        obstacle = _why_not_shared(decoder, batch, source) or _why_not_equal(batch, found, real)
    if obstacle is not None:
        found = find_distinct(None, real)
    return found if _pays(decoder, found, batch) else None, obstacle


def _pays(decoder: Any, found: Distinct, batch: Batch) -> bool:
    saved = found.places.size - len(found.kept)
    if saved and found.places.shape[1] >= _LONG_ROW:
        return True
    is_one_launch = is_flash_attention_requested(decoder.config) and not decoder._mrope.recurrent
    if batch.embeds.is_cuda and not is_one_launch and saved < GPU_TOKENS_PER_SEGMENT * len(found.lengths):
        return False
    return saved > 0 and saved >= _LEAST_SHARE_SAVED * found.places.size


def _keys(batch: Batch) -> Array:
    """`[tokens, n]` integers that are equal for equal tokens. Two ids may have one embedding."""
    columns = [_checksums(batch.embeds), *batch.position_ids.double().view(torch.int64)]
    columns += [x for x in (batch.input_ids, batch.expert_types) if x is not None]
    if batch.slots is not None:
        # A slot of -1 reads the 0 at the end.
        sums = (torch.nn.functional.pad(_checksums(x), (0, 1)) for x in batch.deepstack)
        columns += [x.to(batch.slots.device)[batch.slots] for x in sums]
    return torch.stack([x.to(batch.embeds.device, torch.int64) for x in columns], dim=1).cpu().numpy()


def _checksums(x: Tensor) -> Tensor:
    return x.detach().contiguous().view(torch.int32).sum(-1, dtype=torch.int32)


def _why_not_shared(decoder: Any, batch: Batch, source: Source) -> str | None:
    if obstacle := obstacles.why_not_shared(decoder):
        return obstacle
    if not torch.is_grad_enabled() or not needs_gradient([batch.embeds, batch.deepstack]):
        return None
    if source.needs_gradient:
        return "the caller's inputs need a gradient for each row"
    if _has_collapsed(decoder, batch):
        return "all media have the same features, though their gradients may differ"
    return obstacles.why_gradients_by_row(source.entrance, decoder)


def _has_collapsed(decoder: Any, batch: Batch) -> bool:
    """A projector that starts at zero gives other pixels the same features."""
    rule = decoder._mrope.scheme.rule
    if rule is None or batch.input_ids is None:
        return False
    sums, ids = _checksums(batch.embeds), batch.input_ids.to(batch.embeds.device)
    placeholders = {rule.image_token_id, rule.video_token_id, rule.audio_token_id} - {None}
    return any(len(sums[ids == token].unique()) == 1 for token in placeholders)


@torch.no_grad()
def _why_not_equal(batch: Batch, found: Distinct, real: Array) -> str | None:
    """Checksums found the shared tokens, and here their values are compared."""
    tokens = np.flatnonzero(real)
    originals = found.kept[found.places.ravel()[tokens]]
    pairs = torch.from_numpy(np.stack([tokens, originals])[:, tokens != originals])
    compared = [(batch.embeds, pairs)]
    if batch.slots is not None:
        slots = batch.slots[pairs.to(batch.slots.device)]
        compared += [(x, slots[:, slots[0] >= 0]) for x in batch.deepstack]
        if ((slots[0] < 0) != (slots[1] < 0)).any():
            return "tokens with one checksum differ"
    differences = [
        (x.index_select(0, a) - x.index_select(0, b)).abs().amax().to(batch.embeds.device)
        for x, both in compared
        if both.numel()
        for a, b in both.to(x.device).split(_COMPARED_AT_ONCE, dim=1)
    ]
    return "tokens with one checksum differ" if torch.stack(differences).any() else None


def as_row(inputs: Inputs, batch: Batch, tokens: Array, segments: Segments) -> Inputs:
    """The arguments that change when the decoder runs on one row of these tokens."""
    device = batch.embeds.device
    kept = torch.from_numpy(tokens).to(device)

    def select(x: Tensor, dim: int = 0) -> Tensor:
        return x.index_select(dim, kept.to(x.device)).unsqueeze(dim)

    ids = select(batch.position_ids, 1)
    is_flat = inputs["position_ids"] is None or inputs["position_ids"].dim() == 2
    row = {
        "inputs_embeds": select(batch.embeds),
        "position_ids": ids[0] if is_flat else ids,
        "attention_mask": no_mask(device),
        "segments": segments,
        "return_dict": True,
    }
    if batch.expert_types is not None:
        row[media.EXPERT_TYPES] = select(batch.expert_types)
    if batch.slots is not None:
        slots = select(batch.slots)[0]
        row["visual_pos_masks"] = select(inputs["visual_pos_masks"].flatten(0, 1))
        slots = slots[slots >= 0]
        row["deepstack_visual_embeds"] = [x.index_select(0, slots.to(x.device)) for x in batch.deepstack]
    return row


def _segments(found: Distinct, real: Array, device: torch.device) -> Segments:
    own, shared = Segments.of(found.lengths), None
    keys = Segments.of([len(path) for path in found.paths])
    if keys.lengths != own.lengths:
        shared = Shared(
            keys.lengths, keys.sample_ids, torch.from_numpy(np.concatenate(found.paths)).to(device)
        )
    prefixes = [path[:-length] for path, length in zip(found.paths, found.lengths, strict=True)]
    rows = Rows(
        places=torch.from_numpy(found.places).to(device),
        real=torch.from_numpy(real).to(device),
        prefix_ends=tuple(int(prefix[-1]) + 1 if len(prefix) else 0 for prefix in prefixes),
        ends=tuple((found.places[:, -1] + 1).tolist()),
    )
    return Segments(own.lengths, own.sample_ids, unmasked=True, shared=shared, rows=rows)
