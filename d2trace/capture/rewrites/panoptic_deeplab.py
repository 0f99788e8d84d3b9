"""Panoptic-DeepLab's loops over instances and classes, as histograms."""

from collections.abc import Collection
from typing import Any

import torch
from detectron2.modeling.postprocessing import sem_seg_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor

from d2trace.capture.graph.shapes import fresh_size
from d2trace.capture.rewrites.bit_masks import outlines
from d2trace.capture.rewrites.panoptic import histogram, is_among
from d2trace.capture.rewrites.registry import original, rewrite
from d2trace.capture.rewrites.selection import indices_of

_PACKAGES = ("detectron2.projects.panoptic_deeplab", "panoptic_deeplab")


@rewrite(*(f"{package}.post_processing:merge_semantic_and_instance" for package in _PACKAGES))
def vote(
    sem_seg: Tensor,
    ins_seg: Tensor,
    semantic_thing_seg: Tensor,
    label_divisor: int,
    thing_ids: Collection[int],
    stuff_area: int,
    void_label: int,
) -> Tensor:
    """Each instance takes the class of most of its pixels, and a number within that class."""
    labels, owners = sem_seg.flatten(), ins_seg.flatten()
    in_thing, free = (owners > 0) & (semantic_thing_seg.flatten() > 0), owners == 0
    classes, count = (fresh_size(values.amax(0) + 1, low=1) for values in (labels, owners))
    votes = histogram(owners * classes + labels, in_thing.long(), count * classes)
    votes = votes.reshape(count, classes).float()
    elected, exists, order = votes.argmax(1), votes.amax(1) > 0, torch.arange(count)
    number = ((elected[:, None] == elected) & exists & (order <= order[:, None])).long().sum(1)

    large = histogram(labels, free.long(), classes) >= stuff_area
    is_stuff = (large & ~is_among(torch.arange(classes), thing_ids))[labels] & free
    rest = torch.where(is_stuff, labels * label_divisor, void_label)
    panoptic = torch.where(in_thing, (elected * label_divisor + number)[owners], rest)
    return panoptic.reshape(sem_seg.shape)


@rewrite(*(f"{package}.panoptic_seg:PanopticDeepLab.forward" for package in _PACKAGES))
def forward(self: Any, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The model's own, up to the loop that makes instances."""
    owner = next(cls for cls in type(self).__mro__[::-1] if cls.__name__ == "PanopticDeepLab")
    wanted, heat_maps = self.predict_instances, []
    self.predict_instances = False
    try:
        with self.ins_embed_head.register_forward_hook(lambda *call: heat_maps.append(call[2][0])):
            results = original(owner, "forward")(self, batched_inputs)
    finally:
        self.predict_instances = wanted
    for result, heat, given in zip(results, heat_maps[0], batched_inputs) if wanted else ():
        heat = sem_seg_postprocess(heat, given["image"].shape[-2:], given["height"], given["width"])
        things = self.meta.thing_dataset_id_to_contiguous_id.values()
        maps = result["panoptic_seg"][0], result["sem_seg"], heat[0]
        result["instances"] = _instances(*maps, things, self.meta.label_divisor, self.top_k)
    return results


def _instances(
    panoptic: Tensor, logits: Tensor, heat: Tensor, things: Any, divisor: int, limit: int | None
) -> Instances:
    """A score is the mean probability of the thing's class, times the heat at its centroid."""
    ids, known = panoptic.clamp(min=0), panoptic >= 0
    present = histogram(ids.flatten(), known.long().flatten(), logits.shape[0] * divisor) > 0
    is_thing = is_among(torch.arange(logits.shape[0]), things)[:, None].expand(-1, divisor)
    chosen = indices_of(present & is_thing.flatten(), limit)
    # A spare, empty mask, since several runtimes cannot reduce an empty tensor.
    masks = panoptic == torch.cat([chosen, chosen.new_full((1,), -2)])[:, None, None]
    weights = masks.float()
    by_row, by_column = weights.sum(2).long(), weights.sum(1).long()
    area = by_row.sum(1).clamp(min=1)
    y, x = ((n * torch.arange(n.shape[1])).sum(1) // area for n in (by_row, by_column))
    sureness = logits.softmax(0).gather(0, (ids // divisor)[None])
    scores = (weights * sureness).sum(2).sum(1) / area * heat[y, x]
    rows = torch.arange(chosen.shape[0])
    masks = masks[rows]
    fields = {"pred_classes": chosen // divisor, "pred_masks": masks, "scores": scores[rows]}
    return Instances(tuple(panoptic.shape), **fields, pred_boxes=Boxes(outlines(masks)))
