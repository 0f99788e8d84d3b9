"""Proof for a plateau, where many values are level and rounding decides them all.

Eager is run twice more, leaning one way and then the other. What the two runs share, the export
must have. Where they differ it may have either. Imports no framework.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from d2trace.runtime.detections import Detections
from d2trace.verify.expected import BOX_LIMIT, SCORE_LIMIT, Expected, whole_mask

STEP = 1e-5  # as far as rounding moves a value of 1
_NO_SEED = -1


class Lean(tuple[int, float]):
    """In place of a jitter, and stored like one: no noise, but each value that meets a threshold is
    moved by `step`, and each choice among level values goes as it did in `found`. With a
    step of 0, so does each level pixel of a pasted mask."""

    found: Detections

    @classmethod
    def towards(cls, found: Detections, step: float) -> "Lean":
        lean = cls((_NO_SEED, step))
        lean.found = found
        return lean


class Bracket:
    """Runs eager only when asked for something."""

    def __init__(self, rerun: Callable[[tuple[int, float]], Expected], found: Detections) -> None:
        self._rerun, self._found = rerun, found

    @cached_property
    def ends(self) -> list[Expected]:
        return [self._rerun(Lean.towards(self._found, step)) for step in (STEP, -STEP)]

    def results(self) -> Iterator[Expected]:
        """For the maps of the whole image. A panoptic one is made from the masks, as they fell."""
        yield from self.ends
        if self._found.panoptic is not None:
            yield self._rerun(Lean.towards(self._found, 0.0))

    def tied_pixels(self, expected: Expected, row: int) -> np.ndarray:
        """Those of one mask that are in it at one end, and not at the other."""
        masks = [
            whole_mask(end, partner)
            for end in self.ends
            if (partner := same_detection(expected, row, end)) is not None
        ]
        if not masks:
            return np.zeros(expected.image_size, bool)
        return masks[0] != (masks[1] if len(masks) == 2 else whole_mask(expected, row))


def same_detection(own: Expected, row: int, other: Detections) -> int | None:
    """The row of `other` with this class and score that lies nearest, if it lies in that place."""
    gaps = np.abs(other.scores - own.scores[row])
    rows = np.flatnonzero((other.classes == own.classes[row]) & (gaps <= SCORE_LIMIT))
    if not len(rows):
        return None
    if own.outlined:  # then boxes move with the masks
        return int(rows[gaps[rows].argmin()])
    distances = np.abs(other.boxes[rows] - own.boxes[row]).max(1) * own.scale
    return int(rows[distances.argmin()]) if distances.min() <= BOX_LIMIT else None
