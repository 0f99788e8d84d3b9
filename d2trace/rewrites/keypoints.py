"""Keypoints from heat maps, without a loop over the boxes.

detectron2 enlarges each heat map to its box and takes the best pixel. Doing that for all boxes at
once would take gigabytes, so this evaluates the same bicubic surface on a grid of the box's
pixels, then on every pixel around the best grid points.
"""

import torch
from torch import Tensor

from d2trace.rewrites.registry import rewrite
from d2trace.tracing.shapes import fresh_size

_GRID_POINTS_PER_CELL = 2
_CANDIDATES = 24
_BORDER = 2


def _bicubic_weights(pixels: Tensor, length: Tensor, side: int) -> Tensor:
    """N x P pixels of boxes `length` long, as N x P weights over the padded heat map's cells."""
    place = (pixels + 0.5) * (side / length) - 0.5
    distance = (place[:, :, None] - (torch.arange(side + 2 * _BORDER).float() - _BORDER)).abs()
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = -0.75 * (distance - 1) * (distance - 2).clamp(max=0).square()
    return torch.where(distance <= 1, near, far)


def _inside(pixels: Tensor, length: Tensor) -> Tensor:
    return torch.minimum(pixels.clamp(min=0), length - 1)


@rewrite("detectron2.structures.keypoints:heatmaps_to_keypoints")
def best_pixels(maps: Tensor, rois: Tensor) -> Tensor:
    # One spare box, dropped at the end, since several runtimes cannot reduce an empty tensor.
    boxes = maps.shape[0]
    maps = torch.cat([maps, maps.new_zeros(1, *maps.shape[1:])])
    rois = torch.cat([rois, rois.new_zeros(1, 4)])
    count, joints, *sides = maps.shape
    origin = rois[:, 1:2], rois[:, 0:1]
    extent = [(rois[:, 3 - axis, None] - origin[axis]).clamp(min=1) for axis in (0, 1)]
    lengths = [value.ceil() for value in extent]
    padded = maps
    for axis, side in enumerate(sides):
        repeated_edges = (torch.arange(side + 2 * _BORDER) - _BORDER).clamp(0, side - 1)
        padded = padded.index_select(2 + axis, repeated_edges)

    points = [side * _GRID_POINTS_PER_CELL for side in sides]
    grids = [
        ((torch.arange(n).float() + 0.5) * size / n).floor() for n, size in zip(points, lengths)
    ]
    down, across = (_bicubic_weights(*axis)[:, None] for axis in zip(grids, lengths, sides))
    best = (down @ padded @ across.transpose(2, 3)).flatten(2).topk(_CANDIDATES)[1].flatten(1)
    best_rows = best // points[1]

    windows, weights = [], []
    for axis, chosen in enumerate([best_rows, best - best_rows * points[1]]):
        length, side = lengths[axis], sides[axis]
        longest = length.flatten().amax(0)
        radius = (longest / (2 * points[axis])).ceil()
        span = fresh_size((2 * radius + 1).long(), low=3)
        offsets = torch.arange(span).float() - radius
        window = _inside(grids[axis].gather(1, chosen)[:, :, None] + offsets, length[:, :, None])
        pixels = torch.arange(fresh_size(longest.long(), low=1)).float()
        table = _bicubic_weights(pixels[None], length, side).flatten(0, 1)
        rows = window.long() + torch.arange(count)[:, None, None] * pixels.shape[0]
        weights.append(table[rows].unflatten(1, (joints, _CANDIDATES)))
        windows.append(window.unflatten(1, (joints, _CANDIDATES)))
    partial = (weights[0].flatten(2, 3) @ padded).reshape(*weights[0].shape[:4], padded.shape[3])
    heat = partial @ weights[1].transpose(3, 4)
    logit, winner = heat.flatten(2).max(2, keepdim=True)

    y, x = (
        (window.expand_as(heat).flatten(2).gather(2, winner) + 0.5)
        * (extent[axis] / lengths[axis])[:, None]
        + origin[axis][:, None]
        for axis, window in enumerate([windows[0][..., None], windows[1][..., None, :]])
    )
    score = 1 / (maps.flatten(2) - logit).exp().sum(2, keepdim=True)
    return torch.cat([x, y, logit, score], 2).index_select(0, torch.arange(boxes))
