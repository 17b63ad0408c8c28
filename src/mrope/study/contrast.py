"""`contrast`: how well the best-placed key stands out along each axis. It needs no training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mrope.analysis.prompts import Item, build_batch, check_size
from mrope.analysis.specs import letters
from mrope.positions.segments import Video, place
from mrope.schemes import Scheme
from mrope.spec import AXIS_NAMES, Spec
from mrope.spec.numbers import check_int, check_list
from mrope.study.encodings import ROTATIONS, Layouts, layout_of, read_schemes
from mrope.study.tasks import Array

FRAMES, SIDE = (16, 64, 256, 1024, 4096), 16
MAX_FRAMES, MAX_SIDE, MAX_LENGTHS = 2**14, 256, 8
_TIMESTAMP_TOKENS = 10  # Qwen3-VL's two markers and "<100.5 seconds>".


@dataclass(frozen=True)
class Contrast:
    """A key's lead in logits over its closest rival on one axis, and its share of attention among them."""

    margin: float
    share: float


def contrast(
    layouts: Layouts = tuple(ROTATIONS), frames: Sequence[int] = FRAMES, side: int = SIDE
) -> dict[str, dict[str, dict[int, Contrast]]]:
    """By layout, axis and number of frames. A frame is `side` x `side` tokens, and lasts a second.

    All keys are one vector of ones, and the query is the key in the middle of the last frame. Its rivals are
    the keys that differ from it in frame alone (t), in row alone (h) or in column alone (w).
    """
    counts = [
        check_int("each of frames", n, 2, MAX_FRAMES) for n in check_list("frames", frames, 1, MAX_LENGTHS)
    ]
    side = check_int("side", side, 2, MAX_SIDE)
    check_size(max(counts) * (side**2 + _TIMESTAMP_TOKENS))
    contrasts: dict[str, dict[str, dict[int, Contrast]]] = {}
    for name, scheme in read_schemes(layouts)[0].items():
        if isinstance(scheme, str):
            raise ValueError(f"{scheme!r} rotates nothing, so it can be measured only by training")
        contrasts[name] = {axis: {} for axis in AXIS_NAMES}
        for count in counts:
            ids, middle = _video_ids(scheme, count, side), side // 2
            spec = scheme.text.at_length(ids.max() + 1)
            lines = ids[:, :, middle, middle], ids[:, -1, :, middle], ids[:, -1, middle]
            for axis, line, target in zip(AXIS_NAMES, lines, (count - 1, middle, middle), strict=True):
                offsets = np.delete(line, target, 1) - line[:, [target]]
                heads = (_in_head(spec, row, offsets) for row in dict.fromkeys(letters(spec)))
                contrasts[name][axis][count] = max(heads, key=lambda head: head.share)
    return contrasts


def _video_ids(scheme: Scheme, frames: int, side: int) -> Array:
    """`[axes, frames, side, side]`, by the model's own rule if it has one."""
    if scheme.rule is None or scheme.tile_side:
        ids = place([Video(frames, side, side)], layout=layout_of(scheme)).ids
    else:
        gaps = (_TIMESTAMP_TOKENS,) * (frames - 1) if scheme.rule.video_time == "timestamps" else ()
        batch = build_batch(scheme.rule, [Item("video", frames, side, side, 1.0, gaps)])
        ids = scheme.positions(batch).ids[:, batch["mm_token_type_ids"] != 0]
    return ids.double().reshape(3, frames, side, side).numpy()


def _in_head(spec: Spec, axes: str, offsets: Array) -> Contrast:
    """A pair of ones adds 2 cos(angle) to the dot product, and attention divides that by sqrt(head_dim)."""
    lost = np.zeros(offsets.shape[1])
    for axis, frequency in zip(axes, spec.frequencies, strict=True):
        if axis in AXIS_NAMES:
            lost += 2 - 2 * np.cos(frequency * offsets[AXIS_NAMES.index(axis)])
    leads = lost * spec.amplitude**2 / math.sqrt(spec.head_dim)
    return Contrast(float(leads.min()), float(1 / (1 + np.exp(-leads).sum())))
