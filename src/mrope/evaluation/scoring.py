"""Several questions on one prefill of a video, answered by the likelihood of each option."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from mrope.evaluation.tasks import Question
from mrope.experiments.chat import Chat, first_tokens
from mrope.experiments.footage import Picture

_QUESTION = "QUESTION"


@torch.no_grad()
def log_likelihoods(chat: Chat, video: Sequence[Picture], questions: Sequence[Question]) -> list[list[float]]:
    """For each question, the log-probability of each option as the answer's next words."""
    inputs = chat.encode(_QUESTION, frames=video)
    end = chat.end_of_pictures(inputs["input_ids"])
    template = chat.tokenizer.decode(inputs["input_ids"][0, end:], clean_up_tokenization_spaces=False)
    if not template[-1].isspace():
        template += " "
    outputs = chat.model(**first_tokens(inputs, end), use_cache=True, logits_to_keep=1)
    cache = outputs.get("cache") or outputs["past_key_values"]
    return [
        _score(chat, cache, template.replace(_QUESTION, each.text) + each.lead, each.options)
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
                input_ids=input_ids, past_key_values=copy.deepcopy(cache), use_cache=True
            ).logits
            predicted[fed] = logits[0, known - 1 :].float().log_softmax(-1).cpu()
        scores[tokens] = sum(
            predicted[fed][index, token].item() for index, token in enumerate(tokens[known:])
        )
    return [scores[tokens] for tokens in answers]
