"""Feeding a `StreamingCache` from a video through the model's own processor, and asking about it."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from inspect import signature
from itertools import batched
from typing import Any

import numpy as np
import torch

from mrope.integrations.hf import video_prompts
from mrope.integrations.hf.inputs import Inputs, cache_argument
from mrope.integrations.hf.position_cache import next_position
from mrope.integrations.hf.video_prompts import QUESTION
from mrope.positions.result import Positions
from mrope.schemes import Scheme
from mrope.spec.numbers import check_float, check_int

MAX_SIDE = 8192
_ROUNDING = 1e-6  # Or a time of 2.9999999 steps would count as 2.


@dataclass
class Watched:
    """What a cache remembers of the video that it was fed."""

    tail: str
    start: float  # The position of the video's first token.
    first_time: float
    last_time: float = -math.inf
    count: int = 0
    length: int = 0  # Of the cache after the latest frame.


def read_pictures(video: Any, fps: float, longest_side: int) -> Iterator[Any]:
    check_float("fps", fps, above=0)
    check_int("longest_side", longest_side, 1, MAX_SIDE)
    if isinstance(video, str | os.PathLike):
        from mrope.analysis.footage import read_video  # It imports PyAV.

        return read_video(video, fps, longest_side)
    if not isinstance(video, Iterable):
        raise ValueError(f"video must be a file or pairs of (seconds, picture); got {type(video).__name__}")
    return iter(video)


def watch(cache: Any, model: Any, processor: Any, scheme: Scheme, pairs: Iterator[Any]) -> Iterator[float]:
    rule, size = scheme.rule, video_prompts.pictures_per_frame(processor)
    assert rule is not None
    for group in batched(pairs, size):
        times, pictures = _read_group(group, -math.inf if cache.watched is None else cache.watched.last_time)
        missing = size - len(group)
        times, pictures = times + times[-1:] * missing, pictures + pictures[-1:] * missing
        frame = video_prompts.encode_frame(processor, rule, pictures, times)
        if cache.watched is None:
            opening = video_prompts.encode_opening(processor, rule, pictures, times, cache.frames)
            _feed(cache, model, opening.head)
            cache.watched = Watched(opening.tail, next_position(cache).item(), times[0])
        watched, positions = cache.watched, None
        if rule.places_frames_alone:
            cache.start_frame()
        else:
            positions = _start_timed_frame(cache, scheme, frame, times[0])
        _feed(cache, model, frame, positions)
        watched.last_time, watched.length = times[-1], cache.get_seq_length()
        watched.count += 1
        yield times[-1]


def ask(cache: Any, model: Any, processor: Any, question: str, options: dict[str, Any]) -> str:
    if cache.watched is None or not cache.watched.count:
        raise ValueError("ask needs a stream that has had a frame from watch; got one without")
    if not isinstance(question, str):
        raise ValueError(f"question must be a string; got {type(question).__name__}")
    text = cache.watched.tail.replace(QUESTION, question)
    input_ids = processor.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    held, options = cache.get_seq_length(), {"max_new_tokens": 128} | options
    try:
        output = model.generate(input_ids=input_ids.to(model.device), **{cache_argument(): cache}, **options)
    finally:
        if added := cache.get_seq_length() - held:
            cache.crop(-added)
    tokens = getattr(output, "sequences", output)[0, input_ids.shape[1] :]
    return str(processor.tokenizer.decode(tokens, skip_special_tokens=True)).strip()


def _read_group(group: tuple[Any, ...], latest: float) -> tuple[list[float], list[Any]]:
    times, pictures = [], []
    for pair in group:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"video must give pairs of (seconds, picture); got {type(pair).__name__}")
        time, picture = check_float("each time", pair[0]), pair[1]
        if time < 0 or time <= latest:
            raise ValueError(
                f"times must rise from 0 on; got {time:g} after {max(latest, 0):g}. "
                "Reset the cache for another video"
            )
        picture = np.asarray(picture.convert("RGB") if hasattr(picture, "convert") else picture)
        if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3:
            raise ValueError(
                "each picture must be a PIL image, or uint8 RGB of shape [height, width, 3]; "
                f"got {picture.dtype} of shape {list(picture.shape)}"
            )
        latest = time
        times.append(time)
        pictures.append(picture)
    return times, pictures


def _start_timed_frame(cache: Any, scheme: Scheme, frame: Inputs, time: float) -> Positions:
    """In one long video, all frames have the same h and w, and t counts from the oldest in the window."""
    watched, rule = cache.watched, scheme.rule
    assert rule is not None
    if watched.count and watched.length != cache.get_seq_length():
        raise ValueError(
            "this model sees the stream as one video, with nothing between its frames; got other tokens "
            "after the latest frame. Crop them, or use ask"
        )
    step: float = watched.count
    if rule.tokens_per_second is not None:
        step = (time - watched.first_time) * rule.tokens_per_second
        step = step if rule.fractional else math.floor(step + _ROUNDING)
    alone = scheme.positions(frame)
    ids = (alone.ids.double() if rule.fractional else alone.ids) + watched.start
    ids[0] += cache.start_frame_at(step)
    end = ids.amax().reshape(1) + 1
    return Positions(ids, end, (end - ids.shape[2])[:, None])


@torch.no_grad()
def _feed(cache: Any, model: Any, inputs: Inputs, positions: Positions | None = None) -> None:
    inputs = {key: x.to(model.device) for key, x in inputs.items()}
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in signature(model.forward).parameters else {}
    model(**inputs, **last_only, **{cache_argument(): cache}, positions=positions)
