"""Checking someone else's position rule: single prompts, padded batches and decoding offsets."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mrope.analysis.formatting import format_count, format_error
from mrope.analysis.prompts import Item
from mrope.schemes import Scheme
from mrope.verification.cases import Batch, Case
from mrope.verification.prompt_faults import (
    describe_tokens,
    expected_ids,
    format_steps,
    id_errors,
    prompt_faults,
)
from mrope.verification.report import Fault, Report

PlaceFunction = Callable[[Batch], Any]
_TIME_CAUSES = {"time_rounded", "time_precision", "shared_timing"}


class Answer(NamedTuple):
    ids: Tensor  # float64 [axes, batch, seq]
    deltas: Tensor | None  # float64 [batch]


def read_answer(source: str, scheme: Scheme, case: Case, ids: Tensor, deltas: Tensor | None) -> Answer:
    shape = [scheme.axes, *case.batch["input_ids"].shape]
    if list(ids.shape) != shape:
        raise ValueError(f"{source} must give ids of shape {shape}; got {list(ids.shape)}")
    if deltas is not None and deltas.numel() != len(case.rows):
        raise ValueError(f"{source} must give one delta a row, {len(case.rows)}; got {list(deltas.shape)}")
    for values in (ids, deltas):
        if values is not None and (values.is_complex() or not values.double().abs().lt(2**63).all()):
            raise ValueError(f"{source} must give finite, real positions below 2^63")
    return Answer(ids.cpu().double(), None if deltas is None else deltas.cpu().double().flatten())


def collect_answers(
    place: PlaceFunction, scheme: Scheme, cases: list[Case], report: Report
) -> dict[str, Answer]:
    """A function may take one prompt at a time, as a server's does. The report then says so."""
    if not callable(place):
        raise ValueError(f"positions must be a function of a batch; got {type(place).__name__}")
    answers = {}
    for case in cases:
        try:
            answers[case.name] = read_answer("the position function", scheme, case, *_call(place, case))
        except ValueError as error:
            if not case.is_padded:
                raise
            report.skipped.append(f"the {case.label} batch: {error}")
    return answers


def check_positions(report: Report, scheme: Scheme, cases: list[Case], answers: Mapping[str, Answer]) -> None:
    prompts = [case for case in cases if not case.is_padded]
    batches = [case for case in cases if case.is_padded and case.name in answers]
    alone = {tuple(case.rows[0]): answers[case.name].ids[:, 0] for case in prompts}
    faults = [fault for items, ids in alone.items() for fault in prompt_faults(scheme, list(items), ids)]
    for case in batches:
        faults += _batch_faults(scheme, case, answers[case.name].ids, alone)
    # Such a model's generated tokens follow grids, not an offset.
    generates_images = bool(scheme.rule and scheme.rule.image_markers)
    with_deltas = [
        case for case in prompts + batches if answers[case.name].deltas is not None and not generates_images
    ]
    for case in with_deltas:
        faults += _offset_faults(scheme, case, answers[case.name])
    report.faults += _largest(faults)

    if generates_images:
        media = "of text and images"
    else:
        media = "with images, several videos and an hour's video" if scheme.rule else "of text"
    parts = [f"position ids of {format_count(len(prompts), 'prompt')} {media}"]
    parts += [f"a {case.label} batch" for case in batches]
    if with_deltas:
        parts.append("decoding offsets")
    elif not generates_images:
        report.skipped.append("decoding offsets: no deltas came with the ids")
    report.checked.append("; ".join(parts))


def _call(place: PlaceFunction, case: Case) -> tuple[Tensor, Tensor | None]:
    try:
        result = place({key: value.clone() for key, value in case.batch.items()})
        ids, deltas = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        return torch.as_tensor(ids), None if deltas is None else torch.as_tensor(deltas)
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"the position function did not turn a batch into ids ({format_error(error)})"
        ) from error


def _real_rows(case: Case, ids: Tensor) -> list[Tensor]:
    return [ids[:, row, mask] for row, mask in enumerate(case.batch["attention_mask"].bool())]


def _batch_faults(
    scheme: Scheme, case: Case, ids: Tensor, alone: Mapping[tuple[Item, ...], Tensor]
) -> Iterator[Fault]:
    """Against the port's own ids for each row alone. A row may move as a whole: attention can't see that."""
    for row, (items, found) in enumerate(zip(case.rows, _real_rows(case, ids), strict=True)):
        wanted = alone.get(tuple(items), expected_ids(scheme, items))
        wanted = wanted + (found[0, 0] - wanted[0, 0])
        if (errors := id_errors(found, wanted)).any():
            message = (
                f"row {row} of a {case.label} batch is not placed as it is alone: "
                f"{describe_tokens(found, wanted, errors)}"
            )
            yield Fault("batch", message, float(errors.max()))


def _offset_faults(scheme: Scheme, case: Case, answer: Answer) -> Iterator[Fault]:
    """Rows whose ids are wrong are left out, since their offsets follow from that."""
    assert answer.deltas is not None
    rows = _real_rows(case, answer.ids)
    placed = scheme.positions(case.batch)
    wanted = _real_rows(case, placed.ids.double())
    shifts = [theirs[0, 0] - ours[0, 0] for theirs, ours in zip(rows, wanted, strict=True)]
    judged = torch.tensor(
        [not id_errors(rows[row] - shifts[row], ours).any() for row, ours in enumerate(wanted)]
    )
    nexts = placed.next + torch.stack(shifts)
    # Decoders add the delta to a count of the tokens so far, some without the padding and some with it.
    mask = case.batch["attention_mask"]
    readings = (answer.deltas + length for length in (mask.sum(1), mask.shape[1]))
    found = min(readings, key=lambda reading: int((id_errors(reading, nexts) * judged).count_nonzero()))
    if (errors := id_errors(found, nexts) * judged).any():
        row, steps = int(errors.argmax()), float(errors.max())
        where = f"row {row} of a {case.label} batch" if case.is_padded else "a prompt"
        message = (
            f"decoding goes on {format_steps(steps)} off: after {where}, the delta {answer.deltas[row]:g} "
            f"puts the next token at {found[row]:g}, not {nexts[row]:g}"
        )
        yield Fault("decoding_offset", message, steps)


def _largest(faults: list[Fault]) -> list[Fault]:
    """The largest example of each cause. In a short video, a fault of timing can look like mere rounding."""
    if any(fault.cause in _TIME_CAUSES for fault in faults):
        faults = [fault for fault in faults if fault.cause != "video_time" or (fault.steps or 0) > 1]
    causes = dict.fromkeys(fault.cause for fault in faults)
    return [
        max((fault for fault in faults if fault.cause == cause), key=lambda fault: fault.steps or 0)
        for cause in causes
    ]
