"""What verification runs, and what it gets back. Imports no framework."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from d2trace.errors import VerificationError
from d2trace.runtime.detections import Detections
from d2trace.verify.expected import Expected

Jitter = tuple[int, float]  # the seed and the size, in grey levels, of noise for the reference


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    image: np.ndarray
    threshold: float | None = None  # in place of the model's own, on both sides
    only_for_its_size: bool = False  # then one route will do, if it is large: all share the graph
    inputs: dict[str, np.ndarray] | None = None  # the side inputs, in place of the examples

    def with_grain(self, grey_level: float) -> "Case":
        """Two grey levels of it, which part the equal scores of a flat area."""
        grain = np.random.default_rng(0).integers(-2, 3, self.image.shape) * grey_level
        pixels = self.image + grain
        pixels = pixels.clip(0, 255) if self.image.dtype == np.uint8 else pixels
        return replace(self, name=f"{self.name} with grain", image=pixels.astype(self.image.dtype))

    def __str__(self) -> str:
        return "{} ({}x{})".format(self.name, *self.image.shape[:2])


class Mismatch(VerificationError):
    """Carries the failing case, so that the caller can find out which stage brought it in."""

    def __init__(self, message: str, case: Case) -> None:
        super().__init__(message)
        self.case = case

    def __reduce__(self) -> tuple[Any, ...]:
        return VerificationError, self.args


@dataclass(frozen=True, eq=False)
class Trial:
    """One image's two results. `rerun(jitter)` runs the reference again, with noise.
    `noisy()` runs both sides on the image with grain added, where that can be done."""

    case: Case
    slot: int
    route: str
    where: str
    expected: Expected
    found: Detections
    rerun: Callable[[Jitter], Expected]
    noisy: Callable[[], Iterable["Trial"] | None] = lambda: None
