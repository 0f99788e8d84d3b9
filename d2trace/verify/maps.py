"""Compares the outputs that describe the whole image: semantic and panoptic maps, and others."""

import numpy as np

from d2trace.runtime.detections import Detections
from d2trace.verify.matching import MASK_IOU_LIMIT, SCORE_LIMIT, Matching, array_problem, mask_iou
from d2trace.verify.reference import Expected

_MOST_TIED = 0.01  # of the image; a model that ties everywhere would otherwise prove nothing


def map_problem(expected: Expected, found: Detections, matching: Matching) -> str | None:
    for name, wanted in expected.image_extras.items():
        if problem := array_problem(name, wanted, found.outputs[name]):
            return problem
    tied = np.zeros(expected.image_size, bool)
    if expected.semantic is not None and expected.semantic_logits is not None:
        labels, logits = found.outputs["semantic"], expected.semantic_logits
        if labels.shape != expected.semantic.shape or not 0 <= labels.min() <= labels.max() < len(
            logits
        ):
            return f"semantic: not a map of {expected.image_size} with {len(logits)} labels"
        tied = labels != expected.semantic
        best, chosen = logits[:, tied].max(0), logits[(labels[tied], *tied.nonzero())]
        wrong = np.count_nonzero(~(best - chosen <= SCORE_LIMIT * np.maximum(1, np.abs(best))))
        if wrong or tied.mean() > _MOST_TIED:
            return f"semantic: {wrong or tied.sum()} pixels have another label"
        matching.tied_pixels += int(tied.sum())
    if expected.panoptic is not None:
        return _panoptic_problem(expected, found, matching, tied)
    return None


def _panoptic_problem(
    expected: Expected, found: Detections, matching: Matching, tied: np.ndarray
) -> str | None:
    def key(segment: dict, index: int | None) -> tuple:
        return segment["isthing"], segment["category_id"], index

    wanted = {
        key(s, matching.pairs.get(s["instance_id"], -1) if s["isthing"] else None): s
        for s in expected.segments or ()
    }
    got = {key(s, s.get("instance_id")): s for s in found.segments or ()}
    if wanted.keys() != got.keys() or len(got) != len(found.segments or ()):
        return f"panoptic: {len(got)} segments that are not detectron2's {len(wanted)}"
    for name, segment in got.items():
        region = found.outputs["panoptic"] == segment["id"]
        if segment["area"] != np.count_nonzero(region):
            return f"panoptic: segment {segment['id']} has another area than its list entry"
        iou = mask_iou((expected.panoptic == wanted[name]["id"]) & ~tied, region & ~tied)
        if iou < MASK_IOU_LIMIT:
            return f"panoptic: segment {segment['id']} has IoU {iou:.3f} (limit {MASK_IOU_LIMIT})"
    if not np.isin(found.outputs["panoptic"], [0, *(s["id"] for s in got.values())]).all():
        return "panoptic: the map has an id that the segment list lacks"
    return None
