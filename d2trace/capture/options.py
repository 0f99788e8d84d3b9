"""The choices that change what a captured graph takes and gives."""

from dataclasses import dataclass

from d2trace.capture.resize import MAX_SIDE
from d2trace.errors import InputError


@dataclass(frozen=True)
class GraphOptions:
    paste_masks: bool = False
    features: bool = False
    batch: int | None = None
    static: tuple[int, int] | None = None
    score_threshold: float | None = None

    def __post_init__(self) -> None:
        if self.batch is not None and self.batch < 1:
            raise InputError(f"the batch size must be 1 or more, not {self.batch}")
        if self.static and not (
            len(self.static) == 2 and all(0 < s <= MAX_SIDE for s in self.static)
        ):
            raise InputError(f"a static size is a height and a width from 1 to {MAX_SIDE}")
        if self.score_threshold is not None and not 0 <= self.score_threshold <= 1:
            raise InputError(f"the score threshold must be from 0 to 1, not {self.score_threshold}")

    @property
    def padded(self) -> bool:
        """Whether outputs have a fixed number of rows, and `num_detections` says how many count."""
        return self.batch is not None or self.static is not None
