"""Bilinear resizing as torch does it, in numpy, and a strip at a time so that memory stays low."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

_STRIP = 64


def resize_matrix(cells: int, pixels: int) -> np.ndarray:
    """The pixels x cells weights of `interpolate(mode="bilinear")` along one axis."""
    step = np.float32(cells) / np.float32(pixels)
    position = np.clip((np.arange(pixels, dtype=np.float32) + 0.5) * step - 0.5, 0, cells - 1)
    return np.maximum(1 - np.abs(position[:, None] - np.arange(cells, dtype=np.float32)), 0)


def span(flags: ArrayLike) -> slice:
    """From the first true entry to the last."""
    places = np.flatnonzero(flags)
    return slice(int(places[0]), int(places[-1]) + 1) if len(places) else slice(0, 0)


def stretched(
    planes: np.ndarray, down: np.ndarray, across: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """`down @ planes @ across.T`, as some of its rows and their values."""
    wide = planes.astype(np.float32, copy=False) @ across.T
    for first in range(0, len(down), _STRIP):
        rows = slice(first, first + _STRIP)
        used = span(down[rows].any(0))
        yield rows, down[rows, used] @ wide[..., used, :]
