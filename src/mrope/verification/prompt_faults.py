"""Why a port's ids for one prompt are not the model's, and by how many steps."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from mrope.analysis.prompts import Item, build_batch, spans
from mrope.schemes import Scheme
from mrope.verification.report import Fault

_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


def expected_ids(scheme: Scheme, items: list[Item]) -> Tensor:
    return scheme.positions(build_batch(scheme.rule, items)).ids[:, 0].double()


def id_errors(found: Tensor, wanted: Tensor) -> Tensor:
    """How far each id is off. Fractional ids are fp32, and no rule has steps as fine as its rounding."""
    errors = (found - wanted).abs()
    return errors * (errors > 1e-3 + min(2**-21 * float(wanted.abs().max()), 0.25))


def format_steps(steps: float) -> str:
    return f"{steps:,.6g} step{'' if steps == 1 else 's'}"


def describe_tokens(found: Tensor, wanted: Tensor, errors: Tensor, first: int = 0) -> str:
    """`errors` are those of the tokens from `first` on. The worst of them is the example."""
    by_token = errors.amax(0)
    token = first + int(by_token.argmax())
    return f"{_count(by_token, 'tokens')}; {_describe_token(token, found, wanted)}"


def prompt_faults(scheme: Scheme, items: list[Item], found: Tensor) -> Iterator[Fault]:
    """Each item is judged from its own first token, so that one fault is not blamed on all that follows."""
    wanted = expected_ids(scheme, items)
    if not id_errors(found, wanted).any():
        return
    before, their_end, our_end = None, 0.0, 0.0
    for index, (item, span) in enumerate(zip(items, spans(items), strict=True)):
        first, our_first = found[:, span.start], wanted[:, span.start]
        errors = id_errors(found[:, span] + (our_first - first)[:, None], wanted[:, span])
        if item.kind == "video" and _by_frame(errors[0], item).any():
            yield _time_fault(scheme, items, index, found)
            errors[0] = 0
        if errors.any():
            tokens = describe_tokens(found, wanted, errors, span.start)
            yield Fault("grid", f"wrong layout within {item.kind}: {tokens}", float(errors.max()))

        if steps := float(id_errors(first - their_end + our_end, our_first).max()):
            if before == "video" and first[0] <= their_end:
                message = (
                    f"text falls inside the video's time, {format_steps(steps)} early: the video reaches "
                    f"{their_end:g}, and the text after it starts at {first[0]:g}"
                )
                yield Fault("text_inside_video", message, steps)
            else:
                where = f"{item.kind} after {before}" if before else "the prompt"
                example = _describe_token(span.start, found, wanted)
                yield Fault("start", f"{where} starts {format_steps(steps)} off: {example}", steps)
        before, their_end, our_end = item.kind, float(found[:, span].max()), float(wanted[:, span].max())


def _time_fault(scheme: Scheme, items: list[Item], index: int, found: Tensor) -> Fault:
    video, span = items[index], spans(items)[index]

    def times(ids: Tensor) -> Tensor:
        return _by_frame(ids[0, span], video) - ids[0, span.start]

    def at(seconds: float) -> Tensor:
        return times(
            expected_ids(scheme, [*items[:index], replace(video, seconds=seconds), *items[index + 1 :]])
        )

    theirs, ours = times(found), at(video.seconds)
    errors = id_errors(theirs, ours)
    steps, frame = float(errors.max()), int(errors.argmax())
    rate = scheme.rule.tokens_per_second if scheme.rule else None
    timed = f"at {video.seconds:.4g} s a frame, " if rate else ""
    example = f"frame {frame} is at time {theirs[frame]:g}, not {ours[frame]:g}"

    def fault(cause: str, headline: str) -> Fault:
        return Fault(cause, f"{headline}: {timed}{_count(errors, 'frames')}; {example}", steps)

    if rate:
        first_video = next(item for item in items if item.kind == "video")
        if not id_errors(theirs, at(int(video.seconds))).any():
            return fault("time_rounded", "time is rounded early, to whole seconds a frame")
        if not id_errors(theirs, at(first_video.seconds)).any():
            return fault("shared_timing", "a later video gets the first one's frame rate")
        for name, dtype in _NARROW.items() if steps > 1 else ():
            seconds = torch.tensor(video.seconds, dtype=dtype)
            products = (torch.arange(video.frames) * (seconds * rate)).double()
            if any((theirs - guess).abs().max() <= 1 for guess in (at(float(seconds)), products)):
                return fault("time_precision", f"timing is held in 16 bits, as {name} would hold it")
    return fault("video_time", "frame times are rounded in another way" if steps <= 1 else "wrong video time")


def _by_frame(values: Tensor, video: Item) -> Tensor:
    return values[:: video.height * video.width + max(video.gaps, default=0)]


def _count(errors: Tensor, what: str) -> str:
    wrong = int(errors.count_nonzero())
    verb, reach = ("is", "by") if wrong == 1 else ("are", "by up to")
    return f"{wrong:,} of {len(errors):,} {what} {verb} off {reach} {format_steps(float(errors.max()))}"


def _describe_token(token: int, found: Tensor, wanted: Tensor) -> str:
    theirs, ours = (", ".join(f"{value:g}" for value in ids[:, token].tolist()) for ids in (found, wanted))
    return f"token {token} is at ({theirs}), not ({ours})"
