"""Top-k, thresholds and NMS in forms that hold for any number of boxes, in every runtime."""

from typing import Any

import torch
import torchvision
from torch import Tensor

from d2trace.capture.graph.shapes import require, upper_bound
from d2trace.capture.rewrites.registry import rewrite

TENSORRT_TOP_K = 3839
_LOWEST = torch.finfo(torch.float32).min


def indices_of(mask: Tensor, limit: int | None = None) -> Tensor:
    """Where a 1-D mask is true. `limit` states how many entries can be true at most."""
    indices = mask.nonzero()[:, 0]
    limit = upper_bound(mask.shape[0]) if limit is None else limit
    if limit is not None:
        require(indices.shape[0] <= limit)
    return indices


def first(values: Tensor, count: int) -> Tensor:
    """`values[:count]`, for a length that may be smaller than `count`."""
    return values.index_select(0, indices_of(torch.arange(values.shape[0]) < count, count))


def pad_rows(values: Tensor, count: int) -> Tensor:
    """Exactly `count` rows: the first of `values`, then zeros."""
    padded = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return padded.index_select(0, torch.arange(count).clamp(max=values.shape[0]))


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The k best of 1-D scores with a constant k: values, indices, and which of them exist."""
    count = scores.shape[0]
    padded = torch.cat([scores, scores.new_full((k,), _LOWEST)])
    values, indices = padded.topk(min(k, TENSORRT_TOP_K))
    while values.shape[0] < k:
        rest = padded.scatter(0, indices, torch.full_like(values, -torch.inf))
        more = rest.topk(min(k - values.shape[0], TENSORRT_TOP_K))
        values, indices = torch.cat([values, more[0]]), torch.cat([indices, more[1]])
    exists = indices < count
    return values, indices * exists, exists


def finite_rows(values: Tensor) -> Tensor:
    # Zero times infinity or NaN is NaN. Fewer runtimes have IsInf than have this.
    return (values - values).sum(1) == 0


def nms(boxes: Tensor, scores: Tensor, threshold: float, limit: int | None = None) -> Tensor:
    kept = torchvision.ops.nms(boxes, scores, float(threshold))
    return kept if limit is None else first(kept, limit)


def grouped_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int | None = None
) -> Tensor:
    """NMS within each group, as one NMS over boxes that are moved apart by group."""
    extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)])
    step = extent.amax(0) - extent.amin(0) + 1
    # A square grid rather than a line keeps coordinates small, and so keeps their precision.
    groups = groups.float()
    side = (torch.cat([groups, groups.new_zeros(1)]).amax(0) + 1).sqrt().ceil()
    row = ((groups + 0.5) / side).floor()
    shift = (torch.stack([groups - row * side, row], 1) - (side / 2).floor()) * step
    return nms(boxes + torch.cat([shift, shift], 1), scores, threshold, limit)


@rewrite("detectron2.layers.nms:batched_nms", "torchvision.ops.boxes:batched_nms")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    return grouped_nms(boxes.float(), scores, idxs, iou_threshold)
