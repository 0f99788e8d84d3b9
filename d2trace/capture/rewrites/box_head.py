"""From the box head's scores to final detections, for upright and rotated boxes."""

from typing import Any

import torch
from detectron2.structures import Boxes, Instances, RotatedBoxes
from torch import Tensor

from d2trace.capture.rewrites.class_scores import with_class_scores
from d2trace.capture.rewrites.fixed_rows import blanked, marked, padded_nms, rows_are_fixed
from d2trace.capture.rewrites.registry import rewrite
from d2trace.capture.rewrites.rotated_nms import grouped_rotated_nms
from d2trace.capture.rewrites.selection import finite_rows, grouped_nms, indices_of, top

_PACKAGE = "detectron2.modeling.roi_heads."
_MANY_CLASSES = 100
_FIRST_ROUND = 3000


def _detect(
    box_type: type[Boxes],
    boxes: Tensor,
    scores: Tensor,
    image_shape: Any,
    score_thresh: float,
    nms_thresh: float,
    topk_per_image: int,
) -> tuple[Instances, Tensor]:
    width, suppress = (5, grouped_rotated_nms) if box_type is RotatedBoxes else (4, grouped_nms)
    limit = topk_per_image if topk_per_image >= 0 else None
    usable = finite_rows(boxes) & finite_rows(scores)
    class_count, by_class = scores.shape[1] - 1, scores[:, :-1]
    if rows_are_fixed():
        usable = usable & image_shape.valid
    if rows_are_fixed() and limit:  # without one, the export is refused further on
        passing = (by_class > score_thresh) & usable[:, None]
        return _detect_in_fixed_rows(boxes, by_class, passing, image_shape, nms_thresh, limit)
    pairs = ((by_class > score_thresh) & usable[:, None]).nonzero()
    proposals, classes = pairs[:, 0], pairs[:, 1]
    per_proposal = boxes.shape[1] // width
    rows = proposals if per_proposal == 1 else proposals * per_proposal + classes
    candidates = box_type(boxes.reshape(boxes.shape[0] * per_proposal, width)[rows])
    candidates.clip(image_shape)
    scores = scores.flatten()[proposals * (class_count + 1) + classes]

    # A vocabulary that is an input of the graph may have any length.
    if limit and (not isinstance(class_count, int) or class_count > _MANY_CLASSES) and width == 4:
        rows = indices_of(scores >= _cut_off(candidates.tensor, scores, classes, nms_thresh, limit))
        candidates, scores = candidates[rows], scores[rows]
        classes, proposals = classes[rows], proposals[rows]
    kept = suppress(candidates.tensor, scores, classes, nms_thresh, limit)
    found = Instances(
        image_shape, pred_boxes=candidates[kept], scores=scores[kept], pred_classes=classes[kept]
    )
    proposals = proposals[kept]
    return with_class_scores(found, by_class, proposals), proposals


def _detect_in_fixed_rows(
    boxes: Tensor, scores: Tensor, valid: Tensor, image_shape: Any, overlap: float, limit: int
) -> tuple[Instances, Tensor]:
    """Every pair of a proposal and a class is a row."""
    (count, class_count), by_class = scores.shape, scores
    candidates = Boxes(boxes.reshape(count, -1, 4).expand(count, class_count, 4).reshape(-1, 4))
    candidates.clip(image_shape)
    scores, valid, classes = scores.flatten(), valid.flatten(), torch.arange(class_count)
    classes = classes[None].expand(count, class_count).flatten()
    if class_count > _MANY_CLASSES:  # as in `_cut_off`
        values, best, _ = top(torch.where(valid, scores, -1.0), min(_FIRST_ROUND, len(scores)))
        rows, alive = padded_nms(
            candidates.tensor[best], values, classes[best], values >= 0, overlap, limit
        )
        valid = valid & (scores >= blanked(values[rows], alive)[-1])
    rows, valid = padded_nms(candidates.tensor, scores, classes, valid, overlap, limit)
    found = Instances(
        marked(image_shape, valid),
        pred_boxes=Boxes(blanked(candidates.tensor[rows], valid)),
        scores=scores[rows],
        pred_classes=classes[rows],
    )
    proposals = rows // class_count
    return with_class_scores(found, by_class, proposals), proposals


def _cut_off(boxes: Tensor, scores: Tensor, classes: Tensor, overlap: float, limit: int) -> Tensor:
    """A score below which nothing can reach the final `limit`; zero if none is known.

    NMS takes quadratic time, and a vocabulary such as LVIS's brings many thousand candidates. A
    box is only ever suppressed by a better one, so NMS on the best few decides those for good.
    """
    _, best, exists = top(scores, _FIRST_ROUND)
    best = best[indices_of(exists)]
    survivors = scores[best][grouped_nms(boxes[best], scores[best], classes[best], overlap, limit)]
    return torch.cat([survivors, survivors.new_zeros(limit)]).topk(limit)[0][-1]


@rewrite(_PACKAGE + "fast_rcnn:fast_rcnn_inference_single_image")
def detect_upright(*args: Any, **kwargs: Any) -> tuple[Instances, Tensor]:
    return _detect(Boxes, *args, **kwargs)


@rewrite(_PACKAGE + "rotated_fast_rcnn:fast_rcnn_inference_single_image_rotated")
def detect_rotated(*args: Any, **kwargs: Any) -> tuple[Instances, Tensor]:
    return _detect(RotatedBoxes, *args, **kwargs)
