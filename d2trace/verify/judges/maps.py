"""Compares the outputs that describe the whole image: semantic and panoptic maps, and others."""

import numpy as np

from d2trace.runtime.detections import Detections
from d2trace.verify.expected import Expected
from d2trace.verify.judges.matching import MASK_IOU_LIMIT, Matching, array_problem, mask_iou

_MOST_TIED = 0.01  # of the image; a model that ties everywhere would otherwise prove nothing


def map_problem(expected: Expected, found: Detections, matching: Matching) -> str | None:
    for name, wanted in expected.image_extras.items():
        if problem := array_problem(name, wanted, found.outputs[name]):
            return problem
    tied = np.zeros(expected.image_size, bool)
    if expected.semantic is not None:
        labels, count = found.outputs["semantic"], expected.label_count
        if labels.shape != expected.semantic.shape or not 0 <= labels.min() <= labels.max() < count:
            return f"semantic: not a map of {expected.image_size} with {count} labels"
        tied = labels != expected.semantic
        wrong = np.count_nonzero(~expected.labels_tie(tied, labels[tied]))
        if wrong or tied.mean() > _MOST_TIED:
            return f"semantic: {wrong or tied.sum()} pixels have another label"
        matching.tied_pixels += int(tied.sum())
    if expected.panoptic is not None:
        return _panoptic_problem(expected, found, matching, tied)
    return None


def _panoptic_problem(
    expected: Expected, found: Detections, matching: Matching, tied: np.ndarray
) -> str | None:
    """Ids are arbitrary, so a segment's partner is the one that covers most of it."""
    theirs, ours = expected.outputs["panoptic"], found.outputs["panoptic"]
    wanted = {segment["id"]: segment for segment in expected.segments or ()}
    got = found.segments or []
    if len(got) != len(wanted) or len({segment["id"] for segment in got}) != len(got):
        return f"panoptic: {len(got)} segments that are not detectron2's {len(wanted)}"
    for segment in got:
        region = ours == segment["id"]
        if segment["area"] != np.count_nonzero(region):
            return f"panoptic: segment {segment['id']} has another area than its list entry"
        alike = [n for n, other in wanted.items() if _same_kind(other, segment, matching)]
        if not alike:
            return f"panoptic: segment {segment['id']} is not among detectron2's {len(got)}"
        below = theirs[region]
        partner = max(alike, key=lambda n: np.count_nonzero(below == n))
        del wanted[partner]
        iou = mask_iou((theirs == partner) & ~tied, region & ~tied)
        if iou < MASK_IOU_LIMIT:
            return f"panoptic: segment {segment['id']} has IoU {iou:.3f} (limit {MASK_IOU_LIMIT})"
    void = 0 if "segments" in found.outputs else -1
    if not np.isin(ours, [void, *(segment["id"] for segment in got)]).all():
        return "panoptic: the map has an id that the segment list lacks"
    return None


def _same_kind(wanted: dict, got: dict, matching: Matching) -> bool:
    detection = matching.pairs.get(wanted["instance_id"], -1) if "instance_id" in wanted else None
    same = all(wanted[key] == got[key] for key in ("isthing", "category_id"))
    return same and detection == got.get("instance_id")
