"""Finding a call's video tokens, and ranking them as in Efficient Video Sampling (arXiv 2510.14624)."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mrope.integrations.hf import media
from mrope.integrations.hf.inputs import Inputs
from mrope.positions.arrays import Array
from mrope.positions.kinds import IMAGE, VIDEO
from mrope.positions.rule import Rule

# Between two frames stands a time or a number. Fewer tokens than this stand between the tiles of one image.
_LEAST_TOKENS_BETWEEN_FRAMES = 5
_COMPARED_AT_ONCE = 2048


@torch.compiler.disable  # type: ignore[untyped-decorator]
def find_videos(inputs: Inputs, rule: Rule, embedding: Any) -> tuple[Array, ...]:
    """For each video, `[frames, tokens]` indices into the flattened batch."""
    kinds = media.token_kinds(inputs, rule, embedding)
    if rule.tile_side:
        return _find_lone_tiles(kinds == IMAGE, rule.tile_side**2)
    tokens, video = np.flatnonzero(kinds == VIDEO), media.VIDEOS
    if not len(tokens):
        return ()
    sizes, frames = video.sizes(inputs, rule), video.read_grids(inputs)[:, 0] // rule.temporal_merge_size
    if sizes.sum() != len(tokens):
        raise ValueError(
            f"with prune_video, each video must come in one call with its {video.grids}; got {len(tokens)} "
            f"of {sizes.sum()} tokens. The model cuts a long prefill into pieces by itself"
        )
    parts = np.split(tokens, sizes.cumsum()[:-1])
    return tuple(part.reshape(count, -1) for part, count in zip(parts, frames, strict=True))


def _find_lone_tiles(is_tile: Array, size: int) -> tuple[Array, ...]:
    """These models get no sign of what is video. The tiles of a row that stand alone are its frames."""
    videos = []
    for row, own in enumerate(is_tile):
        if own.sum() % size:
            raise ValueError(
                "with prune_video, a call must not begin or end inside a frame; got one that does"
            )
        tiles = np.flatnonzero(own).reshape(-1, size) + row * len(own)
        is_far = np.pad(tiles[1:, 0] - tiles[:-1, -1] > _LEAST_TOKENS_BETWEEN_FRAMES, 1, constant_values=True)
        if len(tiles) and len(frames := tiles[is_far[:-1] & is_far[1:]]):
            videos.append(frames)
    return tuple(videos)


def least_changed(features: Tensor, video: Array, share: float) -> Tensor:
    """The indices of that share of a video's tokens, and of none in its first frame."""
    tokens = torch.from_numpy(video).to(features.device)
    count = min(round(share * video.size), video.size - video.shape[1])
    if not count:
        return tokens[:0, 0]
    step = max(_COMPARED_AT_ONCE // video.shape[1], 1)
    blocks = (features[tokens[first : first + step + 1]] for first in range(0, len(tokens) - 1, step))
    changes = torch.cat([_change(block[:-1], block[1:]) for block in blocks])
    return tokens[1:].flatten()[changes.flatten().argsort(stable=True)[:count]]


class StreamHistory:
    """A stream can't see ahead, so a new frame's tokens are ranked among those of the frames before it."""

    def __init__(self, window: int) -> None:
        self._window, self._since_whole = window, 0
        self._previous: Tensor | None = None
        self._changes: deque[Tensor] = deque(maxlen=window)

    def least_changed(self, features: Tensor, video: Array, share: float) -> Tensor:
        frames = torch.from_numpy(video).to(features.device)
        return torch.cat([tokens[self._choose(features[tokens], share)] for tokens in frames])

    def _choose(self, frame: Tensor, share: float) -> Tensor:
        previous, self._previous = self._previous, frame
        self._since_whole += 1
        # The window must always hold one whole frame, or what never changes would leave it.
        if previous is None or previous.shape != frame.shape or self._since_whole >= self._window:
            self._since_whole = 0
            return frame.new_zeros(0, dtype=torch.long)
        self._changes.appendleft(_change(previous, frame))
        changes = torch.cat(list(self._changes))
        least = changes.argsort(stable=True)[: round(share * len(changes))]
        return least[least < len(frame)]


def _change(before: Tensor, after: Tensor) -> Tensor:
    return 1 - torch.nn.functional.cosine_similarity(before.float(), after.float(), dim=-1)
