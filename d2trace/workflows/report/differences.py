"""Where two results on one image differ, for the eye. The judges decide; this only points."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from d2trace.runtime.detections import Detections
from d2trace.runtime.draw import class_name, corners_of
from d2trace.verify.expected import BOX_LIMIT, SCORE_LIMIT, whole_mask
from d2trace.verify.judges.losses import SAME_OBJECT, confident_floor
from d2trace.verify.judges.matching import MASK_IOU_LIMIT, mask_iou
from d2trace.verify.judges.overlaps import box_iou


class Tolerance(NamedTuple):
    """What two views of an object may differ by, unmarked. A box has to pass both limits."""

    pixels: float
    box_iou: float
    score: float
    mask_iou: float
    only_confident: bool = True


EXACT = Tolerance(BOX_LIMIT, 1, SCORE_LIMIT, MASK_IOU_LIMIT, only_confident=False)
VISIBLE = Tolerance(2, 0.8, 0.15, 0.8)
LABELS = Tolerance(np.inf, 0, np.inf, 0)
_MOST_SHOWN = 100  # detections


class Mark(NamedTuple):
    weight: float
    corners: np.ndarray
    text: str


@dataclass
class Difference:
    """`rows` are the detections to show of each side, and `pixels` those with another label."""

    marks: list[Mark] = field(default_factory=list)
    rows: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))
    pixels: np.ndarray | None = None
    amount: float = 0.0  # only to rank images by

    @property
    def is_visible(self) -> bool:
        return bool(self.marks) or self.pixels is not None and bool(self.pixels.any())


def difference(wanted: Detections, got: Detections, tolerance: Tolerance) -> Difference:
    result, floor = Difference(pixels=_other_labels(wanted, got)), confident_floor(wanted)
    result.amount = 0 if result.pixels is None else 100 * float(result.pixels.mean())
    for i, j in _pairs(wanted, got):
        present = [(side, row) for side, row in ((wanted, i), (got, j)) if row is not None]
        score = max(float(side.scores[row]) for side, row in present)
        if tolerance.only_confident and score < floor:
            continue
        first, row = present[0]
        name = class_name(first.classes[row], first.labels.class_names)
        name += f" ({first.scores[row]:.2f})" * ("scores" in first.outputs)
        if i is None or j is None:
            weight, change = 1 + score, "is new" if i is None else "is missing"
        else:
            weight, change = _change(wanted, i, got, j, tolerance)
        result.amount += weight
        if change:
            corners = np.concatenate([corners_of(side.boxes[row]) for side, row in present])
            result.marks.append(Mark(weight, corners, f"{name} {change}"))
        for rows, shown in zip(result.rows, (i, j)):
            if shown is not None and (change or score >= floor) and len(rows) < _MOST_SHOWN:
                rows.append(shown)
    result.marks.sort(key=lambda mark: -mark.weight)
    return result


def _pairs(wanted: Detections, got: Detections) -> list[tuple[int | None, int | None]]:
    """Every row once, with its partner if it has one. One of its own class comes first."""
    partners: dict[int, int] = {}
    if len(wanted) and len(got):
        overlaps = np.nan_to_num(box_iou(wanted.boxes, got.boxes))
        overlaps[np.abs(wanted.boxes[:, None] - got.boxes).max(2) <= BOX_LIMIT] = 1  # no area
        closeness = overlaps - np.abs(wanted.scores[:, None] - got.scores) / 100
        closeness += wanted.classes[:, None] == got.classes
        for i, j in sorted(
            np.argwhere(overlaps >= SAME_OBJECT).tolist(), key=lambda at: -closeness[at[0], at[1]]
        ):
            if i not in partners and j not in partners.values():
                partners[i] = j
    alone = sorted(set(range(len(got))) - set(partners.values()))
    return [*((i, partners.get(i)) for i in range(len(wanted))), *((None, j) for j in alone)]


def _change(
    wanted: Detections, i: int, got: Detections, j: int, tolerance: Tolerance
) -> tuple[float, str]:
    if wanted.classes[i] != got.classes[j]:
        return 1.0, f"is taken for {class_name(got.classes[j], got.labels.class_names)}"
    scale, changes = getattr(wanted, "scale", 1), []
    shift = float(np.abs(np.subtract(corners_of(wanted.boxes[i]), corners_of(got.boxes[j]))).max())
    overlap = box_iou(wanted.boxes[[i]], got.boxes[[j]])[0, 0] if shift else 1
    if shift * scale > tolerance.pixels and overlap < tolerance.box_iou:
        changes.append(f"has moved by {shift:.3g} px")
    gap = abs(float(wanted.scores[i] - got.scores[j])) if "scores" in wanted.outputs else 0
    if not gap <= tolerance.score:
        changes.append(f"scores {got.scores[j]:.3f}")
    shared = 1.0
    if wanted.has_masks and got.has_masks:
        shared = mask_iou(whole_mask(wanted, i), whole_mask(got, j))
    if shared < tolerance.mask_iou:
        changes.append(f"has a mask that overlaps by only {shared:.1%}")
    if wanted.keypoints is not None and got.keypoints is not None:
        distances = np.abs(wanted.keypoints[i, :, :2] - got.keypoints[j, :, :2]).max(1)
        if moved := int((distances * scale > tolerance.pixels).sum()):
            changes.append(f"has {moved} of its keypoints elsewhere")
    return float(np.nan_to_num(2 - overlap + gap - shared, nan=1)), " and ".join(changes)


def _other_labels(wanted: Detections, got: Detections) -> np.ndarray | None:
    """Segment ids are arbitrary, so it goes by their classes. Under 0, a pixel has no label."""
    differing = []
    if wanted.semantic is not None and got.semantic is not None:
        differing.append((wanted.semantic != got.semantic) & (wanted.semantic >= 0))
    if wanted.panoptic is not None and got.panoptic is not None:
        differing.append(_kinds(wanted) != _kinds(got))
    return np.logical_or.reduce(differing) if differing else None


def _kinds(found: Detections) -> np.ndarray:
    kinds = np.full(found.image_size, -1, np.int32)
    for segment in found.segments or ():
        kinds[found.panoptic == segment["id"]] = 2 * segment["category_id"] + segment["isthing"]
    return kinds
