"""An RPN head that keeps no hidden map: backward computes it again, at the sampled anchors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from d2trace.kernels.convolution import Layer, convolve
from d2trace.kernels.patches import Patches, used_rows
from d2trace.kernels.winograd import rows_of

_POINTWISE = Layer((1, 1), (0, 0), (1, 1), 1, False, False)


class AnchorHead(torch.autograd.Function):
    """`layer`, which keeps the size, and its ReLU, then several 1x1 layers on the result.

    `tensors` has the weight and the bias of each in turn.
    """

    @staticmethod
    def forward(ctx: Any, layer: Layer, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.layer = layer
        ctx.save_for_backward(x, *tensors)
        return _at_all_pixels(layer, x, *tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (x, *tensors), goes_on = ctx.saved_tensors, torch.is_grad_enabled()
        rows, dtype = None if goes_on else used_rows(gradients), gradients[0].dtype
        if rows is not None:
            patches = Patches(x.detach(), rows, tensors[0].shape[2:], ctx.layer.dilation)
            x, gradients = patches.values, tuple(rows_of(one)[rows] for one in gradients)
        with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            inputs = [
                t if goes_on and t.requires_grad else t.detach().requires_grad_()
                for t in (x, *tensors)
            ]
            cast = [one.to(dtype) for one in inputs]
            results = _at_all_pixels(ctx.layer, *cast) if rows is None else _at_rows(*cast)
            of_x, *others = torch.autograd.grad(results, inputs, gradients, create_graph=goes_on)
        return None, of_x if rows is None else patches.spread(of_x), *others


def _at_all_pixels(layer: Layer, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    (weight, bias), *others = zip(tensors[::2], tensors[1::2])
    hidden = convolve(x, weight, None, bias, None, layer)
    return tuple(convolve(hidden, weight, None, bias, None, _POINTWISE) for weight, bias in others)


def _at_rows(patches: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    weights = [weight.permute(0, 2, 3, 1).flatten(1) for weight in tensors[::2]]
    first, *others = zip(weights, tensors[1::2])
    hidden = F.linear(patches, *first).relu()
    return tuple(F.linear(hidden, *one) for one in others)
