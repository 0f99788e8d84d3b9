"""Eager's scores for all classes. detectron2's own functions run, and are only watched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from d2trace.signature import CLASS_SCORES
from d2trace.tracing.patcher import Patcher, unpatched


@contextmanager
def class_scores_added() -> Iterator[None]:
    from detectron2.modeling.meta_arch.dense_detector import DenseDetector
    from detectron2.modeling.roi_heads import fast_rcnn, rotated_fast_rcnn

    upright = unpatched(fast_rcnn.fast_rcnn_inference_single_image)
    rotated = unpatched(rotated_fast_rcnn.fast_rcnn_inference_single_image_rotated)
    decode = unpatched(DenseDetector._decode_per_level_predictions)

    def decode_level(
        self: Any, anchors: Any, pred_scores: Tensor, pred_deltas: Tensor, *rest: Any, **named: Any
    ) -> Any:
        found = decode(self, anchors, pred_scores, deltas := _Watched(pred_deltas), *rest, **named)
        found.set(CLASS_SCORES, pred_scores[deltas.rows])
        return found

    with Patcher() as patcher:
        patcher.patch_everywhere({one: partial(_of_box_head, one) for one in (upright, rotated)})
        patcher.patch(DenseDetector, "_decode_per_level_predictions", decode_level)
        yield


def _of_box_head(
    infer: Callable[..., Any], boxes: Tensor, scores: Tensor, *rest: Any, **named: Any
) -> Any:
    finite = boxes.isfinite().all(1) & scores.isfinite().all(1)  # it numbers only those
    found, rows = infer(boxes, scores, *rest, **named)
    found.set(CLASS_SCORES, scores[finite][rows, :-1])
    return found, rows


class _Watched:
    """A dense head does not return the anchors that it chose, but it looks up their deltas."""

    def __init__(self, deltas: Tensor) -> None:
        self.deltas = deltas

    def __getitem__(self, rows: Tensor) -> Tensor:
        self.rows = rows
        return self.deltas[rows]
