"""Keypoints from heat maps, without a loop over the boxes.

detectron2 enlarges each heat map to its box and takes the best pixel. Doing that for all boxes at
once would take gigabytes. But between four heat values the enlarged map is one bicubic patch, which
never rises above its Bezier control points. So only the patches that could win are enlarged.
"""

from functools import reduce
from itertools import product

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import fresh_size
from d2trace.capture.rewrites.fixed_rows import longest_side, rows_are_fixed
from d2trace.capture.rewrites.registry import rewrite
from d2trace.settings import STATIC_PATCHES

_BORDER = 2
_TIE = 5e-5  # relative; within it, rounding would make every patch of a flat map a contender
_FAR = 1e30


def _bicubic_weights(pixels: Tensor, scale: Tensor, cells: Tensor) -> Tensor:
    """What each pixel of a box takes from `cells` of the padded heat map, along a new last axis."""
    distance = (((pixels + 0.5) * scale - 0.5)[..., None] - (cells.float() - _BORDER)).abs()
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = -0.75 * (distance - 1) * (distance - 2).clamp(max=0).square()
    return torch.where(distance <= 1, near, far)


def _patch_starts(length: Tensor, side: int) -> Tensor:
    """The first pixel of each of the `side` + 1 patches along an axis, and the end of the last."""
    starts = (((2 * torch.arange(side + 2).float() - 1) * length - side) / (2 * side)).ceil()
    return torch.minimum(starts.clamp(min=0), length)


def _control_weights(starts: Tensor, length: Tensor, side: int) -> list[Tensor]:
    """For the four control points between each patch's first pixel and its last."""
    first, cells = starts[:, :-1], torch.arange(side + 2 * _BORDER)
    reach = (starts[:, 1:] - 1 - first).clamp(min=0)
    a, b, c, d = (_bicubic_weights(first + reach * n / 3, side / length, cells) for n in range(4))
    return [a, (18 * b - 5 * a - 9 * c + 2 * d) / 6, (18 * c - 5 * d - 9 * b + 2 * a) / 6, d]


def _contenders(
    padded: Tensor, starts: list[Tensor], lengths: list[Tensor], sides: list[int]
) -> tuple[Tensor, Tensor]:
    """N x joints x K patches, one of which holds the best pixel, and whether each holds any."""
    down, across = (_control_weights(*axis) for axis in zip(starts, lengths, sides))
    strips = [weights[:, None] @ padded for weights in down]
    columns = [weights[:, None].transpose(2, 3) for weights in across]
    ends = list(product((0, 3), repeat=2))
    others = [point for point in product(range(4), repeat=2) if point not in ends]
    corners = reduce(torch.maximum, (strips[i] @ columns[j] for i, j in ends))
    ceiling = reduce(torch.maximum, (strips[i] @ columns[j] for i, j in others), corners)
    tall, wide = (start[:, None, 1:] > start[:, None, :-1] for start in starts)
    filled = tall[..., None] & wide[..., None, :]
    ceiling, corners = (torch.where(filled, x, -_FAR).flatten(2) for x in (ceiling, corners))
    # Corners are pixels, so the best of them is the height to beat.
    reached, leader = corners.max(2, keepdim=True)
    ceiling = torch.where(torch.arange(ceiling.shape[2]) == leader, _FAR, ceiling)
    could_win = ceiling > reached + _TIE * reached.abs().clamp(min=1)
    if rows_are_fixed():
        heights, patches = ceiling.topk(min(STATIC_PATCHES, ceiling.shape[2]))
        return patches, heights > -_FAR
    most = could_win.float().sum(2).flatten().amax(0).clamp(min=2)
    # All are ranked, since TensorRT wants a constant k.
    wanted = torch.arange(fresh_size(most.long(), 2, ceiling.shape[2]))
    heights, patches = (ranked.index_select(2, wanted) for ranked in ceiling.topk(ceiling.shape[2]))
    return patches, heights > -_FAR


@rewrite("detectron2.structures.keypoints:heatmaps_to_keypoints")
def best_pixels(maps: Tensor, rois: Tensor) -> Tensor:
    # One spare box, dropped at the end, since several runtimes cannot reduce an empty tensor.
    boxes = maps.shape[0]
    maps = torch.cat([maps, maps.new_zeros(1, *maps.shape[1:])])
    rois = torch.cat([rois, rois.new_zeros(1, 4)])
    sides = list(maps.shape[2:])
    origin = rois[:, 1:2], rois[:, 0:1]
    extent = [(rois[:, 3 - axis, None] - origin[axis]).clamp(min=1) for axis in (0, 1)]
    lengths = [value.ceil() for value in extent]
    padded = maps
    for axis, side in enumerate(sides):
        repeated_edges = (torch.arange(side + 2 * _BORDER) - _BORDER).clamp(0, side - 1)
        padded = padded.index_select(2 + axis, repeated_edges)

    starts = [_patch_starts(*axis) for axis in zip(lengths, sides)]
    patches, filled = _contenders(padded, starts, lengths, sides)
    patch_rows = patches // (sides[1] + 1)

    windows, cells, weights = [], [], []
    for axis, chosen in enumerate([patch_rows, patches - patch_rows * (sides[1] + 1)]):
        length, side = lengths[axis], sides[axis]
        span = -(-longest_side() // side) + 1
        if not rows_are_fixed():
            span = fresh_size((length.flatten().amax(0) / side).ceil().long() + 1, low=2)
        first, end = (
            starts[axis].gather(1, chosen.flatten(1) + n).view_as(chosen)[..., None] for n in (0, 1)
        )
        windows.append(torch.minimum(first + torch.arange(span).float(), end - 1))
        cells.append(chosen[..., None] + torch.arange(4))
        scale = (side / length)[..., None, None]
        weights.append(_bicubic_weights(windows[axis], scale, cells[axis][..., None, :]))
    places = cells[0][..., None] * padded.shape[3] + cells[1][..., None, :]
    values = padded.flatten(2).gather(2, places.flatten(2)).view_as(places)
    heat = weights[0] @ values @ weights[1].transpose(3, 4)
    heat = torch.where(filled[..., None, None], heat, -_FAR)
    logit, winner = heat.flatten(2).max(2, keepdim=True)

    y, x = (
        (window.expand_as(heat).flatten(2).gather(2, winner) + 0.5)
        * (extent[axis] / lengths[axis])[:, None]
        + origin[axis][:, None]
        for axis, window in enumerate([windows[0][..., None], windows[1][..., None, :]])
    )
    score = 1 / (maps.flatten(2) - logit).exp().sum(2, keepdim=True)
    return torch.cat([x, y, logit, score], 2).index_select(0, torch.arange(boxes))
