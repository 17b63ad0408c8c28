"""Checking someone else's position rule on a few prompts, and naming what it does differently."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mrope.analysis.formatting import format_error
from mrope.analysis.prompts import Item, build_batch, spans, text
from mrope.schemes import Scheme
from mrope.verification.report import Fault

PlaceFunction = Callable[[dict[str, Tensor]], Any]

# Whole, under one, over one, and 1.2 frames a second, where fp32 and fp64 round a frame's time differently.
_SECONDS = (1.0, 0.75, 1.5, 2 / 1.2)
_SAME = 1e-3  # Fractional positions are fp32, and no rule has steps this fine.


def prompts(scheme: Scheme) -> list[list[Item]]:
    """Each video is longer than it is wide, so that its time decides where the next text goes."""
    if scheme.rule is None:
        return [[text(7)]]
    if side := scheme.tile_side:
        return [
            [
                text(2),
                Item("image", 1, side, side),
                text(3),
                Item("video", 3, side, side, gaps=(4, 4)),
                text(2),
            ]
        ]
    gaps = (4,) * 5 if scheme.rule.video_time == "timestamps" else ()
    wide, tall = Item("image", 1, 2, 3), Item("image", 1, 5, 2)
    videos = [Item("video", 6, 2, 3, seconds, gaps) for seconds in _SECONDS]
    if scheme.rule.video_time != "seconds":
        del videos[1:]
    return [
        [text(2), wide, text(3), tall, text(2)],
        *([text(2), video, text(3), tall, text(2)] for video in videos),
    ]


def placement_faults(scheme: Scheme, place: PlaceFunction) -> list[Fault]:
    """The first example of each cause."""
    if not callable(place):
        raise ValueError(f"positions must be a function of a batch; got {type(place).__name__}")
    faults: dict[str, Fault] = {}
    for items in prompts(scheme):
        wanted = _own_ids(scheme, items)
        found = _their_ids(place, build_batch(scheme.rule, items), wanted)
        if not _agree(found, wanted):
            for fault in _compare(scheme, items, found, wanted):
                faults.setdefault(fault.cause, fault)
    return list(faults.values())


def _own_ids(scheme: Scheme, items: list[Item]) -> Tensor:
    return scheme.positions(build_batch(scheme.rule, items)).ids[:, 0].double()


def _their_ids(place: PlaceFunction, batch: dict[str, Tensor], wanted: Tensor) -> Tensor:
    try:
        ids = torch.as_tensor(place(batch)).cpu().double()
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"the position function did not turn a batch into ids ({format_error(error)})"
        ) from error
    shape = [len(wanted), 1, wanted.shape[1]]
    if list(ids.shape) != shape:
        raise ValueError(f"the position function must return ids of shape {shape}; got {list(ids.shape)}")
    return ids[:, 0]


def _compare(scheme: Scheme, items: list[Item], found: Tensor, wanted: Tensor) -> Iterator[Fault]:
    """Each item is judged from its own first token, so that one fault is not blamed on all that follows."""
    before, their_end, our_end = None, 0.0, 0.0
    for item, span in zip(items, spans(items), strict=True):
        theirs, ours = (_from_first(ids[:, span]) for ids in (found, wanted))
        if item.kind == "video" and not _agree(theirs[0], ours[0]):
            floored = [replace(each, seconds=float(int(each.seconds))) for each in items]
            timed = (
                f" at {item.seconds:.3g} s a frame" if scheme.rule and scheme.rule.tokens_per_second else ""
            )
            times = f"{timed}, frames are at times {_times(theirs, item)}, not {_times(ours, item)}"
            if _agree(theirs[0], _from_first(_own_ids(scheme, floored)[:, span])[0]):
                yield Fault("time_rounded", f"time is rounded early, to whole seconds a frame:{times}")
            else:
                yield Fault("video_time", f"wrong video time:{times.removeprefix(',')}")
            theirs, ours = theirs[1:], ours[1:]
        if not _agree(theirs, ours):
            token = span.start + int((~torch.isclose(theirs, ours, 0, _SAME)).any(0).nonzero()[0])
            yield Fault("grid", f"wrong layout within {item.kind}: {_contrast(token, found, wanted)}")

        first = found[:, span.start]
        if not _agree(first - their_end, wanted[:, span.start] - our_end):
            if before == "video" and first[0] <= their_end:
                message = f"the video reaches {their_end:g}, and the text after it starts at {first[0]:g}"
                yield Fault("text_inside_video", f"text falls inside the video's time: {message}")
            else:
                where = f"{item.kind} after {before}" if before else "the prompt"
                yield Fault(
                    "start", f"{where} starts at the wrong position: {_contrast(span.start, found, wanted)}"
                )
        before, their_end, our_end = item.kind, float(found[:, span].max()), float(wanted[:, span].max())


def _agree(theirs: Tensor, ours: Tensor) -> bool:
    return torch.allclose(theirs, ours, rtol=0, atol=_SAME)


def _from_first(ids: Tensor) -> Tensor:
    return ids - ids[:, :1]


def _times(ids: Tensor, video: Item) -> str:
    stride = video.height * video.width + max(video.gaps, default=0)
    return _listed(ids[0, ::stride])


def _contrast(token: int, found: Tensor, wanted: Tensor) -> str:
    return f"token {token} is at ({_listed(found[:, token])}), not ({_listed(wanted[:, token])})"


def _listed(values: Tensor) -> str:
    return ", ".join(f"{value:.5g}" for value in values.tolist())
