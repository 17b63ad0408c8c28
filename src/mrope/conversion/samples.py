"""The inputs of one training step: an example with its answer, alone or within a short video."""

from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mrope.conversion.examples import Example
from mrope.experiments.chat import Chat, append_text
from mrope.positions.result import Positions
from mrope.schemes import Scheme

ANSWER_TOKENS = 40
_FRAMES = (1, 1, 1, 2, 2, 3, 4, 6)


class Answered(NamedTuple):
    example: Example
    answer: list[int]


class Sample(NamedTuple):
    inputs: dict[str, Any]
    scored: int  # So many tokens at the end are text that follows the pictures.


@torch.no_grad()
def answer(chat: Chat, example: Example, seed: int) -> list[int]:
    """Answers about a picture are the likeliest ones. Those on a topic are sampled, to be varied."""
    inputs = chat.encode(example.question, example.image, [] if example.frame is None else [example.frame])
    options: dict[str, Any] = {"do_sample": False, "max_new_tokens": ANSWER_TOKENS}
    if example.picture is None:
        options = {
            "do_sample": True,
            "top_k": 50,
            "min_new_tokens": ANSWER_TOKENS,
            "max_new_tokens": 2 * ANSWER_TOKENS,
        }
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        tokens = chat.model.generate(**inputs, **options, use_cache=True)
    return tokens[0, inputs["input_ids"].shape[1] :].tolist()  # type: ignore[no-any-return]


def draw_sample(chat: Chat, random: Random, chosen: Answered, others: Sequence[Answered]) -> Sample:
    (question, image, frame), tokens = chosen
    frames = []
    if frame is not None:
        pool = [each.example.frame for each in others if each.example.frame is not None]
        frames = random.choices(pool, k=random.choice(_FRAMES) - 1)
        frames.insert(random.randint(0, len(frames)), frame)
    inputs = chat.encode(question, image, frames)
    inputs = append_text(inputs, inputs["input_ids"].new_tensor([tokens]))
    return Sample(inputs, inputs["input_ids"].shape[1] - chat.end_of_pictures(inputs["input_ids"]))


def spread_out(scheme: Scheme, inputs: dict[str, Any], random: Random, max_position: int) -> Positions:
    """The sample's positions with a gap after each picture, as if the frames were those of a long video."""
    positions, rule = scheme.positions(inputs), scheme.rule
    assert rule is not None
    input_ids: Tensor = inputs["input_ids"][0]
    is_picture = torch.isin(input_ids, input_ids.new_tensor(rule.picture_token_ids))
    # The closing marker stays with its picture.
    starts = ((is_picture[:-1] & ~is_picture[1:]).nonzero().flatten() + 2).tolist()
    room = max(max_position - int(positions.next), 0)
    offsets = torch.zeros_like(positions.ids)
    for start, offset in zip(starts, sorted(random.randint(0, room) for _ in starts), strict=True):
        offsets[..., start:] = offset
    if scheme.layout is not None and scheme.layout.design == "reset":
        offsets[1:, :, is_picture] = 0
    return Positions(positions.ids + offsets, positions.next + offsets[0, :, -1], positions.deltas)
