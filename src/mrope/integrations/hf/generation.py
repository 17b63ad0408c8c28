"""`generate` on a patched model: the prompt is placed once, and the cache is told about it at the end."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mrope.integrations.hf import head, media, position_cache, tiles
from mrope.integrations.hf import position_ids as placing
from mrope.integrations.hf.call import Generating, repeat_rows
from mrope.integrations.hf.inputs import Inputs, cache_in
from mrope.integrations.hf.overrides import Override
from mrope.integrations.hf.position_cache import Tokens
from mrope.integrations.hf.state import Patch, find_decoder
from mrope.integrations.hf.streaming import StreamingCache
from mrope.positions.result import Positions

_PICTURE_KEYS = (*media.GRID_KEYS, *media.PIXEL_KEYS, media.ENCODED, tiles.FEATURES)
_MEDIA_KEYS = (*_PICTURE_KEYS, *media.AUDIO_KEYS)


class Generation(Override):
    _mrope: Patch

    @head.generating()
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock_generate, given = super().generate, kwargs.pop("positions", None)  # type: ignore[misc]
        configs = (args[1] if args[1:] else kwargs.get("generation_config"), self.generation_config)
        if given is not None and (not isinstance(given, Positions) or given.cu_seqlens is not None):
            raise ValueError(f"positions must be a Positions with one sample a row; got {given!r:.60}")
        if given is not None and kwargs.get("position_ids") is not None:
            raise ValueError("generate takes positions or position_ids; got both")
        if _setting("cache_implementation", kwargs, configs) == "paged":
            if given is not None or media.has_media(kwargs):
                raise ValueError(
                    "cache_implementation='paged' takes token ids alone; got media or positions, which it "
                    "would ignore"
                )
            return stock_generate(*args, **kwargs)
        if cache_in(kwargs) is not None and _setting("use_cache", kwargs, configs) is False:
            if kwargs.get("use_cache") is False:
                raise ValueError("generate takes a cache or use_cache=False; got both")
            kwargs["use_cache"] = True  # Or each step would add all tokens to the cache again.
        if kwargs.get("position_ids") is not None:
            return stock_generate(*args, **kwargs)
        run = Generating(given)
        try:
            return stock_generate(*args, positions=run, **kwargs)
        finally:  # Also when a streamer or Ctrl-C stops it, so that the conversation can go on.
            if run.cache is not None and run.tokens is not None and position_cache.is_complete(run.cache):
                position_cache.write(run.cache, _with_answer(run.tokens, run.cache), self._mrope.digest)

    def _validate_model_kwargs(self, model_kwargs: Inputs) -> None:
        super()._validate_model_kwargs(_without_run(model_kwargs))  # type: ignore[misc]

    def _get_candidate_generator(self, *args: Any, model_kwargs: Inputs, **kwargs: Any) -> Any:
        """An assistant model gets the position ids alone."""
        stock_method = super()._get_candidate_generator  # type: ignore[misc]
        return stock_method(*args, model_kwargs=_without_run(model_kwargs), **kwargs)

    def _prepare_position_ids_for_generation(
        self: Any, inputs_tensor: Tensor, model_kwargs: Inputs
    ) -> Tensor:
        run: Generating = model_kwargs.setdefault("positions", Generating())
        request = _read_prompt(self, run.given, inputs_tensor, model_kwargs)
        run.prompt = placed = placing.place(request, run.given)
        run.tokens = request.all_tokens(placed.tokens)
        for key in _MEDIA_KEYS:
            model_kwargs.pop(key, None)
        model_kwargs.update({key: request.inputs[key] for key in _MEDIA_KEYS if key in request.inputs})
        run.grids = {key: request.inputs[key] for key in media.GRID_KEYS if key in request.inputs}
        if placed.deltas is not None:  # Only for code that reads it; we never do.
            (self if hasattr(self, "rope_deltas") else self.model).rope_deltas = placed.deltas

        assert request.mask is not None
        mask = request.mask.to(placed.ids.device)
        counts = (mask.cumsum(1) - 1).masked_fill(~mask, 0).to(placed.ids.dtype)
        position_ids = counts.repeat(4 if len(placed.ids) == 3 else 1, 1, 1)
        position_ids[-len(placed.ids) :, :, -request.new :] = placed.ids
        correction = torch.zeros_like(position_ids[..., :1])
        correction[-len(placed.ids) :] = run.tokens.end().next - placed.ids[..., -1:] - 1
        run.correction = correction.squeeze(0) if correction.any() else None
        return position_ids.squeeze(0)

    def _expand_inputs_for_generation(self, expand_size: int = 1, *args: Any, **kwargs: Any) -> Any:
        """To find each row's media, transformers counts cached tokens too, and miscounts in some families."""
        run, repeated = kwargs.get("positions"), {}
        if expand_size > 1 and isinstance(run, Generating):
            repeated = _repeat_media(self._mrope, run, kwargs, expand_size)
        if expand_size > 1 and (ids := kwargs.get("position_ids")) is not None:
            # In 5.17, a model with 1D positions would repeat the axes.
            repeated["position_ids"] = ids.repeat_interleave(expand_size, dim=-2)
        rest = {key: value for key, value in kwargs.items() if key not in repeated}
        input_ids, model_kwargs = super()._expand_inputs_for_generation(expand_size, *args, **rest)  # type: ignore[misc]
        return input_ids, model_kwargs | repeated

    def _update_model_kwargs_for_generation(
        self, outputs: Any, model_kwargs: Inputs, *args: Any, **kwargs: Any
    ) -> Any:
        run, cache = model_kwargs.get("positions"), cache_in(outputs)
        if isinstance(run, Generating) and not run.decoding and run.tokens is not None:
            run.decoding = True
            # Prompt and prefix tuning put tokens of their own into the cache.
            held = run.tokens.next.shape[1] + kwargs.get("num_new_tokens", 1) - 1
            run.cache = cache if cache is not None and position_cache.length_of(cache) == held else None
        return super()._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)  # type: ignore[misc]


