"""Merging instances and the semantic map into one panoptic map, with tensors only."""

from collections.abc import Collection

import torch
from detectron2.structures import Instances
from torch import Tensor

from d2trace.capture.graph.shapes import fresh_size, upper_bound
from d2trace.capture.rewrites.fixed_rows import Marked
from d2trace.capture.rewrites.postprocess import paste, unpasted_masks
from d2trace.capture.rewrites.registry import rewrite
from d2trace.capture.rewrites.selection import indices_of, pad_rows, top
from d2trace.errors import TraceError


def _accept_in_turn(masks: Tensor, limit: int, overlap_threshold: float) -> Tensor:
    """Which of the masks (best first, `limit` rows at most) overlap little with accepted ones."""
    area = pad_rows(masks.sum(1), limit)
    allowed = torch.where(area > 0, area * overlap_threshold, -1.0)
    # Each step waits for the one before, so give them only the pixels that masks compete for.
    contested = masks.index_select(1, indices_of(masks.sum(0) > 1))
    contested = torch.cat([contested, contested.new_zeros(contested.shape[0], 1)], 1)
    rows = pad_rows(contested, limit).unbind()
    taken, accepted = torch.zeros_like(rows[0]), []
    for row, most in zip(rows, allowed.unbind()):
        accepted.append(((row * taken).sum() <= most).float())
        taken = torch.maximum(taken, row * accepted[-1])
    return torch.stack(accepted).long()


def histogram(values: Tensor, weights: Tensor, size: int) -> Tensor:
    return weights.new_zeros(size).scatter_add(0, values, weights)


def is_among(labels: Tensor, chosen: Collection[int]) -> Tensor:
    return (labels[:, None] == torch.tensor([*chosen, -2])).long().sum(1) > 0


@rewrite("detectron2.modeling.meta_arch.panoptic_fpn:combine_semantic_and_instance_outputs")
def merge(
    instance_results: Instances,
    semantic_results: Tensor,
    overlap_threshold: float,
    stuff_area_thresh: float,
    instances_score_thresh: float,
) -> tuple[Tensor, Tensor]:
    """The map, and the segment list as rows of (id, is thing, category, detection, area)."""
    found, labels = instance_results, semantic_results.flatten()
    limit = upper_bound(found.scores.shape[0])
    if limit is None:
        raise TraceError(
            "the panoptic merge needs a limit on the number of detections\n"
            "  Add: TEST.DETECTIONS_PER_IMAGE 100"
        )
    scores, order, exists = top(found.scores, limit)
    if isinstance(found.image_size, Marked):  # the rows that count come first, also by score
        exists = exists & found.image_size.valid
    confident = order[indices_of(exists & (scores >= instances_score_thresh))]
    probabilities = unpasted_masks(found)
    if probabilities is None:
        masks = found.pred_masks[confident]
    else:
        boxes = found.pred_boxes.tensor[confident]
        masks = paste(probabilities[confident], boxes, semantic_results.shape)
    # An empty mask at the end, since several runtimes cannot reduce an empty tensor.
    masks = torch.cat([masks.flatten(1), masks.new_zeros(1, labels.shape[0])]).float()

    accepted = _accept_in_turn(masks, limit, overlap_threshold)
    thing_ids = accepted.cumsum(0)
    priority = torch.cat([(limit + 1 - thing_ids) * accepted, accepted.new_zeros(1)]).float()
    strongest = (masks * priority[torch.arange(masks.shape[0])][:, None]).amax(0).long()
    free = strongest == 0

    label_count = fresh_size(labels.amax(0) + 1, low=1)
    categories = torch.arange(label_count)
    stuff_area = histogram(labels, free.long(), label_count)
    present = histogram(labels, torch.ones_like(labels), label_count) > 0
    is_stuff = (present & (categories > 0) & (stuff_area >= stuff_area_thresh)).long()
    stuff_ids = (is_stuff.cumsum(0) + accepted.sum()) * is_stuff
    panoptic = torch.where(free, stuff_ids[labels], limit + 1 - strongest)

    thing_area = histogram(panoptic * ~free, torch.ones_like(labels), limit + 1)[thing_ids]
    classes = pad_rows(found.pred_classes, limit)[order]
    things = torch.stack([thing_ids * accepted, accepted, classes, order, thing_area], 1)
    nothing = torch.zeros_like(categories)
    stuff = torch.stack([stuff_ids, nothing, categories, nothing - 1, stuff_area], 1)
    segments = torch.cat([things, stuff])
    return panoptic.reshape(semantic_results.shape).int(), segments[indices_of(segments[:, 0] > 0)]
