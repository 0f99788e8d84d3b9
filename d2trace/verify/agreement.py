"""How close an int8 or fp16 export comes to eager detectron2."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from d2trace.runtime.detections import Detections
from d2trace.verify.matching import box_iou, mask_iou, whole_mask

_CONFIDENT = 0.5


def losses(results: Iterable[tuple[Detections, Detections]]) -> tuple[dict[str, float], int]:
    """For each output, 0 where the two sides are equal and 1 where they share nothing.

    Each confident detection of either side is set against its best overlap of the same class on
    the other. If none is confident, an image's better half counts. Also gives their number.
    """
    measured: dict[str, list[float]] = defaultdict(list)
    for expected, found in results:
        floor = _CONFIDENT
        if len(expected) and expected.scores.max() < floor:
            floor = float(np.median(expected.scores))
        for own, other in ((expected, found), (found, expected)):
            overlaps = box_iou(own.boxes, other.boxes) * (own.classes[:, None] == other.classes)
            for i in np.flatnonzero(~(own.scores < floor)).tolist():
                j = int(overlaps[i].argmax()) if overlaps[i].any() else None
                for name, loss in _detection_losses(own, i, other, j, overlaps).items():
                    measured[name].append(loss)
        if expected.semantic is not None:
            measured["semantic"].append(float((expected.semantic != found.semantic).mean()))
    means = {name: float(np.nan_to_num(values, nan=1).mean()) for name, values in measured.items()}
    return means, len(measured["boxes"]) // 2


def _detection_losses(
    own: Detections, i: int, other: Detections, j: int | None, overlaps: np.ndarray
) -> dict[str, float]:
    if j is None:
        present = {"masks": own.has_masks, "keypoints": own.keypoints is not None}
        return {"boxes": 1, "scores": own.scores[i], **{n: 1 for n in present if present[n]}}
    loss = {"boxes": 1 - overlaps[i, j], "scores": abs(own.scores[i] - other.scores[j])}
    if own.has_masks:
        loss["masks"] = 1 - mask_iou(whole_mask(own, i), whole_mask(other, j))
    if own.keypoints is not None and other.keypoints is not None:
        distance = np.linalg.norm(own.keypoints[i, :, :2] - other.keypoints[j, :, :2], axis=1)
        diagonal = np.linalg.norm(own.boxes[i, 2:] - own.boxes[i, :2])
        loss["keypoints"] = float((distance > 0.05 * diagonal).mean())
    return loss
