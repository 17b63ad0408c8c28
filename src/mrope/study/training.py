"""One run: train a model on one task from one seed, and test it at every size."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mrope.positions.segments import Video
from mrope.study.encodings import Encoding
from mrope.study.model import Model
from mrope.study.results import Run, Settings
from mrope.study.tasks import TASKS, UNASKED, Task

_BATCH, _BATCHES_AT_ONCE = 16, 50
_LEARNING_RATE, _WARM_UP_STEPS, _DECAYING_SHARE = 0.01, 20, 0.3
# Telling neighbours apart takes large queries and keys, which the biases reach too slowly at the common rate.
_RATE_FACTORS = {"query_key.bias": 10.0, "query_key.weight": 0.3}
_TRAINING_DATA, _TEST_DATA = range(2)


@dataclass(frozen=True)
class Job:
    task: str
    layout: str
    seed: int
    encoding: Encoding
    settings: Settings
    device: str


def perform(job: Job) -> Run:
    """The first weights, the training data and the test data depend on the seed, and not on the layout."""
    task, settings, started = TASKS[job.task], job.settings, time.perf_counter()
    with _one_thread(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.seed)
        model = Model(task, job.encoding, settings.heads, settings.head_dim).to(job.device)
        train(model, task, settings.steps, job.seed)
        accuracy = {
            name: score(model, task, video, settings.test_videos, job.seed)
            for name, video in task.tests().items()
        }
    return Run(job.task, job.layout, job.seed, accuracy, job.device, round(time.perf_counter() - started, 2))


def train(model: Model, task: Task, steps: int, seed: int) -> None:
    groups = [
        {"params": [weight], "lr": _LEARNING_RATE * _RATE_FACTORS.get(name.split(".", 2)[-1], 1)}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(1, (step + 1) / _WARM_UP_STEPS, (steps - step) / (_DECAYING_SHARE * steps)),
    )
    table = None
    for videos, questions, answers in _batches(model, task, task.video, steps * _BATCH, seed, _TRAINING_DATA):
        table = table or model.table(task.video, questions.shape[1])
        logits, states = model(videos, questions, table)
        loss = _loss(logits, answers)
        if task.layers > 1:
            # Neither layer is of use until the other works, so the marked patch learns the answer too.
            marked = (videos.flatten(1)[..., None] == questions[:, None, :, 0]).byte().argmax(1)
            loss = loss + _loss(model.logits(states.take_along_dim(marked[..., None], 1)), answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def score(model: Model, task: Task, video: Video, count: int, seed: int) -> float:
    """The share of right answers on `count` fresh videos."""
    right, asked, table = 0, 0, None
    for videos, questions, answers in _batches(model, task, video, count, seed, _TEST_DATA):
        table = table or model.table(video, questions.shape[1])
        logits, _ = model(videos, questions, table)
        right += int((logits.argmax(-1) == answers).sum())
        asked += int((answers != UNASKED).sum())
    return round(right / asked, 4)


def _batches(
    model: Model, task: Task, video: Video, count: int, seed: int, purpose: int
) -> Iterator[tuple[Tensor, ...]]:
    random = np.random.default_rng([seed, purpose, video.frames, video.height])
    at_once, device = _BATCH * _BATCHES_AT_ONCE, model.readout.weight.device
    for done in range(0, count, at_once):
        parts = task.generate(random, min(at_once, count - done), video)
        yield from zip(*(torch.as_tensor(part, device=device).split(_BATCH) for part in parts), strict=True)


def _loss(logits: Tensor, answers: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), ignore_index=UNASKED)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Sums then have one order on any number of cores. Sharp attention makes denormals, which are slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
