"""The cursor: each block begins at the first position that the blocks before it left free."""

from typing import Any, NamedTuple

import numpy as np
import torch

from mrope.positions.arrays import Array, device_for, to_array, to_indices, to_tensor
from mrope.positions.blocks import GRID, Block
from mrope.positions.layout import Layout
from mrope.positions.limits import MAX_POSITION
from mrope.positions.result import Positions


class HostPositions(NamedTuple):
    """All samples end to end, on the host."""

    ids: Array  # [axes, tokens], padding included.
    nexts: list[Any]
    deltas: list[Any]

    def to_positions(
        self,
        rows: int,
        columns: int,
        device: torch.device | str,
        mask: Array | None = None,
        cu_seqlens: Array | None = None,
    ) -> Positions:
        ids, nexts, deltas = self
        device = device_for(device, ids.dtype == np.float64)
        return Positions(
            to_tensor(ids.reshape(len(ids), rows, columns), device),
            to_tensor(np.array(nexts, ids.dtype), device),
            to_tensor(np.array(deltas, ids.dtype)[:, None], device),
            None if mask is None else to_tensor(mask, device),
            None if cu_seqlens is None else to_tensor(cu_seqlens.astype(np.int32), device),
        )


def follow_cursor(
    samples: list[list[Block]], start: object, axes: int, layout: Layout | None, fractional: bool = False
) -> HostPositions:
    """Join the samples' blocks, in order."""
    fractional = fractional or (layout is not None and layout.fractional)
    pieces, counts, offsets, nexts, deltas = [], [], [], [], []
    for blocks, cursor in zip(samples, read_starts(start, len(samples), fractional), strict=True):
        length = 0
        for coordinates, tokens, span, _ in blocks:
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

    ids: Array = np.empty((axes, sum(counts)), np.float64 if fractional else np.int64)
    if pieces:
        np.concatenate(pieces if axes == 3 else [piece[:axes] for piece in pieces], axis=1, out=ids)
        origins = np.array(offsets, ids.dtype)
        if layout is not None and layout.design == "reset":
            moves = np.array([block.kind != GRID for blocks in samples for block in blocks])
            origins = np.stack([origins, origins * moves, origins * moves])
        ids += origins.repeat(counts, axis=-1)
    return HostPositions(ids, nexts, deltas)


def read_starts(start: object, samples: int, fractional: bool) -> list[Any]:
    if start is None:
        return [0] * samples
    if fractional:
        starts = to_array("start", start, "iuf")
        if (outside := starts[~((starts >= 0) & (starts.astype(float) <= MAX_POSITION))]).size:
            raise ValueError(f"start must be from 0 to {MAX_POSITION}; got {outside[0]}")
    else:
        starts = to_indices("start", start, MAX_POSITION)
    if starts.shape not in ((), (samples,)):
        raise ValueError(
            f"start must be one number, or one for each of {samples} samples; got shape {list(starts.shape)}"
        )
    return starts.tolist() if starts.ndim else [starts.item()] * samples
