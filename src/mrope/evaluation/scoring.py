"""Several questions on one prefill of a video, answered by the likelihood of each option."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mrope.analysis.footage import Picture
from mrope.evaluation.tasks import Question
from mrope.experiments.chat import Chat
from mrope.integrations.hf.inputs import cache_argument, cache_in, slice_tokens
from mrope.integrations.hf.streaming import StreamingCache
from mrope.integrations.hf.video_prompts import QUESTION


class Prefilled(NamedTuple):
    cache: Any
    tail: str  # The chat from the video's end up to the answer, with `QUESTION` in it.


@torch.no_grad()
def prefill(chat: Chat, video: Sequence[Picture]) -> Prefilled:
    inputs = chat.encode(QUESTION, frames=video)
    end = chat.end_of_pictures(inputs["input_ids"])
    tail = chat.tokenizer.decode(inputs["input_ids"][0, end:], clean_up_tokenization_spaces=False)
    outputs = chat.model(**slice_tokens(inputs, 0, end), use_cache=True, logits_to_keep=1)
    return Prefilled(cache_in(outputs), tail)


def stream(chat: Chat, cache: StreamingCache, video: Sequence[Picture]) -> Prefilled:
    """Go on with `video` in a copy of `cache`."""
    cache = copy.deepcopy(cache)
    pictures = chat.timed_pictures(video, cache.watched.count if cache.watched else 0)
    for _ in cache.watch(chat.model, chat.processor, pictures):
        pass
    assert cache.watched is not None
    return Prefilled(cache, cache.watched.tail)


@torch.no_grad()
def log_likelihoods(chat: Chat, video: Prefilled, questions: Sequence[Question]) -> list[list[float]]:
    """For each question, the log-probability of each option as the answer's next words."""
    tail = video.tail if video.tail[-1].isspace() else video.tail + " "
    return [
        _score(chat, video.cache, tail.replace(QUESTION, each.text) + each.lead, each.options)
        for each in questions
    ]


def _score(chat: Chat, cache: Any, prompt: str, options: Sequence[str]) -> list[float]:
    # A space belongs to the token after it.
    known = chat.tokenize(prompt.rstrip(" ")).shape[1]
    answers = [tuple(chat.tokenize(prompt + option)[0].tolist()) for option in options]
    predicted: dict[tuple[int, ...], torch.Tensor] = {}
    scores = {}
    for tokens in sorted(answers, key=len, reverse=True):
        fed = next((fed for fed in predicted if fed[: len(tokens) - 1] == tokens[:-1]), tokens[:-1])
        if fed not in predicted:  # On a copy, since recurrent layers can't be cropped back.
            input_ids = torch.tensor([fed], device=chat.model.device)
            logits = chat.model(
                input_ids=input_ids, use_cache=True, **{cache_argument(): copy.deepcopy(cache)}
            ).logits
            predicted[fed] = logits[0, known - 1 :].float().log_softmax(-1).cpu()
        scores[tokens] = sum(
            predicted[fed][index, token].item() for index, token in enumerate(tokens[known:])
        )
    return [scores[tokens] for tokens in answers]
