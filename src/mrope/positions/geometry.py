"""A grid's block under a `Layout`."""

import math

import numpy as np

from mrope.positions.arrays import Array
from mrope.positions.blocks import GRID, Block, Pace, cut_grid_block, grid_block
from mrope.positions.layout import Layout
from mrope.positions.limits import MAX_TIME

# Two orthonormal directions, as columns, in the plane at right angles to the text's line (1, 1, 1).
_RING_PLANE = np.array([[0, 2], [1, -1], [-1, -1]]) / np.sqrt([2, 6])


def item_block(sides: tuple[int, int, int], tokens: int, pace: Pace, layout: Layout | None) -> Block:
    """The first `tokens` of an image or a video with these (frames, height, width)."""
    frames, height, width = sides
    total = frames * height * width
    if layout is not None and layout.time_step is not None:
        pace = Pace(np.float64(layout.time_step), round_down=not layout.time_step % 1)
    if tokens == total:
        block = grid_block(frames, height, width, pace)
    else:
        block = cut_grid_block(tokens, height, width, pace)
    if layout is None or layout.design in ("grid", "reset"):  # A reset differs in what the cursor adds.
        return block

    grid = block.coordinates
    if layout.design == "diagonal":
        centre = np.array([[(height - 1) // 2], [(width - 1) // 2]])
        coordinates = np.concatenate([grid[:1], grid[1:] - centre + grid[0]])
        return Block(coordinates, tokens, grid[0, -1].item() + 1, GRID)
    if layout.scales is not None:
        coordinates = grid * np.array(layout.scales)[:, None]
    elif layout.radius is not None and layout.alpha is not None:
        ring = layout.radius * _unit_ring(height, width, layout.alpha)
        coordinates = grid[0] + np.tile(ring, -(-tokens // (height * width)))[:, :tokens]
    else:
        counts = np.arange(1, tokens + 1)
        steps = counts * layout.span / total if layout.span else counts * (layout.step or 1)
        coordinates = np.broadcast_to(steps - 1, (3, tokens))
    last = coordinates.max().item()
    if last > MAX_TIME:
        raise ValueError(f"an image or a video must end within {MAX_TIME} steps; got {last:g} under {layout}")
    return Block(coordinates, tokens, (math.ceil(last) if layout.design == "v2pe" else last) + 1, GRID)


def _unit_ring(height: int, width: int, alpha: float) -> Array:
    rows, columns = np.ogrid[:height, :width]
    bearings = np.arctan2(rows - (height - 1) / 2, columns - (width - 1) / 2).ravel()
    if spread := np.ptp(bearings):
        bearings = (bearings - bearings.min()) / spread * math.tau
    angles = alpha * bearings + (1 - alpha) * np.linspace(0, math.tau, height * width, endpoint=False)
    ring: Array = _RING_PLANE[:, :1] * np.cos(angles) + _RING_PLANE[:, 1:] * np.sin(angles)
    return ring
