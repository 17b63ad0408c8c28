"""A vLLM request's positions and decoding offset."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mrope.positions.kinds import IMAGE, VIDEO, kinds_of_tokens
from mrope.schemes import Scheme

TIMING_KEY = "second_per_grid_ts"
_KINDS = {"image": IMAGE, "video": VIDEO}


def place_request(scheme: Scheme, tokens: Sequence[int], features: Sequence[Any]) -> tuple[Tensor, int]:
    """ids `[3, tokens]`, and what to add to a later token's index. `features` are its images and videos."""
    kinds = kinds_of_tokens(np.array([tokens], np.int64), scheme.rule)
    # A placeholder that was typed or sampled stands outside every item's range, and is text.
    types = np.zeros_like(kinds)
    batch: dict[str, Any] = defaultdict(list)
    for feature in sorted(features, key=lambda each: each.mm_position.offset):
        span = slice(feature.mm_position.offset, feature.mm_position.offset + feature.mm_position.length)
        types[0, span] = np.where(kinds[0, span] == _KINDS[feature.modality], kinds[0, span], 0)
        for key in (f"{feature.modality}_grid_thw", TIMING_KEY):
            if key in feature.data:
                batch[key].append(feature.data[key].data.tolist())
    positions = scheme.positions({**batch, "mm_token_type_ids": types})
    return positions.ids[:, 0], int(positions.deltas)
