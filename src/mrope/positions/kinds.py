"""What each token stands for, where a batch has no `mm_token_type_ids` to say so."""

from collections.abc import Sequence

import numpy as np

from mrope.positions.arrays import Array
from mrope.positions.rule import Rule

TEXT, IMAGE, VIDEO, AUDIO = range(4)  # The values of mm_token_type_ids.


def kinds_of_tokens(ids: Array, rule: Rule | None, bounds: Sequence[int] = ()) -> Array:
    """The kinds of `[batch, seq]` token ids. `bounds` are those of the samples in a packed row."""
    kinds = np.zeros(ids.shape, np.int8)
    if rule is None:
        return kinds
    if rule.image_markers is not None:
        kinds[_follows_opening(ids, rule.image_markers, bounds) & (ids != rule.image_markers[0])] = IMAGE
        return kinds
    kinds[ids == rule.image_token_id] = IMAGE
    if rule.video_token_id is not None:
        kinds[ids == rule.video_token_id] = VIDEO
    if rule.audio_token_id is not None:
        kinds[ids == rule.audio_token_id] = AUDIO
    if rule.video_markers is not None:
        kinds[_follows_opening(ids, rule.video_markers, bounds) & (kinds == IMAGE)] = VIDEO
    return kinds


def _follows_opening(ids: Array, markers: tuple[int, int], bounds: Sequence[int]) -> Array:
    """Whether the latest marker up to each token is the opening one."""
    opens: Array = ids == markers[0]
    if not opens.any():
        return opens
    is_marker = opens | (ids == markers[1])
    # A sample that was cut short leaves its item open, and that must not reach the next one.
    is_marker[:, [bound for bound in bounds if bound < ids.shape[1]]] = True
    last_marker = np.maximum.accumulate(is_marker * np.arange(ids.shape[1]), axis=1)
    return np.take_along_axis(opens, last_marker, axis=1)
