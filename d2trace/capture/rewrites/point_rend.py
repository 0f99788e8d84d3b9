"""PointRend's mask refinement, for any number of detections."""

from typing import Any

import torch
from detectron2.modeling.roi_heads import mask_head
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from d2trace.capture.graph.shapes import size_tensor
from d2trace.capture.rewrites.registry import rewrite

_PACKAGE = "detectron2.projects.point_rend."


def _cell_centres(cells: Tensor, height: Any, width: Any) -> Tensor:
    row = cells // width
    steps = 1 / torch.stack([size_tensor(width), size_tensor(height)])
    return steps / 2 + torch.stack([cells - row * width, row], -1).float() * steps


@rewrite(_PACKAGE + "point_features:generate_regular_grid_point_coords")
def regular_points(R: Any, side_size: int, device: Any) -> Tensor:
    return _cell_centres(torch.arange(side_size**2), side_size, side_size)[None].expand(R, -1, -1)


@rewrite(_PACKAGE + "point_features:get_uncertain_point_coords_on_grid")
def uncertain_points(uncertainty_map: Tensor, num_points: int) -> tuple[Tensor, Tensor]:
    height, width = uncertainty_map.shape[2:]
    cells = uncertainty_map.flatten(1).topk(torch.sym_min(height * width, num_points))[1]
    return cells, _cell_centres(cells, height, width)


@rewrite(_PACKAGE + "point_features:get_point_coords_wrt_image")
def points_in_image(boxes_coords: Tensor, point_coords: Tensor) -> Tensor:
    low, high = boxes_coords[:, None].split(2, 2)
    return point_coords * (high - low) + low


@rewrite(_PACKAGE + "mask_head:PointRendMaskHead._subdivision_inference")
def refine(
    self: Any, features: Any, mask_representations: Tensor, instances: list[Instances]
) -> list[Instances]:
    boxes = [found.pred_boxes for found in instances]
    classes = torch.cat([found.pred_classes for found in instances])
    count, side = classes.shape[0], self.mask_point_subdivision_init_resolution

    def own_class_logits(points: Tensor) -> Tensor:
        # Only the predicted class's mask is ever read, so the others are not enlarged.
        fine = self._point_pooler(features, boxes, points)
        logits = self._get_point_logits(fine, points, mask_representations)
        return logits[:, 0] if logits.shape[1] == 1 else logits[torch.arange(count), classes]

    logits = own_class_logits(regular_points(count, side, None)).reshape(count, 1, side, side)
    for _ in range(self.mask_point_subdivision_steps):
        logits = F.interpolate(logits, scale_factor=2, mode="bilinear", align_corners=False)
        cells, points = uncertain_points(-logits.abs(), self.mask_point_subdivision_num_points)
        logits = logits.flatten(1).scatter(1, cells, own_class_logits(points)).reshape(logits.shape)
    mask_head.mask_rcnn_inference(logits, instances)
    return instances
