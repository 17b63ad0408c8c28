"""Whole-model work on drawn sizes, and on ten times as much: python -m benchmarks.sweep --seed N"""

import argparse
import sys
from functools import partial
from random import Random
from typing import Any

import torch
from transformers import DynamicCache

import mrope
from benchmarks.deduplication import Results, backward, compare, train_on_completions
from benchmarks.meters import alternate, parse_options, prepare_heap
from benchmarks.subjects import Qwen, Sample
from benchmarks.timing import markdown_table
from examples import tiny


class Small(Qwen):
    """Narrow enough for stock to finish the large inputs, and for our bookkeeping to show."""

    def build(self) -> Any:
        sizes = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 256}
        return tiny.model("qwen3_vl", num_attention_heads=4, num_key_value_heads=2, **sizes)


def draw_video(subject: Qwen, random: Random, length: int = 1) -> Sample:
    grid = length * random.randint(5, 9), 2 * random.randint(5, 9), 2 * random.randint(5, 9)
    return tiny.sample(subject.stock, random.randint(5, 40), grid, seed=random.randrange(2**31))


def continuations(subject: Qwen, random: Random, prompt: Sample, count: int, longest: int) -> list[Sample]:
    return [
        subject.followed_by_text(prompt, random.randint(2, longest), random.randrange(2**31))
        for _ in range(count)
    ]


def draw_chats(subject: Qwen, random: Random, count: int) -> list[Sample]:
    """Most are short, and every second has an image."""
    parts = (
        (int(8 + random.expovariate(1 / 80)), *[(1, 2 * random.randint(3, 9), 12)] * (index % 2), 5)
        for index in range(count)
    )
    return [tiny.sample(subject.stock, *each, seed=seed) for seed, each in enumerate(parts)]


def with_labels(sample: Sample) -> Sample:
    return sample | {"labels": sample["input_ids"].masked_fill(sample["mm_token_type_ids"] != 0, -100)}


def training_step(model: Any, batch: Sample) -> torch.Tensor:
    return backward(model, model(**batch | {"use_cache": False}).loss)


def train(subject: Qwen, samples: list[Sample]) -> Results:
    return compare(subject, partial(training_step, batch=subject.batch(list(map(with_labels, samples)))))


def group(subject: Qwen, random: Random, rows: int = 1, length: int = 1) -> Results:
    video = draw_video(subject, random, length)
    return train(subject, continuations(subject, random, video, rows * random.randint(5, 9), 90))


def grouper(subject: Qwen, random: Random, rows: int = 1, length: int = 1) -> Results:
    """prefix-grouper takes the place of stock, on completions of one length."""
    video, tokens = draw_video(subject, random, length), random.randint(20, 90)
    answers = [subject.followed_by_text(video, tokens, seed) for seed in range(rows * random.randint(5, 9))]
    found = train_on_completions(subject, video, answers)
    return found | {"stock": found["prefix-grouper"]}


def nested(subject: Qwen, random: Random, rows: int = 1) -> Results:
    videos = [draw_video(subject, random) for _ in range(rows)]
    questions = [each for video in videos for each in continuations(subject, random, video, 3, 30)]
    answers = [each for question in questions for each in continuations(subject, random, question, 3, 60)]
    return train(subject, random.sample(answers, len(answers)))


def padded(subject: Qwen, random: Random, rows: int = 1) -> Results:
    return train(subject, draw_chats(subject, random, rows * random.randint(7, 13)))


def distinct(subject: Qwen, random: Random, rows: int = 1, length: int = 1) -> Results:
    tokens, count = length * random.randint(150, 400), rows * random.randint(3, 6)
    return train(subject, [tiny.sample(subject.stock, 4, (1, 8, 12), tokens, seed=n) for n in range(count)])


def packed(subject: Qwen, random: Random, rows: int = 1) -> Results:
    """Stock gets the fastest of three ways: the packed row, a padded batch, or one sample at a time."""
    samples = list(map(with_labels, draw_chats(subject, random, rows * random.randint(7, 13))))
    collator = mrope.PackingCollator(subject.stock.config)

    def in_one_row(model: Any) -> torch.Tensor:
        return training_step(model, collator(samples))

    def one_by_one() -> None:
        for sample in samples:
            subject.stock(**sample, use_cache=False).loss.backward()
        subject.stock.zero_grad()

    in_a_batch = partial(training_step, subject.stock, subject.batch(samples))
    found = compare(subject, in_one_row, one_by_one=one_by_one, in_a_batch=in_a_batch)
    fastest = min((each for name, each in found.items() if name != "ours"), key=lambda each: each.seconds)
    return found | {"stock": fastest._replace(result=found["stock"].result)}


