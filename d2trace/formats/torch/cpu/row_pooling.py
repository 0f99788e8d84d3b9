"""Gives a loaded torch graph on a CPU the faster RoiAlign."""

import numpy as np
import torch
import torchvision  # noqa: F401 (registers the operator)
from torch import Tensor, fx

from d2trace.capture.graph.editing import aten, calls, is_call
from d2trace.kernels.roi_align import Bins, pool_into
from d2trace.settings import ExportSettings

_STOCK = torch.ops.torchvision.roi_align.default
_LEAST_WORK = 2**17  # values in the result; torchvision starts up faster on fewer


def roi_align(
    x: Tensor, rois: Tensor, scale: float, down: int, across: int, samples: int, aligned: bool
) -> Tensor:
    shape = len(rois), x.shape[1], down, across
    if np.prod(shape) < _LEAST_WORK and x.is_contiguous() or not rois.isfinite().all():
        return _STOCK(x, rois, scale, down, across, samples, aligned)
    result = torch.from_numpy(np.empty(shape, np.float32))
    return pool_into(
        result, torch.arange(len(rois)), x, rois, Bins(scale, down, across, samples, aligned)
    )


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
