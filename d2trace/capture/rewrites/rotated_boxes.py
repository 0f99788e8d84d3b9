"""Clipping, scaling, decoding and pooling of rotated boxes, in standard operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from d2trace.capture.graph.shapes import fresh_size
from d2trace.capture.rewrites.registry import rewrite
from d2trace.capture.rewrites.structures import corner_factors
from d2trace.tracing.torch_private import pair

_BOXES = "detectron2.structures.rotated_boxes:RotatedBoxes."


def _wrap_degrees(angle: Tensor) -> Tensor:
    shifted = angle + 180
    return shifted - (shifted / 360).floor() * 360 - 180


@rewrite(_BOXES + "clip")
def clip(self: Any, box_size: Any, clip_angle_threshold: float = 1.0) -> None:
    centre, size, angle = self.tensor.split(2, 1)
    angle = _wrap_degrees(angle)
    limit = corner_factors(box_size[1], box_size[0])[:2]
    low, high = (torch.minimum((centre + s * size).clamp(min=0), limit) for s in (-0.5, 0.5))
    clipped = torch.cat([(low + high) / 2, torch.minimum(size, high - low)], 1)
    upright = angle.abs() <= clip_angle_threshold
    self.tensor = torch.cat([torch.where(upright, clipped, self.tensor[:, :4]), angle], 1)


@rewrite(_BOXES + "scale")
def scale(self: Any, scale_x: Any, scale_y: Any) -> None:
    x, y, width, height, angle = self.tensor.unbind(1)
    cos, sin = (angle * math.pi / 180).cos(), (angle * math.pi / 180).sin()
    width = width * ((scale_x * cos).square() + (scale_y * sin).square()).sqrt()
    height = height * ((scale_x * sin).square() + (scale_y * cos).square()).sqrt()
    angle = torch.atan2(scale_x * sin, scale_y * cos) * 180 / math.pi
    self.tensor = torch.stack([x * scale_x, y * scale_y, width, height, angle], 1)


@rewrite("detectron2.modeling.box_regression:Box2BoxTransformRotated.apply_deltas")
def apply_deltas(self: Any, deltas: Tensor, boxes: Tensor) -> Tensor:
    rows, columns = deltas.shape
    weights = torch.tensor([float(weight) for weight in self.weights])
    shift, growth, turn = (deltas.reshape(rows, columns // 5, 5) / weights).split(2, 2)
    centre, size, angle = boxes[:, None].split(2, 2)
    grown = growth.clamp(max=self.scale_clamp).exp() * size
    turned = _wrap_degrees(turn * 180 / math.pi + angle)
    return torch.cat([shift * size + centre, grown, turned], 2).reshape(rows, columns)


@rewrite("detectron2.layers.roi_align_rotated:ROIAlignRotated.forward")
def align(self: Any, input: Tensor, rois: Tensor) -> Tensor:
    """Each box takes its own number of samples per bin, so the samples form one ragged list."""
    count = rois.shape[0]
    rois = torch.cat([rois, rois.new_tensor([[0, 0, 0, 1, 1, 0]])])  # never an empty list
    bins_down, bins_across = pair(self.output_size)
    bins = torch.tensor([float(bins_across), float(bins_down)])
    size = rois[:, 3:5] * self.spatial_scale
    samples = (size / bins).ceil()
    if self.sampling_ratio > 0:
        samples = torch.full_like(size, self.sampling_ratio)
    most = samples.amax(0).long()
    columns, rows = (torch.arange(fresh_size(most[axis], low=1)).float() for axis in (0, 1))
    wanted = (columns[:, None] < samples[:, :1, None]) & (rows < samples[:, 1:, None])
    listed = wanted.nonzero()
    owner = listed[:, 0]

    roi, size, samples = rois[owner], size[owner], samples[owner]
    within = (listed[:, 1:].float() + 0.5) / samples
    u = ((torch.arange(bins_across) + within[:, :1]) / bins_across - 0.5) * size[:, :1]
    v = ((torch.arange(bins_down) + within[:, 1:]) / bins_down - 0.5) * size[:, 1:]
    u, v = u[:, None], v[:, :, None]
    image, centre_x, centre_y, _, _, angle = roi[:, :, None].split(1, 1)
    cos, sin = (angle * math.pi / 180).cos(), (angle * math.pi / 180).sin()
    x = (u * cos + v * sin + centre_x * self.spatial_scale - 0.5).flatten(1)
    y = (v * cos - u * sin + centre_y * self.spatial_scale - 0.5).flatten(1)
    width, height = corner_factors(input.shape[3], input.shape[2])[:2]
    weight = ((x >= -1) & (x <= width) & (y >= -1) & (y <= height)) / (
        samples[:, :1] * samples[:, 1:]
    )
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], 2)[None]
    values = None
    for index, features in enumerate(input.split(1)):
        sampled = F.grid_sample(features, grid, padding_mode="border", align_corners=False)[0]
        sampled = sampled * (weight * (image[:, 0] == index))
        values = sampled if values is None else values + sampled
    assert values is not None
    total = values.new_zeros(count + 1, input.shape[1], bins_down * bins_across)
    total = total.index_put((owner,), values.transpose(0, 1), accumulate=True)
    return total.index_select(0, torch.arange(count)).unflatten(2, (bins_down, bins_across))