def _setting(name: str, kwargs: Inputs, configs: tuple[Any, ...]) -> Any:
    values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _without_run(model_kwargs: Inputs) -> Inputs:
    return {key: value for key, value in model_kwargs.items() if key != "positions"}


def _read_prompt(model: Any, own: Positions | None, tokens: Tensor, model_kwargs: Inputs) -> placing.Request:
    """The prompt is the whole conversation if the mask is as long, and else only what follows the cache."""
    (rows, given), cache = tokens.shape[:2], cache_in(model_kwargs)
    cached = position_cache.read(cache, model._mrope.digest)
    length = 0 if cached is None else cached.next.shape[1]
    if cached is not None and len(cached.next) > rows and len(cached.next) % rows == 0:
        firsts = cached.map(lambda field: field[:: len(field) // rows])
        if torch.equal(repeat_rows(firsts.next, len(cached.next)), cached.next):  # Repeated for beams.
            cached = firsts
    mask = model_kwargs.get("attention_mask")
    if isinstance(cache, StreamingCache):
        cache.check_input(model._mrope.digest, rows, mask)
        cache.check_new(tokens)
        mask = torch.ones(rows, length + given, dtype=torch.long, device=tokens.device)
    elif mask is None:
        mask = torch.ones(rows, given, dtype=torch.long, device=tokens.device)
    if cached is None and own is not None and own.mask is not None and mask.all():
        mask = own.mask.to(mask)
    model_kwargs["attention_mask"] = mask

    new = mask.shape[1] - length
    if new < 1 or given not in (new, length + new):
        raise ValueError(
            f"attention_mask must cover the {length} cached tokens and at least one more, and the model must "
            f"get all those tokens or the new ones; got {mask.shape[1]} columns and {given} tokens"
        )
    inputs = {**model_kwargs, "input_ids" if tokens.dim() == 2 else "inputs_embeds": tokens}
    request = placing.make_request(model._mrope, find_decoder(model)[1], inputs, cached, new)
    if cached is not None and given > new and tokens.dim() == 2:
        placing.check_repeats_cache(tokens, cached, mask)
    if given < length + new and tokens.dim() == 3:  # `generate` always cuts the cached embeddings off.
        model_kwargs["inputs_embeds"] = torch.nn.functional.pad(tokens, (0, 0, length, 0))
    return request


def _repeat_media(patch: Patch, run: Generating, inputs: Inputs, times: int) -> Inputs:
    """The media of `inputs` with each row's items `times` times in a row."""
    rule, repeated = patch.scheme.rule, {}
    if rule is None or run.prompt is None or run.tokens is None:
        return {}
    if run.prompt.items:
        given = {key: inputs[key] for key in _PICTURE_KEYS if key in inputs}
        pictures = run.grids | given
        for medium, rows in run.prompt.items.items():
            media.select_items(pictures, medium, np.concatenate([np.tile(own, times) for own in rows]), rule)
        repeated, run.grids = ({key: pictures[key] for key in keys} for keys in (given, run.grids))
    if inputs.get(media.AUDIO_KEYS[0]) is not None:
        # Each sound follows a start marker, which may be the last cached token.
        input_ids = run.tokens.input_ids[:, -run.prompt.ids.shape[2] - 1 :]
        counts = [row.count(patch.audio_start) for row in input_ids.tolist()]
        if sum(counts) == len(inputs[media.AUDIO_KEYS[0]]):
            sounds = torch.cat([own.repeat(times) for own in torch.arange(sum(counts)).split(counts)])
            repeated |= {key: inputs[key][sounds] for key in media.AUDIO_KEYS if inputs.get(key) is not None}
    return repeated


def _with_answer(tokens: Tokens, cache: Any) -> Tokens:
    """Generated tokens are text. Beams change places only with beams of the same prompt."""
    generated = position_cache.length_of(cache) - tokens.next.shape[1]
    tokens = tokens.followed_by(position_cache.text_after(tokens.end(), generated))
    return tokens.map(lambda field: repeat_rows(field, max(position_cache.rows_of(cache), len(field))))
