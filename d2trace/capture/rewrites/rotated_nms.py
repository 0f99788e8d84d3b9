"""NMS for rotated boxes in standard operators, since detectron2's kernel will not be there."""

import math

import torch
from torch import Tensor

from d2trace.capture.graph.exporting import repeat_while
from d2trace.capture.rewrites.registry import rewrite
from d2trace.capture.rewrites.selection import first, indices_of


def _crossings(start: Tensor, step: Tensor, half: Tensor) -> tuple[Tensor, Tensor]:
    """When `start + t * step` enters and leaves [-half, half]."""
    step = torch.where(step.abs() < 1e-12, 1e-12, step)
    one, other = (-half - start) / step, (half - start) / step
    return torch.minimum(one, other), torch.maximum(one, other)


def rotated_iou(these: Tensor, those: Tensor) -> Tensor:
    """Row by row. In the frame of `those`, the shared area is the integral of x dy around the
    outline of `these`, with both coordinates clamped to the box. No polygon needs sorting."""
    x, y, width, height, angle = these.split(1, 1)
    other_x, other_y, other_width, other_height, other_angle = those.split(1, 1)
    frame, turn = other_angle * (math.pi / 180), (angle - other_angle) * (math.pi / 180)
    centre_x = (x - other_x) * frame.cos() - (y - other_y) * frame.sin()
    centre_y = (x - other_x) * frame.sin() + (y - other_y) * frame.cos()
    along = width * torch.tensor([0.5, -0.5, -0.5, 0.5, 0.5])
    across = height * torch.tensor([0.5, 0.5, -0.5, -0.5, 0.5])
    xs = centre_x + along * turn.cos() + across * turn.sin()
    ys = centre_y - along * turn.sin() + across * turn.cos()
    start_x, start_y = xs[:, :4], ys[:, :4]
    step_x, step_y = xs[:, 1:] - start_x, ys[:, 1:] - start_y

    half = other_width / 2
    begin, end = (t.clamp(0, 1) for t in _crossings(start_y, step_y, other_height / 2))
    bends = (torch.minimum(torch.maximum(t, begin), end) for t in _crossings(start_x, step_x, half))
    times = torch.stack([begin, *bends, end])
    clamped = torch.minimum(torch.maximum(start_x + times * step_x, -half), half)
    strips = (clamped[1:] + clamped[:-1]) / 2 * (times[1:] - times[:-1]) * step_y
    shared = strips.sum(0).sum(1).abs()
    return shared / ((width * height + other_width * other_height)[:, 0] - shared).clamp(min=1e-14)


def _possible_pairs(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Pairs (better, worse) whose upright hulls share enough area to reach the threshold."""
    x, y, width, height, angle = boxes.unbind(1)
    cos, sin = (angle * (math.pi / 180)).cos().abs(), (angle * (math.pi / 180)).sin().abs()

    def shared_length(centre: Tensor, half: Tensor) -> Tensor:
        low, high = centre - half, centre + half
        return (torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)).clamp(min=0)

    shared = shared_length(x, (width * cos + height * sin) / 2)
    shared = shared * shared_length(y, (width * sin + height * cos) / 2)
    needed, rank = width * height * (0.999 * threshold), torch.arange(boxes.shape[0])
    enough = shared >= torch.maximum(needed[:, None], needed)
    return (enough & (rank[:, None] < rank) & (groups[:, None] == groups)).nonzero()


def grouped_rotated_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int | None = None
) -> Tensor:
    # Two spare boxes of a group of their own, so that there is always at least one pair.
    count = boxes.shape[0]
    scores = torch.cat([scores, scores.new_full((2,), torch.finfo(torch.float32).min)])
    order = scores.sort(descending=True)[1]
    boxes = torch.cat([boxes, boxes.new_ones(2, 5)])[order]
    groups = torch.cat([groups, groups.new_full((2,), -1)])[order]
    pairs = _possible_pairs(boxes, groups, threshold)
    better, worse = pairs[:, 0], pairs[:, 1]
    suppresses = (rotated_iou(boxes[better], boxes[worse]) >= threshold).float()

    # Greedy NMS is the one fixed point of "keep what no kept, better box suppresses".
    everything = torch.ones_like(scores)
    kept, _ = repeat_while(
        _changed, _suppress, (everything, everything * 0), (better, worse, suppresses)
    )
    survivors = order[indices_of((kept > 0) & (order < count))]
    return survivors if limit is None else first(survivors, limit)


def _changed(kept: Tensor, before: Tensor, *_pairs: Tensor) -> Tensor:
    return (kept - before).abs().sum() > 0


def _suppress(
    kept: Tensor, _before: Tensor, better: Tensor, worse: Tensor, suppresses: Tensor
) -> tuple[Tensor, Tensor]:
    hits = (kept * 0).scatter_add(0, worse, kept.index_select(0, better) * suppresses)
    return hits.clamp(max=1).neg() + 1, kept.clone()


@rewrite("detectron2.layers.nms:batched_nms_rotated")
def batched_nms_rotated(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float
) -> Tensor:
    return grouped_rotated_nms(boxes.float(), scores, idxs, iou_threshold)


@rewrite("detectron2.layers.nms:nms_rotated")
def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return grouped_rotated_nms(boxes, scores, torch.zeros_like(scores).long(), iou_threshold)
