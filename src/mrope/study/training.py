"""Train a model on one task: to choose its learning rates, or from one seed to test it at every size."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mrope.experiments.resuming import MAX_SEED
from mrope.positions.segments import Video
from mrope.study.encodings import Encoding
from mrope.study.model import Model
from mrope.study.results import Run, Settings, Tuning
from mrope.study.tasks import TASKS, TRAINED_LONG, UNASKED, WITH_YARN, Task


class Rates(NamedTuple):
    """Adam's learning rate, and its multiples for queries and keys. Slow pairs need those to grow large."""

    common: float
    query_key_bias: float
    query_key_weight: float


# What tuning tries, in order. Results store a place in this list, so add to its end only.
CANDIDATES = (
    Rates(0.01, 10, 0.3),
    Rates(0.01, 30, 0.1),
    Rates(0.004, 25, 0.3),
    Rates(0.025, 4, 0.1),
    Rates(0.01, 10, 0.1),
)
TUNING_SEED = MAX_SEED - 1
_BATCH, _VIDEOS_AT_ONCE = 16, 800
_LONG_BATCH = {1: 8, 2: 2}  # By layers. With two, a video's cost grows with the square of its length.
_WARM_UP_STEPS, _DECAYING_SHARE = 20, 0.3
_TRAINING_DATA, _TEST_DATA = range(2)


@dataclass(frozen=True)
class Job:
    task: str
    layout: str
    encoding: Encoding
    settings: Settings
    device: str
    seed: int = TUNING_SEED
    candidate: int = 0


def tune(job: Job) -> Tuning:
    """Try the candidates at the training length. Ties go to the earlier one, so 100% ends the search."""
    task, percents = TASKS[job.task], []
    with _one_thread():
        for rates in CANDIDATES[: job.settings.trials]:
            model = _trained(job, rates)
            percents.append(round(100 * score(model, task, task.video, job.settings.test_videos, job.seed)))
            if percents[-1] == 100:
                break
    return Tuning(job.task, job.layout, percents)


def perform(job: Job) -> Run:
    """The first weights, the training data and the test data depend on the seed, and not on the layout."""
    task, settings, started = TASKS[job.task], job.settings, time.perf_counter()
    videos, rates, count = task.tests(), CANDIDATES[job.candidate], settings.test_videos
    with _one_thread():
        model = _trained(job, rates)
        accuracy = {test: score(model, task, video, count, job.seed) for test, video in videos.items()}
        for test, length in WITH_YARN.items():
            if scaled := model.with_yarn(task.video, videos[length]):
                accuracy[test] = score(scaled, task, videos[length], count, job.seed)
        if settings.long_steps:
            train(model, task, videos["16x"], rates, settings.long_steps, _LONG_BATCH[task.layers], job.seed)
            accuracy[TRAINED_LONG] = score(model, task, videos["16x"], count, job.seed)
    return Run(job.task, job.layout, job.seed, accuracy, job.device, round(time.perf_counter() - started, 2))


def _trained(job: Job, rates: Rates) -> Model:
    task, settings = TASKS[job.task], job.settings
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.seed)
        model = Model(task, job.encoding, settings.heads, settings.head_dim).to(job.device)
    train(model, task, task.video, rates, settings.steps, _BATCH, job.seed)
    return model


def train(model: Model, task: Task, video: Video, rates: Rates, steps: int, batch: int, seed: int) -> None:
    factors = {"query_key.bias": rates.query_key_bias, "query_key.weight": rates.query_key_weight}
    groups = [
        {"params": [weight], "lr": rates.common * factors.get(name.split(".", 2)[-1], 1)}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(1, (step + 1) / _WARM_UP_STEPS, (steps - step) / (_DECAYING_SHARE * steps)),
    )
    table = None
    for videos, questions, answers in _batches(
        model, task, video, steps * batch, batch, seed, _TRAINING_DATA
    ):
        table = table or model.table(video, questions.shape[1])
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
    for videos, questions, answers in _batches(model, task, video, count, _BATCH, seed, _TEST_DATA):
        table = table or model.table(video, questions.shape[1])
        logits, _ = model(videos, questions, table)
        right += int((logits.argmax(-1) == answers).sum())
        asked += int((answers != UNASKED).sum())
    return round(right / asked, 4)


def _batches(
    model: Model, task: Task, video: Video, count: int, batch: int, seed: int, purpose: int
) -> Iterator[tuple[Tensor, ...]]:
    random = np.random.default_rng([seed, purpose, video.frames, video.height])
    device = model.readout.weight.device
    for done in range(0, count, _VIDEOS_AT_ONCE):
        parts = task.generate(random, min(_VIDEOS_AT_ONCE, count - done), video)
        yield from zip(*(torch.as_tensor(part, device=device).split(batch) for part in parts), strict=True)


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
