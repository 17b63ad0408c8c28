"""What computing each token once gains over the stock model: python -m benchmarks.deduplication"""

import argparse
import re
import sys
from functools import partial
from typing import Any

import torch
import transformers
from prefix_grouper import PrefixGrouper
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import mrope
from benchmarks import trainers
from benchmarks.meters import Measured, alternate, parse_options, prepare_heap
from benchmarks.subjects import SUBJECTS, Qwen, Sample
from benchmarks.timing import markdown_table
from examples import tiny

GROUP, FRAMES, ANSWER_TOKENS, QUESTION_TOKENS, PACKED_TOKENS = 8, 32, 128, 16, 32_768
# Frames, and the text after them. Most samples are short, as in chat data.
MIXED = [(0, 30), (1, 40), (0, 60), (1, 266), (1, 30), (1, 110), (0, 130), (0, 60)]
Results = dict[str, Measured]


def backward(model: Any, loss: torch.Tensor) -> torch.Tensor:
    """A gradient of the last layer. In bf16, rounding alone moves those of earlier ones by a third."""
    loss.backward()
    gradient = model.get_decoder().layers[-1].self_attn.v_proj.weight.grad
    model.zero_grad()
    return gradient


def compare(subject: Qwen, work: Any, seconds: float | None = None, **others: Any) -> Results:
    works = {"stock": partial(work, subject.stock), "ours": partial(work, subject.ours)} | others
    return alternate(works, subject.options.device, min(subject.options.seconds, seconds or float("inf")))


def answers(subject: Qwen, tokens: int, count: int = GROUP) -> tuple[Sample, list[Sample]]:
    prompt = subject.prompt(FRAMES // subject.options.shrink)
    return prompt, [subject.followed_by_text(prompt, tokens, seed) for seed in range(count)]


def train_on_a_group(subject: Qwen) -> Results:
    tokens = ANSWER_TOKENS // subject.options.shrink
    return train_on_completions(subject, *answers(subject, tokens))


def train_on_completions(subject: Qwen, prompt: Sample, rows: list[Sample]) -> Results:
    batch = subject.batch(rows)
    tokens = batch["input_ids"].shape[1] - prompt["input_ids"].shape[1]

    def loss(logits: torch.Tensor) -> torch.Tensor:
        return cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch["input_ids"][:, -tokens:].flatten())

    def step(model: Any) -> torch.Tensor:
        return backward(model, loss(model(**batch, use_cache=False, logits_to_keep=tokens + 1).logits))

    peer, logits = with_prefix_grouper(subject, prompt, batch, tokens)
    return compare(subject, step, **{"prefix-grouper": lambda: backward(peer, loss(logits()))})


def with_prefix_grouper(subject: Qwen, prompt: Sample, batch: Sample, tokens: int) -> tuple[Any, Any]:
    """The stock model as that package has it edited. It gets the prompt's media once, and its positions."""

    def sdpa(q: Any, k: Any, v: Any, padding: Any) -> torch.Tensor:
        mask = causal_lower_right(q.shape[2], k.shape[2])
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)

    model, length = tiny.twin(subject.stock), prompt["input_ids"].shape[1]
    grouper = PrefixGrouper([[length, *[tokens] * len(batch["input_ids"])]], subject.options.device)
    transformers.AttentionInterface.register(
        "grouped", lambda _, q, k, v, *__, **___: (grouper.forward(sdpa, q, k, v), None)
    )
    model.get_decoder().config._attn_implementation_internal = "grouped"

    def joined(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x[..., :1, :length], x[..., length:].flatten(-2)[..., None, :]], dim=-1)

    ids = mrope.load(model.config).positions(batch).ids.squeeze(0)
    row = subject.batch([prompt]) | {key: joined(batch[key]) for key in tiny.BY_TOKEN if key in batch}
    row |= {"position_ids": joined(ids), "use_cache": False}
    return model, lambda: model.lm_head(grouper.split_output(model.model(**row)[0], include_prefix_last=1)[2])


