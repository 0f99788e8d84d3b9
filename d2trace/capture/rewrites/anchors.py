"""Anchor positions for a feature map of any size."""

from typing import Any

import torch
from torch import Tensor

from d2trace.capture.rewrites.registry import rewrite


# The last argument is a device in v0.6 and a tensor on git main; the graph needs neither.
@rewrite("detectron2.modeling.anchor_generator:_create_grid_offsets")
def grid_offsets(size: Any, stride: int, offset: float, _where: Any) -> tuple[Tensor, Tensor]:
    ys, xs = ((torch.arange(side).float() + offset) * stride for side in size)
    return xs[None].expand(*size).reshape(-1), ys[:, None].expand(*size).reshape(-1)
