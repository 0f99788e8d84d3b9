"""From a dense head's scores to final detections: RetinaNet and FCOS."""

from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from d2trace.capture.rewrites.class_scores import with_class_scores
from d2trace.capture.rewrites.fixed_rows import marked, padded_nms, rows_are_fixed
from d2trace.capture.rewrites.registry import rewrite
from d2trace.capture.rewrites.selection import grouped_nms, indices_of, top

_PACKAGE = "detectron2.modeling.meta_arch."


@rewrite(_PACKAGE + "dense_detector:DenseDetector._decode_per_level_predictions")
def decode_level(
    self: Any,
    anchors: Boxes,
    pred_scores: Tensor,
    pred_deltas: Tensor,
    score_thresh: float,
    topk_candidates: int,
    image_size: Any,
) -> Instances:
    # The k best (anchor, class) pairs all lie on the k anchors with the best top score.
    _, best_anchors, exists = top(pred_scores.amax(1), topk_candidates)
    shortlist = torch.where(exists[:, None], pred_scores[best_anchors], -torch.inf)
    scores, pairs, _ = top(shortlist.flatten(), topk_candidates)
    rows = slice(None) if rows_are_fixed() else indices_of(scores > score_thresh)
    class_count = pred_scores.shape[1]
    pairs = pairs[rows]
    place = pairs // class_count
    chosen = best_anchors[place]
    boxes = self.box2box_transform.apply_deltas(pred_deltas[chosen], anchors.tensor[chosen])
    classes = pairs - place * class_count
    fields = {"pred_boxes": Boxes(boxes), "scores": scores[rows], "pred_classes": classes}
    return with_class_scores(Instances(image_size, **fields), pred_scores, chosen)


@rewrite(
    _PACKAGE + "retinanet:RetinaNet.inference_single_image",
    _PACKAGE + "fcos:FCOS.inference_single_image",
)
def detect(
    self: Any, anchors: list[Boxes], box_cls: list[Tensor], box_delta: list[Tensor], image_size: Any
) -> Instances:
    found = self._decode_multi_level_predictions(
        anchors, box_cls, box_delta, self.test_score_thresh, self.test_topk_candidates, image_size
    )
    candidates = found.pred_boxes.tensor, found.scores, found.pred_classes
    if rows_are_fixed():
        passing, limit = found.scores > self.test_score_thresh, self.max_detections_per_image
        rows, valid = padded_nms(*candidates, passing, self.test_nms_thresh, limit)
        return Instances(marked(image_size, valid), **found[rows].get_fields())
    return found[grouped_nms(*candidates, self.test_nms_thresh, self.max_detections_per_image)]
