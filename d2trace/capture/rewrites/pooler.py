"""`ROIPooler` for any number of boxes on each level, none included."""

from typing import Any

import torch
from torch import Tensor

from d2trace.capture.rewrites.fixed_rows import rows_are_fixed
from d2trace.capture.rewrites.registry import rewrite
from d2trace.capture.rewrites.selection import indices_of
from d2trace.tracing.probes import assert_fx_safe


@rewrite("detectron2.modeling.poolers:ROIPooler.forward")
def pool(self: Any, x: list[Tensor], box_lists: list[Any]) -> Tensor:
    levels = len(self.level_poolers)
    assert_fx_safe(len(x) == levels, "the pooler needs one feature map for each level")
    rois = torch.cat([_with_image(boxes, image) for image, boxes in enumerate(box_lists)])
    if levels == 1:
        return self.level_poolers[0](x[0], rois)

    # Comparisons rather than a logarithm, which runtimes round differently at powers of two.
    ratio = torch.cat([boxes.area() for boxes in box_lists]).sqrt() / self.canonical_box_size + 1e-8
    steps = [2.0 ** (self.min_level + n - self.canonical_level) for n in range(1, levels)]
    low, high = torch.tensor([[0.0, *steps], [*steps, torch.inf]])[:, :, None]
    member = (ratio >= low) & (ratio < high)
    if rows_are_fixed():
        return _on_every_level(self.level_poolers, x, rois, member)
    pooled = [
        pooler(features, rois[indices_of(member[level])])
        for level, (pooler, features) in enumerate(zip(self.level_poolers, x))
    ]
    # Row 0 is for boxes that have no level (a negative area); detectron2 gives them zeros.
    stacked = torch.cat([pooled[0].new_zeros(1, *pooled[0].shape[1:]), *pooled])
    flags = member.long()
    position = (flags.flatten().cumsum(0).reshape(flags.shape) * flags).sum(0)
    return stacked.index_select(0, position)


def _on_every_level(poolers: Any, maps: list[Tensor], rois: Tensor, member: Tensor) -> Tensor:
    """On the levels that are not its own, a box is one pixel, which costs next to nothing."""
    total = None
    for pooler, features, own in zip(poolers, maps, member.unbind()):
        boxes = torch.where(own[:, None], rois, torch.tensor([0.0, 0.0, 0.0, 1.0, 1.0]))
        total = torch.where(
            own[:, None, None, None], pooler(features, boxes), 0 if total is None else total
        )
    return total


def _with_image(boxes: Any, image: int) -> Tensor:
    # A pooler that is exported on its own gets the boxes of all images in one list entry.
    if (index := getattr(boxes, "image_index", None)) is not None:
        return torch.cat([index.float()[:, None], boxes.tensor], 1)
    return torch.cat([boxes.tensor.new_full((boxes.tensor.shape[0], 1), image), boxes.tensor], 1)
