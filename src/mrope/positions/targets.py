"""The images that a model is about to generate, as in GLM-Image.

A sample's grids are those of the images in its prompt, and then those of its targets. The last target is
generated first, and a closing marker follows them all.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mrope.positions.arrays import Array, to_indices
from mrope.positions.blocks import BY_FRAME, item_block, text_block
from mrope.positions.cursor import follow_cursor
from mrope.positions.grids import merged_sides, read_grids
from mrope.positions.layout import Layout
from mrope.positions.limits import check_total
from mrope.positions.rule import Rule

Grids = list[list[int]]


def split_grids(
    batch: Mapping[str, object], samples: list[Array], rule: Rule, unit: str
) -> tuple[Grids, list[Grids]]:
    """The grids of all images in the prompts, and each sample's targets. `samples` holds token ids."""
    assert rule.image_markers is not None
    given = batch.get("image_grid_thw")
    grids = [] if given is None else read_grids("image_grid_thw", given)
    ends = accumulate(_read_counts(batch.get("images_per_sample"), len(grids), len(samples)), initial=0)
    sources: Grids = []
    targets = []
    for number, (tokens, (begin, end)) in enumerate(zip(samples, pairwise(ends), strict=True)):
        opened, closed = (np.count_nonzero(tokens == marker) for marker in rule.image_markers)
        ends_open = len(tokens) > 0 and tokens[-1] == rule.image_markers[0]
        if opened - closed != int(ends_open):
            raise ValueError(
                f"{unit} {number} must close each image, and may open one more with its last token; got "
                f"{opened} opening and {closed} closing markers. Generated tokens get their ids from "
                "the prompt's positions.window"
            )
        if closed > end - begin:
            raise ValueError(
                f"{unit} {number} must have a grid for each of its {closed} images; got {end - begin}"
            )
        sources += grids[begin : begin + closed]
        targets.append(grids[begin + closed : end][::-1])
    return sources, targets


def plan_targets(targets: list[Grids], starts: list[Any], rule: Rule, layout: Layout | None) -> Array:
    """`[3, samples, n]`: the ids of each sample's targets, and of as much text as makes them equally long."""
    sides = [[merged_sides(1, *grid[1:], rule.merge_size) for grid in own] for own in targets]
    counts = [sum(height * width for _, height, width in own) for own in sides]
    length = max(counts) + 1
    check_total("the images to generate", length * len(targets))
    samples = [
        [*(item_block(each, each[1] * each[2], BY_FRAME, layout) for each in own), text_block(length - count)]
        for own, count in zip(sides, counts, strict=True)
    ]
    return follow_cursor(samples, starts, 3, layout).ids.reshape(3, len(targets), length)


def _read_counts(value: object, grids: int, samples: int) -> list[int]:
    if value is None and (samples == 1 or not grids):
        return [grids] * samples
    counts = np.zeros(0) if value is None else to_indices("images_per_sample", value, grids)
    if counts.shape != (samples,) or counts.sum() != grids:
        raise ValueError(
            f"images_per_sample must divide the {grids} grids among the {samples} samples; got {value!r:.80}"
        )
    return [int(count) for count in counts]
