"""`convert`: from a checkpoint's name to a folder that holds it on another scheme."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from random import Random
from typing import Any

import torch

from mrope.analysis.devices import read_device
from mrope.analysis.footage import find_files
from mrope.conversion.distillation import Agreement, Distillation, trained_weights
from mrope.conversion.examples import Example, make_examples
from mrope.conversion.folder import Destination
from mrope.conversion.samples import Answered, answer, draw_sample, spread_out
from mrope.experiments.chat import Chat, find_checkpoint, read_dtype
from mrope.experiments.resuming import MAX_SEED, Progress
from mrope.integrations.hf import tower
from mrope.integrations.hf.loading import from_pretrained
from mrope.integrations.hf.patch import patch
from mrope.schemes import Scheme, load
from mrope.schemes.files import FilePath
from mrope.spec.numbers import check_int

MAX_STEPS, MIN_EXAMPLES, MAX_EXAMPLES = 1_000_000, 8, 4096
REPORT = "conversion.json"
_HOLD_OUT_EVERY = 8  # One example in so many is never trained on.
_MOST_HELD_OUT = 32
_SPREAD_SHARE = 0.5


@dataclass(frozen=True)
class Conversion:
    """Agreement with the original on held-out "text" and "pictures", before and after distillation."""

    folder: str
    before: dict[str, Agreement]
    after: dict[str, Agreement]


def convert(
    model: FilePath,
    to: Scheme | FilePath,
    out: FilePath,
    *,
    data: FilePath | Sequence[FilePath] = (),
    steps: int = 600,
    examples: int = 200,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    progress: Progress = lambda done, total, latest: None,
) -> Conversion:
    """Move a hub id or a folder to another scheme, distil it from its former self, and save it in `out`.

    `to` is the name of a variant, a `Scheme` or a saved one. `data` names images, videos and folders of
    them, to train on beside generated pictures. After an interruption, the same call resumes.
    """
    path, files, torch_device = find_checkpoint(model), find_files(data), read_device(device)
    scheme = _read_scheme(to, load(path))
    if files and scheme.rule is None:
        raise ValueError("data needs a model that takes pictures; got one for text alone")
    settings: dict[str, Any] = {
        "steps": check_int("steps", steps, 1, MAX_STEPS),
        "examples": check_int("examples", examples, MIN_EXAMPLES, MAX_EXAMPLES),
        "seed": check_int("seed", seed, 0, MAX_SEED),
        "dtype": read_dtype(dtype, torch_device),
    }
    destination = Destination(out, overwrite, [path, *files])
    chat = Chat.open(path, settings["dtype"], torch_device)
    texts = examples // 4 if chat.takes_images else examples
    dataset = make_examples(chat.tokenizer, files, examples - texts, texts, seed)
    identity = {
        **settings,
        "model": chat.digest(),
        "scheme": json.dumps(scheme.to_dict()),
        "data": _digest(dataset),
    }
    masters, before, after = _distil(chat, scheme, dataset, identity, destination, progress)

    # Loaded again, so that the weights that were not trained keep the precision of the checkpoint.
    processor = chat.processor
    del chat
    converted = patch(from_pretrained(path), scheme)
    with torch.no_grad():
        for name, weight in trained_weights(converted).items():
            weight.copy_(masters[name])
    result = Conversion(str(destination.folder), before, after)
    with destination.writing() as folder:
        converted.save_pretrained(folder)
        processor.save_pretrained(folder)
        report = {"settings": settings, "before": before, "after": after}
        (folder / REPORT).write_text(json.dumps(report, indent=1, default=asdict) + "\n", encoding="utf-8")
    return result


def _distil(
    chat: Chat,
    scheme: Scheme,
    examples: list[Example],
    identity: dict[str, Any],
    destination: Destination,
    progress: Progress,
) -> tuple[dict[str, torch.Tensor], dict[str, Agreement], dict[str, Agreement]]:
    seed, steps = identity["seed"], identity["steps"]
    saved = destination.read_state(identity) or {"answers": [], "training": None}
    answers, total = saved["answers"], len(examples) + steps
    run = Distillation(chat.model, scheme, steps)
    max_position = chat.model.config.get_text_config().max_position_embeddings

    def state() -> dict[str, Any]:
        return {"settings": identity, "answers": answers, "training": run.state_dict() if run.done else None}

    features: tower.Features = {}
    with tower.remembering(run.teacher, features), tower.remembering(run.student, features):
        for index in range(len(answers), len(examples)):
            progress(index, total, "the original answers the examples")
            answers.append(answer(chat, examples[index], seed + index))
            destination.save_state_if_due(state)
        training, held_out = _hold_out(list(map(Answered, examples, answers)))
        tests = {
            kind: [draw_sample(chat, Random(f"test {seed} {n}"), each, items) for n, each in enumerate(items)]
            for kind, items in held_out.items()
        }
        before = {kind: run.agreement(samples) for kind, samples in tests.items()}
        if saved["training"] is not None:
            run.load_state_dict(saved.pop("training"))
        while run.done < steps:
            random = Random(f"step {seed} {run.done}")
            sample = draw_sample(chat, random, training[run.done % len(training)], training)
            is_spread = scheme.rule is not None and random.random() < _SPREAD_SHARE
            positions = spread_out(scheme, sample.inputs, random, max_position) if is_spread else None
            divergence = run.step(sample, positions)
            destination.save_state_if_due(state)
            progress(len(examples) + run.done, total, f"step {run.done}, divergence {divergence:.3f}")
        after = {kind: run.agreement(samples) for kind, samples in tests.items()}
    return run.masters, before, after


def _hold_out(items: list[Answered]) -> tuple[list[Answered], dict[str, list[Answered]]]:
    by_kind = {
        "text": [item for item in items if item.example.picture is None],
        "pictures": [item for item in items if item.example.picture is not None],
    }
    held_out = {kind: own[::_HOLD_OUT_EVERY][:_MOST_HELD_OUT] for kind, own in by_kind.items() if own}
    taken = {id(item) for own in held_out.values() for item in own}
    return [item for item in items if id(item) not in taken], held_out


def _read_scheme(to: object, own: Scheme) -> Scheme:
    if not isinstance(to, Scheme | str | os.PathLike):
        raise ValueError(
            f"to must be the name of a variant, a Scheme or a saved one; got {type(to).__name__}"
        )
    scheme = own.variant(to) if isinstance(to, str) and not to.lower().endswith(".json") else load(to)
    if scheme == own:
        raise ValueError("the model is on that scheme already")
    return scheme


def _digest(examples: list[Example]) -> str:
    digest = hashlib.sha256()
    for each in examples:
        digest.update(each.question.encode() + (b"" if each.picture is None else each.picture.tobytes()))
    return digest.hexdigest()