def first_token(subject: Qwen, questions: int) -> Results:
    batch = subject.batch(answers(subject, QUESTION_TOKENS, questions)[1])
    options = {"do_sample": True, "num_return_sequences": GROUP // questions, "max_new_tokens": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}

    def generate(model: Any) -> torch.Tensor:
        return model.generate(**copy_of(batch), **options).logits[0]

    return compare(subject, generate)


def copy_of(batch: Sample) -> Sample:
    """`generate` repeats the features in the very object that holds them."""
    encoded = {name: type(x)(**x) for name, x in batch.get("mm_encoder_outputs", {}).items()}
    return batch | ({"mm_encoder_outputs": encoded} if encoded else {})


def train_on_rows(subject: Qwen, sizes: list[tuple[int, int]], packs: bool = False) -> Results:
    samples = [
        subject.followed_by_text(subject.prompt(frames, seed), text, seed)
        for seed, (frames, text) in enumerate(sizes)
    ]
    batch = subject.batch(samples)
    is_ignored = (batch["attention_mask"] == 0) | (batch["input_ids"] == subject.stock.config.image_token_id)
    batch |= {"labels": batch["input_ids"].masked_fill(is_ignored, -100), "use_cache": False}
    peers = {}
    if packs:
        row = mrope.PackingCollator(subject.stock.config)(samples)
        row = {key: x.to(subject.options.device) if torch.is_tensor(x) else x for key, x in row.items()}
        peers["stock, packed"] = lambda: backward(subject.stock, subject.stock(**row).loss)
    return compare(subject, lambda model: backward(model, model(**batch).loss), seconds=25, **peers)


@torch.no_grad()
def decode(subject: Qwen) -> Results:
    """After prompts of two tokens, so that decoding is what is timed."""
    ids = torch.arange(20, 20 + 2 * GROUP, device=subject.options.device).view(GROUP, 2)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    options |= {
        "attention_mask": torch.ones_like(ids),
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return compare(subject, lambda model: model.generate(ids, **options).logits[0], seconds=10)


def packed_row(subject: Qwen, trains: bool, compiled: bool = False) -> Results:
    """Stock gets the tokens in equal rows. Our samples have unequal lengths, with the same mean."""
    lengths = [768, 1280] * (PACKED_TOKENS // 2048 // subject.options.shrink)
    ids = torch.randint(20, 250, (sum(lengths),), device=subject.options.device)
    packed = mrope.PackingCollator(subject.ours.config)([{"input_ids": each} for each in ids.split(lengths)])
    rows = {"input_ids": ids.view(len(lengths), -1), "use_cache": False}

    def work(model: Any, batch: Sample) -> Any:
        call = torch.compile(model.model) if compiled else model.model

        @torch.set_grad_enabled(trains)
        def run() -> None:
            hidden = call(**{key: value for key, value in batch.items() if key != "labels"})[0]
            if trains:
                backward(model, hidden.mean())

        if compiled:
            run()
        return run

    works = {"stock": work(subject.stock, rows), "ours": work(subject.ours, packed)}
    return alternate(works, subject.options.device, min(subject.options.seconds, 10))


BOTH = ("qwen", "smolvlm")
WORK = {
    "group": ("forward + backward, 8 completions on a video", train_on_a_group, BOTH),
    "samples": ("first token of 8 samples", partial(first_token, questions=1), BOTH),
    "questions": ("first token of 8 questions", partial(first_token, questions=GROUP), BOTH),
    "padding": ("forward + backward, 60% padding", partial(train_on_rows, sizes=MIXED), BOTH),
    "padding-packed": (
        "the same, beside packing",
        partial(train_on_rows, sizes=MIXED, packs=True),
        ("qwen",),
    ),
    "distinct": ("forward + backward, nothing to save", partial(train_on_rows, sizes=[(1, 110)] * 4), BOTH),
    "decode": ("8 decoding steps of 8 rows", decode, BOTH),
    "dpo": ("DPO step", trainers.dpo, BOTH),
    "grpo": ("GRPO step", trainers.grpo, BOTH),
    "grpo-4x2": (
        "GRPO step, one prompt in 2 micro-batches of 4",
        partial(trainers.grpo, micro_batch=4, accumulation=2),
        ("qwen",),
    ),
    "grpo-8x2": (
        "GRPO step, two prompts in 2 micro-batches of 8",
        partial(trainers.grpo, accumulation=2),
        ("qwen",),
    ),
    "grpo-8x2-whole": (
        "the same, with `steps_per_generation=1`",
        partial(trainers.grpo, accumulation=2, steps_per_generation=1),
        ("qwen",),
    ),
    "packed": ("forward, a packed row", partial(packed_row, trains=False), (*BOTH, "narrow")),
    "packed-train": ("forward + backward, a packed row", partial(packed_row, trains=True), ("narrow",)),
    "packed-compiled": ("the same, compiled", partial(packed_row, trains=True, compiled=True), ("narrow",)),
}
HEADER = [
    "Work",
    "Contender",
    "Token ratio",
    "Stock, s",
    "Time, s",
    "Speed-up",
    "Stock's peak, MB",
    "Peak, MB",
    "Difference",
    "Rounds",
]


def table_rows(title: str, results: Results, latest_call: str | None) -> list[list[object]]:
    """The ratio of tokens is the last forward pass's. The difference is that of a gradient or of logits."""
    counts = re.match(r"computed (\d+) of (\d+)", (latest_call or "").replace(",", ""))
    ratio, stock, rows = int(counts[2]) / int(counts[1]) if counts else 1, results.pop("stock"), []
    for name, other in results.items():
        difference = ""
        if stock.result is not None:
            error = (other.result.float() - stock.result.float()).norm() / stock.result.float().norm()
            assert error < 0.2, f"{name} computes something else: {error}"
            difference = f"{error:.1%}"
        times = [f"{stock.seconds:.3f}", f"{other.seconds:.3f}", f"{stock.seconds / other.seconds:.2f}x"]
        peaks = [f"{each.peak / 1e6:,.0f}" for each in (stock, other)]
        rows.append([title, name, f"{ratio:.2f}", *times, *peaks, difference, other.rounds])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--shrink", type=int, choices=[1, 4, 16], default=1, help="divides the long prompts")
    options = parse_options(parser)
    prepare_heap(options.device, share=0.5 / options.shrink)

    for name in options.models:
        subject, rows = SUBJECTS[name](options), []
        # One small round loads the kernels.
        subject.options = argparse.Namespace(**vars(options) | {"shrink": 16, "seconds": 0})
        train_on_rows(subject, [(1, 8), (0, 4)])
        subject.options = options
        for title, work, _ in (WORK[key] for key in options.work if name in WORK[key][2]):
            mrope.patch(subject.ours)  # It forgets the latest call.
            results = work(subject)
            latest_call = results["ours"].latest_call or mrope.describe(subject.ours).latest_call
            for row in table_rows(title, results, latest_call):
                print(name, *row, sep=" | ", file=sys.stderr, flush=True)
                rows.append(row)
        print(f"\n{name}, {options.dtype}, {options.device}\n\n{markdown_table(HEADER, rows)}")


if __name__ == "__main__":
    main()
