"""Stretches a per-box mask over its box, with the result of detectron2's pasting."""

import math

import numpy as np

MASK_THRESHOLD = 0.5
# Floats are made a tile at a time, so that their memory does not grow with the box.
# With 28x28 masks, a larger tile wakes OpenBLAS's threads, which fight torch's for the cores.
_TILE = 96


def paste(
    probs: np.ndarray, box: np.ndarray, image_size: tuple[int, int]
) -> tuple[int, int, np.ndarray]:
    """(top, left, bool patch) of one mask; all pixels outside the patch are false."""
    x0, y0, x1, y1 = box.astype(np.float32)
    if not (x1 > x0 and y1 > y0):
        return 0, 0, np.zeros((0, 0), bool)
    top, down = _weights(y0, y1, probs.shape[0], image_size[0])
    left, across = _weights(x0, x1, probs.shape[1], image_size[1])
    # Bilinear sampling on an upright grid is one matrix product for each axis.
    probs = probs.astype(np.float32, copy=False)
    patch = np.empty((len(down), len(across)), bool)
    for column in range(0, len(across), _TILE):
        wide, strip = probs @ across[column : column + _TILE].T, patch[:, column : column + _TILE]
        for row in range(0, len(down), _TILE):
            strip[row : row + _TILE] = down[row : row + _TILE] @ wide >= MASK_THRESHOLD
    return top, left, patch


def _weights(low: np.float32, high: np.float32, cells: int, limit: int) -> tuple[int, np.ndarray]:
    """The first pixel along one axis, and a pixels x cells matrix of bilinear weights."""
    first = min(max(math.floor(low), 0), limit)
    end = max(min(math.ceil(high), limit), first)
    centres = np.arange(first, end, dtype=np.float32) + 0.5
    # Through -1..1 and in float32, so that positions round as they do in grid_sample.
    unit = (centres - low) / (high - low) * 2 - 1
    position = (unit + 1) * (cells / 2) - 0.5
    distance = np.abs(position[:, None] - np.arange(cells, dtype=np.float32))
    return first, np.maximum(1 - distance, 0)
