"""RoiAlign for a loaded torch graph on a CPU, as weighted sums of whole pixels.

torchvision's kernel works out one channel of one sample at a time, on one thread.
"""

from typing import Any

import numpy as np
import torch
import torchvision  # noqa: F401 (registers the operator)
from torch import Tensor, fx
from torch.nn import functional as F

from d2trace.capture.graph.editing import aten, calls, is_call
from d2trace.settings import ExportSettings

_STOCK = torch.ops.torchvision.roi_align.default
_BOXES_AT_A_TIME = 64
_LEAST_WORK = 2**17  # values in the result; torchvision starts up faster on fewer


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


def roi_align(
    x: Tensor, rois: Tensor, scale: float, down: int, across: int, samples: int, aligned: bool
) -> Tensor:
    _, channels, height, width = x.shape
    shape = len(rois), channels, down, across
    if np.prod(shape) < _LEAST_WORK and x.is_contiguous() or not rois.isfinite().all():
        return _STOCK(x, rois, scale, down, across, samples, aligned)
    result = torch.from_numpy(np.empty(shape, np.float32))
    if not len(rois):
        return result
    pixels = x.permute(0, 2, 3, 1).contiguous().view(-1, channels)
    edges = rois[:, 1:] * scale - 0.5 * aligned
    y, y_weights, y_needed = _taps(edges[:, 1::2], down, height, samples, aligned)
    x, x_weights, x_needed = _taps(edges[:, 0::2], across, width, samples, aligned)
    y = (rois[:, :1, None].long() * height + y) * width
    kinds, order = (y_needed * (width + 2) + x_needed).sort()
    for alike in order.split(kinds.unique_consecutive(return_counts=True)[1].tolist()):
        tall, wide = int(y_needed[alike[0]]), int(x_needed[alike[0]])
        for boxes in alike.split(_BOXES_AT_A_TIME):
            by_row: Any = boxes, slice(None), None, slice(tall), None
            by_column: Any = boxes, None, slice(None), None, slice(wide)
            read = (y[by_row] + x[by_column]).reshape(-1, tall * wide)
            weights = (y_weights[by_row] * x_weights[by_column]).reshape(read.shape)
            sums = F.embedding_bag(read, pixels, mode="sum", per_sample_weights=weights)
            result[boxes] = sums.view(-1, down, across, channels).permute(0, 3, 1, 2)
    return result


def candidates(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in calls(module, _STOCK) if node.meta["val"].dtype == torch.float32]


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    nodes = candidates(module)
    for source in {node.args[0] for node in nodes}:
        # The copy out of channels-last that torchvision's kernel needed.
        only_pooled = all(u in nodes or u.target is aten.sym_size.int for u in source.users)
        if is_call(source, aten.contiguous.default) and only_pooled:
            source.replace_all_uses_with(source.args[0])
            module.graph.erase_node(source)
    for node in nodes:
        node.target = roi_align
    return bool(nodes)
