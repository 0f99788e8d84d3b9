"""RoiAlign on a CPU as weighted sums of whole pixels, forward and backward.

torchvision's kernel works out one channel of one sample at a time, on one thread.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from d2trace.kernels.winograd import rows_of

_BOXES_AT_A_TIME = 64


class Bins(NamedTuple):
    scale: float
    down: int
    across: int
    samples: int
    aligned: bool


def _taps(
    edges: Tensor, bins: int, length: int, samples: int, aligned: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: the pixels that each bin reads, their weights, and how many a box needs."""
    low, high = edges.T[:, :, None, None]
    step = (high - low if aligned else (high - low).clamp(min=1)) / bins
    count = torch.full_like(step, samples) if samples > 0 else step.ceil()
    sample, divisor = torch.arange(max(int(count.max()), 1)), count.clamp(min=1)
    centre = torch.minimum(sample, divisor - 1) + 0.5
    at = low + torch.arange(bins)[:, None] * step + centre * step / divisor
    share = ((sample < count) & (at >= -1) & (at <= length)) / divisor
    at = at.clamp(0, length - 1)
    first = at.long().amin(2, keepdim=True)
    place, upper = at.long() - first, share * at.frac()
    needed = place.amax((1, 2)) + 2
    weights = at.new_zeros(len(at), bins, int(needed.max()))
    weights.scatter_add_(2, place, share - upper).scatter_add_(2, place + 1, upper)
    return (first + torch.arange(weights.shape[2])).clamp(max=length - 1), weights, needed


def _reads(
    shape: Sequence[int], rois: Tensor, bins: Bins
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Boxes of like size, and for each of their bins a row of pixels and a row of weights."""
    if not len(rois):
        return
    height, width = shape[2:]
    edges = rois[:, 1:] * bins.scale - 0.5 * bins.aligned
    y, y_weights, y_needed = _taps(edges[:, 1::2], bins.down, height, bins.samples, bins.aligned)
    x, x_weights, x_needed = _taps(edges[:, 0::2], bins.across, width, bins.samples, bins.aligned)
    y = (rois[:, :1, None].long() * height + y) * width
    kinds, order = (y_needed * (width + 2) + x_needed).sort()
    for alike in order.split(kinds.unique_consecutive(return_counts=True)[1].tolist()):
        tall, wide = int(y_needed[alike[0]]), int(x_needed[alike[0]])
        for boxes in alike.split(_BOXES_AT_A_TIME):
            by_row: Any = boxes, slice(None), None, slice(tall), None
            by_column: Any = boxes, None, slice(None), None, slice(wide)
            read = (y[by_row] + x[by_column]).reshape(-1, tall * wide)
            yield boxes, read, (y_weights[by_row] * x_weights[by_column]).reshape(read.shape)


def pool_into(result: Tensor, places: Tensor, x: Tensor, rois: Tensor, bins: Bins) -> Tensor:
    """Writes the values of each box of `rois` to its place in `result`."""
    pixels = rows_of(x)
    for boxes, read, weights in _reads(x.shape, rois, bins):
        sums = F.embedding_bag(read, pixels, mode="sum", per_sample_weights=weights)
        result[places[boxes]] = sums.view(len(boxes), bins.down, bins.across, -1).permute(
            0, 3, 1, 2
        )
    return result


def _spread(gradient: Tensor, places: Tensor, shape: Any, rois: Tensor, bins: Bins) -> Tensor:
    """The gradient of the maps: the same sums, but of bins for each pixel."""
    (count, channels, height, width), area = shape, bins.down * bins.across
    terms = [(places[:0], places[:0], gradient.new_zeros(0))]
    for boxes, read, weights in _reads(shape, rois, bins):
        row, tap = weights.nonzero(as_tuple=True)
        terms.append(
            (read[row, tap], places[boxes[row // area]] * area + row % area, weights[row, tap])
        )
    pixel, source, weight = map(torch.cat, zip(*terms))
    order = pixel.argsort(stable=True)
    counts = pixel.bincount(minlength=count * height * width)
    sums = F.embedding_bag(
        source[order],
        gradient,
        counts.cumsum(0) - counts,
        mode="sum",
        per_sample_weights=weight[order],
    )
    return sums.view(count, height, width, channels).permute(0, 3, 1, 2)


class PoolLevels(torch.autograd.Function):
    """RoiAlign of `rois[places[i]]` from `maps[i]`, into one tensor in the order of `rois`."""

    @staticmethod
    def forward(
        ctx: Any, rois: Tensor, places: list[Tensor], bins: list[Bins], *maps: Tensor
    ) -> Tensor:
        ctx.levels = [(rows, x.shape, rois[rows], one) for rows, x, one in zip(places, maps, bins)]
        result = maps[0].new_empty(len(rois), maps[0].shape[1], bins[0].down, bins[0].across)
        for x, (rows, _, boxes, one) in zip(maps, ctx.levels):
            pool_into(result, rows, x, boxes, one)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable  # as torchvision's is
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, wanted = rows_of(gradient), ctx.needs_input_grad[3:]
        spread = [
            _spread(rows, *level) if want else None for level, want in zip(ctx.levels, wanted)
        ]
        return None, None, None, *spread
