"""How far an int8 or fp16 result is from eager's: 0 where equal, 1 where they share nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from d2trace.runtime.detections import Detections
from d2trace.verify.expected import Expected, whole_mask
from d2trace.verify.judges.matching import mask_iou, mask_overlaps
from d2trace.verify.judges.overlaps import box_iou

_CONFIDENT = 0.5
SAME_OBJECT = 0.5  # IoU
_SMALLEST_REGION = 0.02  # of the image; the IoU of a smaller one is mostly its edge
_MEANINGS = {
    "boxes": "boxes overlap the model's by {kept:.1%}",
    "masks": "masks overlap the model's by {kept:.1%}",
    "scores": "scores differ by {loss:.3f}",
    "keypoints": "{loss:.1%} of the keypoints move by over a twentieth of their box",
    "semantic": "{loss:.1%} of the pixels get another class",
    "semantic regions": "regions overlap the model's by {kept:.1%}",
    "panoptic": "{loss:.1%} of the pixels go to another segment",
    "the number of detections": "{loss:.0%} of the detections have no counterpart",
}


class Loss(NamedTuple):
    """Of one detection, region or image. `label` is its class, where it has one."""

    output: str
    value: float
    label: int | None = None


def losses(expected: Expected, found: Detections) -> Iterator[Loss]:
    yield from _detection_losses(expected, found)
    for name, wanted in expected.image_extras.items():
        yield Loss(name, _relative(wanted, found.outputs[name]))
    if expected.semantic is not None and found.semantic is not None:
        yield Loss("semantic", float((expected.semantic != found.semantic).mean()))
        for label in np.union1d(expected.semantic, found.semantic).tolist():
            regions = expected.semantic == label, found.semantic == label
            if max(region.mean() for region in regions) >= _SMALLEST_REGION:
                yield Loss("semantic regions", 1 - mask_iou(*regions), label)
    if expected.panoptic is not None and found.panoptic is not None:
        yield Loss("panoptic", max(_misplaced(expected, found), _misplaced(found, expected)))


def loss_in_words(output: str, loss: float) -> str:
    """What a mean loss in this output means."""
    words = _MEANINGS.get(output, "{output} differs by {loss:.1%} of its size")
    return words.format(output=output, loss=loss, kept=1 - loss)


def confident_floor(expected: Detections) -> float:
    """The score from which detections count. If none is confident, the better half does."""
    is_unsure = len(expected) and expected.scores.max() < _CONFIDENT
    return float(np.median(expected.scores)) if is_unsure else _CONFIDENT


def changes(expected: Expected, found: Detections) -> dict[str, int]:
    """How many confident detections the model has, and how many of them only one side has."""
    floor, is_same = confident_floor(expected), _overlaps(expected, found) >= SAME_OBJECT
    return {
        "confident": int((expected.scores >= floor).sum()),
        "missed": int(((expected.scores >= floor) & ~is_same.any(1)).sum()),
        "added": int(((found.scores >= floor) & ~is_same.any(0)).sum()),
    }


def _overlaps(expected: Expected, found: Detections) -> np.ndarray:
    """Of each pair of the same class."""
    overlaps = np.zeros((len(expected), len(found)))
    if overlaps.size:
        by_mask = expected.outlined
        overlaps = (
            mask_overlaps(expected, found) if by_mask else box_iou(expected.boxes, found.boxes)
        )
        overlaps = overlaps * (expected.classes[:, None] == found.classes)
    return overlaps


def _detection_losses(expected: Expected, found: Detections) -> Iterator[Loss]:
    """Each confident detection of either side, against its best overlap on the other."""
    floor, overlaps = confident_floor(expected), _overlaps(expected, found)
    for own, other, table in ((expected, found, overlaps), (found, expected, overlaps.T)):
        for i in np.flatnonzero(own.scores >= floor).tolist():
            if table[i].any():
                j = int(table[i].argmax())
                values = {"boxes": 1 - table[i, j], **_pair_losses(own, i, other, j)}
            else:
                values = {"boxes": 1, "scores": own.scores[i]}
                values |= {"masks": 1} if own.has_masks else {}
                values |= {"keypoints": 1} if own.keypoints is not None else {}
            yield from (Loss(name, float(v), int(own.classes[i])) for name, v in values.items())


def _pair_losses(own: Detections, i: int, other: Detections, j: int) -> dict[str, float]:
    loss = {"scores": abs(own.scores[i] - other.scores[j])}
    if own.has_masks:
        loss["masks"] = 1 - mask_iou(whole_mask(own, i), whole_mask(other, j))
    if own.keypoints is not None and other.keypoints is not None:
        distance = np.linalg.norm(own.keypoints[i, :, :2] - other.keypoints[j, :, :2], axis=1)
        diagonal = np.linalg.norm(own.boxes[i, 2:] - own.boxes[i, :2])
        loss["keypoints"] = float((distance > 0.05 * diagonal).mean())
        loss["keypoint scores"] = _relative(own.keypoints[i, :, 2], other.keypoints[j, :, 2])
    for name in (*own.extras, *["features"] * (own.features is not None)):
        loss[name] = _relative(own.outputs[name][i], other.outputs[name][j])
    return loss


def _relative(wanted: np.ndarray, got: np.ndarray) -> float:
    """For values whose meaning we do not know. Integers are taken for labels."""
    if wanted.shape != got.shape:
        return 1.0
    if wanted.dtype.kind != "f":
        return float(np.mean(wanted != got)) if wanted.size else 0.0
    wanted, got = (
        np.nan_to_num(values.astype(float), posinf=0, neginf=0) for values in (wanted, got)
    )
    size = max(np.linalg.norm(wanted), np.linalg.norm(got))
    return min(1.0, float(np.linalg.norm(wanted - got) / size)) if size else 0.0


def _misplaced(own: Detections, other: Detections) -> float:
    """The share of pixels outside the best match of their segment, among those of its category."""
    assert own.panoptic is not None and other.panoptic is not None

    def kinds(found: Detections) -> dict[int, tuple[bool, int]]:
        return {s["id"]: (s["isthing"], s["category_id"]) for s in found.segments or ()}

    ours, theirs, best = kinds(own), kinds(other), dict[int, int]()
    codes = (own.panoptic.astype(np.int64) << 32) + other.panoptic.astype(np.uint32)
    for code, area in zip(*map(np.ndarray.tolist, np.unique(codes, return_counts=True))):
        one, another = code >> 32, int(np.uint32(code & 0xFFFFFFFF).astype(np.int32))
        if ours.get(one, one) == theirs.get(another, another):
            best[one] = max(best.get(one, 0), area)
    return 1 - sum(best.values()) / codes.size
