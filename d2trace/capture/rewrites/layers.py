"""Layers whose forward looks at sizes, or calls a kernel that only detectron2 has."""

from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from d2trace.capture.rewrites.registry import rewrite
from d2trace.tracing.torch_private import pair


def _finish(layer: Any, x: Tensor) -> Tensor:
    for step in (layer.norm, layer.activation):
        x = x if step is None else step(x)
    return x


@rewrite("detectron2.layers.wrappers:Conv2d.forward")
def convolve(self: Any, x: Tensor) -> Tensor:
    geometry = self.stride, self.padding, self.dilation, self.groups
    return _finish(self, F.conv2d(x, self.weight, self.bias, *geometry))


@rewrite(
    "detectron2.layers.deform_conv:DeformConv.forward",
    "detectron2.layers.deform_conv:ModulatedDeformConv.forward",
)
def deform(self: Any, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    geometry = pair(self.stride), pair(self.padding), pair(self.dilation)
    x = torchvision.ops.deform_conv2d(x, offset, self.weight, self.bias, *geometry, mask)
    return _finish(self, x)


@rewrite("torch.nn.functional:batch_norm")
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    arguments = input, weight, bias, running_mean, running_var
    if training or running_mean is None:
        return torch.batch_norm(*arguments, training, momentum, eps, False)
    return torch.ops.aten._native_batch_norm_legit_no_training(*arguments, momentum, eps)[0]


@rewrite("torch.nn.functional:group_norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return torch.group_norm(input, num_groups, weight, bias, eps)


@rewrite("detectron2.modeling.roi_heads.cascade_rcnn:_ScaleGradient.apply")
def keep_gradient(x: Tensor, scale: float) -> Tensor:
    return x
