"""Proposal selection of the region proposal network, for upright and rotated boxes."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances, RotatedBoxes
from torch import Tensor

from d2trace.capture.rewrites.fixed_rows import blanked, marked, padded_nms, rows_are_fixed
from d2trace.capture.rewrites.registry import original, rewrite
from d2trace.capture.rewrites.rotated_nms import grouped_rotated_nms
from d2trace.capture.rewrites.selection import finite_rows, grouped_nms, indices_of, top

_PACKAGE = "detectron2.modeling.proposal_generator."


def _select(
    boxes_at: Callable[[int, int, Tensor], Tensor],
    logits: list[Tensor],
    image_sizes: list[Any],
    nms_thresh: float,
    pre_nms_topk: int,
    post_nms_topk: int,
    min_box_size: float,
) -> list[Instances]:
    """`boxes_at(level, image, anchors)` gives the boxes of the chosen anchors."""
    results = []
    for image, image_size in enumerate(image_sizes):
        best = [top(level[image], pre_nms_topk) for level in logits]
        scores, _, exists = (torch.cat(column) for column in zip(*best))
        coordinates = torch.cat([boxes_at(n, image, chosen[1]) for n, chosen in enumerate(best)])
        levels = torch.cat([torch.full((pre_nms_topk,), n) for n in range(len(best))])
        rotated = coordinates.shape[1] == 5
        boxes = (RotatedBoxes if rotated else Boxes)(coordinates)
        boxes.clip(image_size)
        usable = exists & finite_rows(torch.cat([coordinates, scores[:, None]], 1))
        usable = usable & boxes.nonempty(threshold=min_box_size)
        if rows_are_fixed():
            rows, valid = padded_nms(
                boxes.tensor, scores, levels, usable, nms_thresh, post_nms_topk
            )
            fields = {"proposal_boxes": Boxes(blanked(boxes.tensor[rows], valid))}
            results.append(
                Instances(marked(image_size, valid), **fields, objectness_logits=scores[rows])
            )
            continue
        rows = indices_of(usable)
        suppress = grouped_rotated_nms if rotated else grouped_nms
        kept = suppress(boxes.tensor[rows], scores[rows], levels[rows], nms_thresh, post_nms_topk)
        rows = rows[kept]
        results.append(
            Instances(image_size, proposal_boxes=boxes[rows], objectness_logits=scores[rows])
        )
    return results


@rewrite(
    _PACKAGE + "proposal_utils:find_top_rpn_proposals", _PACKAGE + "rrpn:find_top_rrpn_proposals"
)
def find_top_proposals(
    proposals: list[Tensor],
    pred_objectness_logits: list[Tensor],
    image_sizes: list[Any],
    nms_thresh: float,
    pre_nms_topk: int,
    post_nms_topk: int,
    min_box_size: float,
    training: bool,
) -> list[Instances]:
    return _select(
        lambda level, image, chosen: proposals[level][image][chosen],
        pred_objectness_logits,
        image_sizes,
        nms_thresh,
        pre_nms_topk,
        post_nms_topk,
        min_box_size,
    )


@rewrite(_PACKAGE + "rpn:RPN.predict_proposals", tuning="late_decode")
def decode_chosen_only(
    self: RPN,
    anchors: list[Boxes],
    pred_objectness_logits: list[Tensor],
    pred_anchor_deltas: list[Tensor],
    image_sizes: list[Any],
) -> list[Instances]:
    transform = self.box2box_transform
    stock_decoding = getattr(self._decode_proposals, "__func__", None) is original(
        RPN, "_decode_proposals"
    )
    if not stock_decoding or type(transform) is not Box2BoxTransform:
        arguments = anchors, pred_objectness_logits, pred_anchor_deltas, image_sizes
        return original(RPN, "predict_proposals")(self, *arguments)
    return _select(
        lambda level, image, chosen: transform.apply_deltas(
            pred_anchor_deltas[level][image][chosen], anchors[level].tensor[chosen]
        ),
        pred_objectness_logits,
        image_sizes,
        self.nms_thresh,
        self.pre_nms_topk[False],
        self.post_nms_topk[False],
        self.min_box_size,
    )