def answer(model: Any, batch: Sample, **options: Any) -> torch.Tensor:
    options |= {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "pad_token_id": 0}
    return model.generate(**batch, return_dict_in_generate=True, **options).logits[0][:, :200].clamp(min=-1e3)


def questions(subject: Qwen, random: Random, rows: int = 1, length: int = 1) -> Results:
    video = draw_video(subject, random, length)
    batch = tiny.batch(continuations(subject, random, video, rows * random.randint(5, 9), 30))
    return compare(subject, partial(answer, batch=batch))


def one_video(subject: Qwen, random: Random, length: int = 1, share: float = 0) -> Results:
    work = partial(answer, batch=subject.followed_by_text(draw_video(subject, random, 3 * length), 9, 0))
    if not share:
        return compare(subject, work)
    pruned = mrope.patch(tiny.twin(subject.stock), prune_video=share)
    works = {"stock": partial(work, subject.stock), "ours": partial(work, pruned)}
    found = alternate(works, subject.options.device, subject.options.seconds)
    return {name: each._replace(result=None) for name, each in found.items()}


@torch.no_grad()
def later_turn(subject: Qwen, random: Random, length: int = 1) -> Results:
    video, tokens = draw_video(subject, random, 3 * length), random.randint(10, 60)
    caches = {model: DynamicCache(config=model.config) for model in (subject.stock, subject.ours)}
    for model, cache in caches.items():
        model(**video, past_key_values=cache, logits_to_keep=1)
    ids = tiny.sample(subject.stock, tokens)["input_ids"]

    def turn(model: Any) -> torch.Tensor:
        logits = model(ids, past_key_values=caches[model], logits_to_keep=1).logits
        caches[model].crop(-tokens)
        return logits

    return compare(subject, turn)


@torch.no_grad()
def stream(subject: Qwen, random: Random, length: int = 1) -> Results:
    """Stock adds the frame to a cache of the same length, and has no eviction to do."""
    frames, side = length * random.randint(10, 24), 2 * random.randint(5, 9)
    frame = tiny.sample(subject.stock, 6, (1, side, side))
    window, cache = mrope.StreamingCache(subject.ours, frames), DynamicCache(config=subject.stock.config)
    subject.ours(**tiny.sample(subject.stock, 20), past_key_values=window)
    subject.stock(tiny.sample(subject.stock, 20)["input_ids"], past_key_values=cache)
    placed = frame | {"position_ids": mrope.load(subject.stock.config).positions(frame).ids}
    del placed["attention_mask"]

    def add_frame(model: Any, undo: bool = True) -> None:
        if model is subject.ours:
            window.start_frame()
            model(**frame, past_key_values=window, logits_to_keep=1)
        else:
            model(**placed, past_key_values=cache, logits_to_keep=1)
            if undo:
                cache.crop(-frame["input_ids"].shape[1])

    for index in range(frames):
        add_frame(subject.ours)
        add_frame(subject.stock, undo=index == 0)
    return compare(subject, add_frame)


# Each with the sizes that it multiplies by ten, in turn.
WORK = {
    "group": (group, ("rows", "length")),
    "grouper": (grouper, ("rows", "length")),
    "nested": (nested, ("rows",)),
    "padded": (padded, ("rows",)),
    "packed": (packed, ("rows",)),
    "distinct": (distinct, ("rows", "length")),
    "questions": (questions, ("rows", "length")),
    "video": (one_video, ("length",)),
    "pruned": (partial(one_video, share=0.75), ("length",)),
    "turn": (later_turn, ("length",)),
    "stream": (stream, ("length",)),
}
HEADER = ["Work", "Ten times the", "Baseline, ms", "Ours, ms", "Speed-up", "Peak, MB", "Ours", "Rounds"]


def row(results: Results) -> list[object]:
    stock, ours = results["stock"], results["ours"]
    if stock.result is not None:
        error = (ours.result.float() - stock.result.float()).norm() / stock.result.float().norm()
        assert error < 0.2, f"the patched model computes something else: {error}"
    times = (f"{1e3 * each.seconds:,.1f}" for each in (stock, ours))
    peaks = (f"{each.peak / 1e6:,.0f}" for each in (stock, ours))
    return [*times, f"{stock.seconds / ours.seconds:.2f}x", *peaks, ours.rounds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the sizes")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    options = parse_options(parser)
    prepare_heap(options.device, share=0.2)
    subject, rows = Small(options), []
    subject.options = argparse.Namespace(**vars(options) | {"seconds": 0})
    padded(subject, Random(0))  # It loads the kernels.
    subject.options = options
    for name in options.work:
        work, sizes = WORK[name]
        for size in ("", *sizes):
            results = work(subject, Random(f"{options.seed} {name}"), **{size: 10} if size else {})
            rows.append([name, size, *row(results)])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print(markdown_table(HEADER, rows))


if __name__ == "__main__":
    main()
