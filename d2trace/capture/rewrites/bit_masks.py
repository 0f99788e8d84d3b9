"""The boxes around masks, without a loop over them."""

from typing import Any

import torch
from torch import Tensor

from d2trace.capture.rewrites.registry import rewrite
from d2trace.models.structures import Boxes


def outlines(masks: Tensor) -> Tensor:
    """N x 4 boxes around N x H x W masks. An empty mask has a box of zeros."""
    # One spare mask, dropped at the end, since several runtimes cannot reduce an empty tensor.
    count = masks.shape[0]
    masks = torch.cat([masks, masks.new_zeros(1, *masks.shape[1:])]).float()
    edges = []
    for axis in (1, 2):
        covered = masks.amax(axis)
        place = torch.arange(covered.shape[1]).float()
        high = (covered * (place + 1)).amax(1)
        edges.append((torch.where(covered > 0, place, high[:, None]).amin(1), high))
    (left, right), (top, bottom) = edges
    return torch.stack([left, top, right, bottom], 1).index_select(0, torch.arange(count))


@rewrite("detectron2.structures.masks:BitMasks.get_bounding_boxes")
def bounding_boxes(self: Any) -> Boxes:
    return Boxes(outlines(self.tensor))
