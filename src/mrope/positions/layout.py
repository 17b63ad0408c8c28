"""The cursor: each block begins at the first position that the blocks before it left free."""

import numpy as np
import torch

from mrope.positions.arrays import Array, to_indices, to_tensor
from mrope.positions.blocks import Block
from mrope.positions.limits import MAX_POSITION
from mrope.positions.result import Positions


def lay_out(
    samples: list[list[Block]],
    start: object,
    shape: tuple[int, int, int],
    device: torch.device,
    mask: Array | None = None,
    cu_seqlens: Array | None = None,
) -> Positions:
    """Join the samples' blocks, in order, into ids of `shape`."""
    pieces, counts, offsets, nexts, deltas = [], [], [], [], []
    for blocks, cursor in zip(samples, _read_starts(start, len(samples)), strict=True):
        length = 0
        for coordinates, tokens, span in blocks:
            pieces.append(coordinates)
            counts.append(tokens)
            if span:
                offsets.append(cursor)
                cursor += span
                length += tokens
            else:
                offsets.append(0)
        nexts.append(cursor)
        deltas.append(cursor - length)

    axes, rows, columns = shape
    ids = np.empty((axes, rows * columns), np.int64)
    if pieces:
        np.concatenate(pieces if axes == 3 else [piece[:axes] for piece in pieces], axis=1, out=ids)
        ids += np.array(offsets, np.int64).repeat(counts)
    return Positions(
        to_tensor(ids.reshape(shape), device),
        to_tensor(np.array(nexts, np.int64), device),
        to_tensor(np.array(deltas, np.int64)[:, None], device),
        None if mask is None else to_tensor(mask, device),
        None if cu_seqlens is None else to_tensor(cu_seqlens.astype(np.int32), device),
    )


def _read_starts(start: object, samples: int) -> list[int]:
    if start is None:
        return [0] * samples
    starts = to_indices("start", start, MAX_POSITION)
    if starts.shape not in ((), (samples,)):
        raise ValueError(
            f"start must be one integer, or one for each of {samples} samples; got shape {list(starts.shape)}"
        )
    return starts.tolist() if starts.ndim else [int(starts)] * samples
