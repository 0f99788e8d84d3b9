"""Box decoding on whole coordinate pairs: the same arithmetic in a third of the operators."""

from typing import Any

import torch
from torch import Tensor

from d2trace.capture.rewrites.registry import rewrite


@rewrite("detectron2.modeling.box_regression:Box2BoxTransform.apply_deltas")
def apply_deltas(self: Any, deltas: Tensor, boxes: Tensor) -> Tensor:
    rows, columns = deltas.shape
    scaled = deltas.float().reshape(rows, columns // 4, 4) / torch.tensor(
        [float(weight) for weight in self.weights]
    )
    shift, growth = scaled.split(2, 2)
    low, high = boxes.float()[:, None].split(2, 2)
    size = high - low
    centre = shift * size + (low + 0.5 * size)
    half = 0.5 * (growth.clamp(max=self.scale_clamp).exp() * size)
    return torch.cat([centre - half, centre + half], 2).reshape(rows, columns)
