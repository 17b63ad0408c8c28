"""Finding the distinct tokens of a batch, on the host. It knows tokens only as rows of integers."""

from typing import NamedTuple

import numpy as np

from mrope.positions.arrays import Array


class Distinct(NamedTuple):
    """A batch as one row of segments. A segment is what one of its rows adds to the prefix that it shares."""

    kept: Array  # For each token of the row, its index in the flattened batch.
    places: Array  # `[batch, seq]`: each token's place in the row. Padding has its nearest real token's.
    lengths: list[int]
    paths: list[Array]  # For each segment, the places of its prefix and then of its own tokens.


def find_distinct(keys: Array | None, real: Array) -> Distinct:
    """Two rows share their real tokens as far as `keys`, `[batch, seq, n]`, agree. Each row needs one."""
    rows, width = real.shape
    columns = [np.flatnonzero(row) for row in real]
    tokens = [] if keys is None else [keys[row, columns[row]] for row in range(rows)]
    # In sorted order, no earlier row has more in common with a row than the one right before it.
    order = sorted(range(rows), key=lambda row: tokens[row].tobytes()) if tokens else list(range(rows))

    places = np.empty((rows, width), np.int64)
    kept, lengths, paths = [], [], []
    path, count = np.empty(0, np.int64), 0
    for earlier, row in zip([None, *order], order, strict=False):
        shared = _common_length(tokens[earlier], tokens[row]) if tokens and earlier is not None else 0
        new = len(columns[row]) - shared
        path = np.concatenate([path[:shared], np.arange(count, count + new)])
        places[row] = path[np.maximum(real[row].cumsum() - 1, 0)]
        if new:
            kept.append(row * width + columns[row][shared:])
            lengths.append(new)
            paths.append(path)
            count += new
    return Distinct(np.concatenate(kept), places, lengths, paths)


def _common_length(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    differs = (a[:length] != b[:length]).any(1)
    return int(differs.argmax()) if differs.any() else length
