"""How a model's own processor writes a video into a chat, and that text cut into frames."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mrope.integrations.hf import media, tiles
from mrope.integrations.hf.inputs import Inputs, slice_tokens
from mrope.positions.rule import Rule
from mrope.schemes.releases import require_transformers

QUESTION = "QUESTION"
_TICKS = 1000  # In a second. Processors take times as the numbers of frames at some rate.
_MOST_FRAMES_ANNOUNCED = 64


class Opening(NamedTuple):
    head: Inputs  # The chat's start, up to the video's first frame.
    tail: str  # From the last frame up to the answer, with `QUESTION` in it.


def pictures_per_frame(processor: Any) -> int:
    """Most towers join two pictures into one frame of tokens."""
    return getattr(processor.video_processor, "temporal_patch_size", 1)


def video_arguments(pictures: Sequence[Any], times: Sequence[float], duration: float) -> dict[str, Any]:
    """For a processor. Without the metadata it would make the times up."""
    timing = require_transformers().video_utils.VideoMetadata(
        total_num_frames=round(duration * _TICKS),
        fps=_TICKS,
        duration=duration,
        frames_indices=[round(time * _TICKS) for time in times],
    )
    video = np.stack([np.asarray(picture) for picture in pictures])
    return {"videos": [[video]], "video_metadata": [timing], "do_sample_frames": False}


def encode_chat(processor: Any, content: Any, **arguments: Any) -> Inputs:
    """One message of the user, up to where the answer begins."""
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    inputs = processor(text=[text], add_special_tokens=False, return_tensors="pt", **arguments)
    return {key: x for key, x in inputs.items() if isinstance(x, Tensor)}


def encode_opening(
    processor: Any, rule: Rule, pictures: Sequence[Any], times: Sequence[float], frames: int
) -> Opening:
    """Some processors announce how many frames follow."""
    inputs, bounds = _repeat_frame(
        processor, rule, pictures, times, min(max(frames, 2), _MOST_FRAMES_ANNOUNCED)
    )
    tail = processor.tokenizer.decode(
        inputs["input_ids"][0, bounds[-1] :], clean_up_tokenization_spaces=False
    )
    head = slice_tokens(inputs, 0, bounds[0])
    for medium in media.MEDIA:
        media.drop_items(head, medium)
    return Opening(head, tail)


def encode_frame(processor: Any, rule: Rule, pictures: Sequence[Any], times: Sequence[float]) -> Inputs:
    """One frame with its markers and its timestamp, as it stands within a long video."""
    inputs, bounds = _repeat_frame(processor, rule, pictures, times, 2)
    inputs, video = slice_tokens(inputs, bounds[1], bounds[2]), media.VIDEOS
    if rule.tile_side:
        return inputs | tiles.select_pixels(inputs, slice(0, 1))
    grids = inputs[video.grids] // torch.tensor([2, 1, 1])
    return inputs | {video.pixels: inputs[video.pixels].chunk(2)[0], video.grids: grids}


def _repeat_frame(
    processor: Any, rule: Rule, pictures: Sequence[Any], times: Sequence[float], count: int
) -> tuple[Inputs, list[int]]:
    """A video of equal frames at one time, and the bounds of each frame's tokens.

    Between two frames' placeholders stands what closes one and what opens the next. The part that closes is
    the part that also follows the last frame.
    """
    arguments = video_arguments([*pictures] * count, [*times] * count, count)
    inputs = encode_chat(processor, [{"type": "video"}, {"type": "text", "text": QUESTION}], **arguments)
    ids = inputs["input_ids"][0].numpy()
    places = np.flatnonzero(np.isin(ids, rule.picture_token_ids))
    if not len(places) or len(places) % count:
        raise ValueError("processor must be the model's own; got one that does not write its video tokens")
    frames = places.reshape(count, -1)
    between, after = ids[frames[0, -1] + 1 : frames[1, 0]], ids[places[-1] + 1 :]
    closing = int((between[: len(after)] == after[: len(between)]).cumprod().sum())
    return inputs, [frames[0, 0] - (len(between) - closing), *(frames[:, -1] + 1 + closing)]
