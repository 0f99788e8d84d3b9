"""Brings the masks of a query-based model to the image's size, as the model itself would."""

import numpy as np

from d2trace.runtime.stretch import resize_matrix, span, stretched


class SmallMasks:
    """`values` is N x h x w. Each row of `steps` is a height and width to resize to, bilinearly,
    and then a height and width to cut to. A mask is what is over 0 after the last step."""

    def __init__(self, values: np.ndarray, steps: np.ndarray) -> None:
        self._values = values
        self._down, self._across = (
            _combined(values.shape[1 + axis], steps[:, axis::2].tolist()) for axis in (0, 1)
        )

    def patch(self, index: int, shift: float = 0.0) -> tuple[int, int, np.ndarray]:
        """(top, left, bool patch) of one mask; all pixels outside the patch are false."""
        values = self._values[index] + np.float32(shift)
        # A pixel is a mean of cells, so it is over 0 only if one of them is.
        rows = span(self._down[:, span((values > 0).any(1))].any(1))
        columns = span(self._across[:, span((values > 0).any(0))].any(1))
        down, across = self._down[rows], self._across[columns]
        patch = np.empty((len(down), len(across)), bool)
        for strip, resized in stretched(values, down, across):
            patch[strip] = resized > 0
        return rows.start, columns.start, patch


def _combined(cells: int, steps: list[list[int]]) -> np.ndarray:
    weights = np.eye(cells, dtype=np.float32)
    for resized, kept in steps:
        weights = resize_matrix(len(weights), resized)[:kept] @ weights
    return weights
