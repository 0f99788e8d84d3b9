"""For static graphs: lists of boxes that keep their length, with a mask of the rows that count.

Only detectron2's own code may see such lists. It treats each row by itself, so the others change
nothing; a user's code might take a mean over them. The mask travels on `Instances.image_size`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.rewrites.selection import grouped_nms, top
from d2trace.models.structures import Instances

_longest_side: ContextVar[int] = ContextVar("longest_side", default=0)
_WORST = -1e30


@contextmanager
def fixed_rows(longest_side: int) -> Iterator[None]:
    """The stand-ins use fixed rows within it, unless the side of the network's image is 0."""
    token = _longest_side.set(longest_side)
    try:
        yield
    finally:
        _longest_side.reset(token)


def rows_are_fixed() -> bool:
    return bool(_longest_side.get())


def longest_side() -> int:
    return _longest_side.get()


class Marked(tuple):
    """An image size with the mask. detectron2 hands sizes from stage to stage, and drops fields."""

    valid: Tensor


def marked(size: Any, valid: Tensor) -> Marked:
    result = Marked(size)
    result.valid = valid
    return result


def padded_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """`limit` rows, the survivors first, and which of them are survivors."""
    # The rows that do not count come last, and as one and the same box they cost little.
    boxes = torch.where(valid[:, None], boxes, torch.tensor([0.0, 0.0, 1.0, 1.0]))
    # Compilers take an NMS to keep two rows or more, so one is added that nothing can suppress.
    given = boxes, torch.where(valid, scores, _WORST), groups * valid.long(), valid.float()
    boxes, scores, groups, counts = (
        torch.cat([rows, rows.new_full((1, *rows.shape[1:]), filler)])
        for rows, filler in zip(given, (0, _WORST, 0, 0))
    )
    kept, added = grouped_nms(boxes, scores, groups, threshold), valid.shape[0]
    kept = torch.cat([kept, torch.full((limit,), added)]).index_select(0, torch.arange(limit))
    return kept.clamp(max=added - 1), counts[kept] > 0


def blanked(values: Tensor, valid: Tensor) -> Tensor:
    """With zeros in the rows that do not count."""
    valid = valid.reshape(-1, *[1] * (values.ndim - 1))
    return values & valid if values.dtype == torch.bool else torch.where(valid, values, 0)


def packed(found: Instances, valid: Tensor) -> Instances:
    """The rows that count come first, in their order. The others get no score and no box."""
    count = valid.shape[0]
    order = top(valid.float() * count - torch.arange(count).float(), count)[1]
    valid = valid.float()[order] > 0
    result = Instances(marked(found.image_size, valid), **found[order].get_fields())
    for name, value in result.get_fields().items():
        if name == "scores" or name.endswith("_boxes"):
            rows = blanked(getattr(value, "tensor", value), valid)
            result.set(name, rows if isinstance(value, Tensor) else type(value)(rows))
    return result
