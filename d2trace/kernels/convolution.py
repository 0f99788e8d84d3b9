"""A convolution for training, with its frozen norm, a sum and a ReLU as one step of autograd.

The norm scales the weight, which is far smaller than the result. Both directions scale it anew,
so that nothing more is kept between them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from d2trace.kernels import winograd
from d2trace.kernels.patches import Patches, used_rows
from d2trace.kernels.winograd import rows_of
from d2trace.tracing.torch_private import onednn


class Layer(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    relu: bool
    sparse: bool  # It keeps its input's size, and its gradient may be zero at most pixels.

    def is_winograd(self, x: Tensor, weight: Tensor) -> bool:
        is_plain = {*self.stride, *self.padding, *self.dilation, self.groups} == {1}
        return is_plain and winograd.gains(x, weight)


def convolve(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, plus: Any, layer: Layer
) -> Tensor:
    """conv(x, weight) * scale + bias + plus, then the ReLU. The result has its channels last."""
    kind = x.device.type
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    x = x.to(torch.get_autocast_dtype(kind)) if is_cast else x
    x = x.contiguous(memory_format=torch.channels_last)
    reaches = zip(x.shape[2:], weight.shape[2:], *layer[:3])
    size = [
        (side + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for side, taps, step, pad, gap in reaches
    ]
    fits = isinstance(plus, Tensor) and (plus.dtype, *plus.shape) == (
        x.dtype,
        len(x),
        len(weight),
        *size,
    )
    with torch.autocast(kind, enabled=False):
        if plus is None or fits:
            return _Convolve.apply(x, weight, scale, bias, plus, layer)
        result = _Convolve.apply(x, weight, scale, bias, None, layer._replace(relu=False)) + plus
    return result.relu() if layer.relu else result


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Any, bias: Any, plus: Any, layer: Layer
    ) -> Tensor:
        scaled, bias = (
            _scaled(weight, scale).to(x.dtype),
            None if bias is None else bias.to(x.dtype),
        )
        if layer.is_winograd(x, weight):
            result = winograd.forward(x, scaled, bias, layer.relu and plus is None)
            result = result if plus is None else _finish(result, plus, layer.relu)
        elif x.is_cpu and x.dtype == torch.float32 and len(x) and onednn.has_onednn():
            result = onednn.convolution(x, scaled, bias, *layer[:4], relu=layer.relu, plus=plus)
        else:
            result = _finish(F.conv2d(x, scaled, bias, *layer[:4]), plus, layer.relu)
        ctx.layer = layer
        ctx.save_for_backward(x, weight, scale, result if layer.relu else None)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight, scale, result), layer = ctx.saved_tensors, ctx.layer
        for_x, for_weight, _, for_bias, for_plus, _ = ctx.needs_input_grad
        is_last = not torch.is_grad_enabled()  # or these steps are differentiated in turn
        with torch.autocast(x.device.type, enabled=False):
            scaled = _scaled(weight, scale).to(x.dtype)
            rows = used_rows([gradient]) if layer.sparse and is_last and not for_plus else None
            if rows is not None:
                gradient, result = (
                    one if one is None else rows_of(one)[rows] for one in (gradient, result)
                )
            if layer.relu:
                gradient = torch.ops.aten.threshold_backward(gradient, result, 0)
            if rows is not None:
                of_x, of_weight = _backward_at(rows, gradient, x, scaled, layer, for_x)
            elif is_last and layer.is_winograd(x, weight):
                of_x, of_weight = winograd.backward(gradient, x, scaled, for_x, for_weight)
            else:
                of_x, of_weight, _ = torch.ops.aten.convolution_backward(
                    gradient, x, scaled, None, *layer[:3], False, (0, 0), layer.groups,
                    (for_x, for_weight, False),
                )  # fmt: skip
            of_weight = _scaled(of_weight.to(weight.dtype), scale) if for_weight else None
            of_bias = (
                gradient.sum([0, *range(2, gradient.ndim)], dtype=weight.dtype)
                if for_bias
                else None
            )
        return of_x, of_weight, None, of_bias, gradient if for_plus else None, None


def _scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale.view(-1, 1, 1, 1)


def _finish(result: Tensor, plus: Tensor | None, relu: bool) -> Tensor:
    result = result if plus is None else result.add_(plus)
    return result.relu_() if relu else result


def _backward_at(
    rows: Tensor, gradient: Tensor, x: Tensor, weight: Tensor, layer: Layer, for_x: bool
) -> tuple[Tensor | None, Tensor]:
    """Both gradients, from the result's at `rows` alone."""
    patches = Patches(x, rows, weight.shape[2:], layer.dilation)
    of_weight = (gradient.T @ patches.values).unflatten(1, (*weight.shape[2:], -1))
    of_x = patches.spread(gradient @ weight.permute(0, 2, 3, 1).flatten(1)) if for_x else None
    return of_x, of_weight.permute(0, 3, 1, 2)
