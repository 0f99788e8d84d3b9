"""What a module's code calls where torch's compilers would go wrong. Pickles name these functions.

For a size that has no example value, torch takes a convolution's result for contiguous, although
its compiler has made it channels-last. And torchvision claims that NMS keeps at least two boxes.
torch 2.10 also cannot pool a side unless it knows whether the stride divides it.
Outside a compiler, each function is the stock operator.
"""

import math
from typing import Any

import torch
import torchvision  # noqa: F401 (registers NMS)
from torch import Tensor

from d2trace.capture.graph.shapes import convolved_shape
from d2trace.errors import InputError
from d2trace.tracing.nodes import recorded

aten = torch.ops.aten
_LAST = torch.channels_last


@recorded()
def checked(given: Any, name: str, dtype: torch.dtype, shape: list[int | str]) -> Tensor:
    is_tensor = isinstance(given, Tensor) and given.dtype == dtype and given.ndim == len(shape)
    if not is_tensor or any(isinstance(n, int) and n != m for n, m in zip(shape, given.shape)):
        found = f"{type(given).__name__} {getattr(given, 'dtype', '')}".strip()
        raise InputError(
            f"{name} must be a {dtype} tensor of {' x '.join(map(str, shape))}\n"
            f"  It is a {found} of {list(getattr(given, 'shape', ()))}."
        )
    return given.contiguous()


@recorded()
def conv2d(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, *rest: Any) -> Tensor:
    if not torch.compiler.is_compiling() or x.ndim != 4:
        return torch.conv2d(x, weight, bias, stride, padding, *rest)
    return _convolution(x, weight, bias, stride, padding, rest[0], False, [0], rest[1])


@recorded()
def conv_transpose2d(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
    if not torch.compiler.is_compiling() or x.ndim != 4:
        return torch.conv_transpose2d(x, weight, bias, *rest)
    stride, padding, more, groups, dilation = rest
    return _convolution(x, weight, bias, stride, padding, dilation, True, more, groups)


@recorded()
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if not torch.compiler.is_compiling():
        return torch.ops.torchvision.nms.default(boxes, scores, threshold)
    # Two empty boxes overlap nothing, so the claim comes true.
    padded = torch.cat([boxes, boxes.new_zeros(2, 4)]), torch.cat([scores, scores.new_zeros(2)])
    kept = torch.ops.torchvision.nms.default(*padded, threshold)
    return kept.masked_select(kept < boxes.shape[0])


@recorded()
def max_pool2d(x: Tensor, *geometry: Any) -> Tensor:
    if not torch.compiler.is_compiling() or not _is_plain_pool(*geometry):
        return torch.max_pool2d(x, *geometry)
    (height, rows), (width, columns) = _whole_steps(x.shape[-2:], *geometry)
    x = aten.constant_pad_nd(x, [0, geometry[1][1], 0, geometry[1][0]], -math.inf)
    x = torch.max_pool2d(x.narrow(-2, 0, height).narrow(-1, 0, width), *geometry)
    return x.narrow(-2, 0, rows).narrow(-1, 0, columns).contiguous(memory_format=_LAST)


def _is_plain_pool(kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> bool:
    return len(kernel) == len(stride) == len(padding) == 2 and max(dilation) == 1 and not ceil


def _whole_steps(sides: Any, kernel: Any, stride: Any, padding: Any, *_rest: Any) -> list[Any]:
    """For each side: the next length that the windows fill exactly, and how many fit in its own."""
    reaches = [kernel[axis] - 2 * padding[axis] for axis in (0, 1)]
    return [
        ((side - reach + step - 1) // step * step + reach, (side - reach) // step + 1)
        for side, reach, step in zip(sides, reaches, stride)
    ]


@torch.library.custom_op("d2trace::convolution", mutates_args=(), tags=[torch.Tag.flexible_layout])
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: int,
) -> Tensor:
    geometry = stride, padding, dilation, transposed, extra, groups
    result = aten.convolution(x.contiguous(memory_format=_LAST), weight, bias, *geometry)
    return _channels_last(result.contiguous(memory_format=_LAST).as_strided, result.shape)


@_convolution.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return _channels_last(x.new_empty_strided, convolved_shape(x, *rest))


def _channels_last(make: Any, shape: Any) -> Tensor:
    """With the very strides, also along an axis of length one."""
    _, channels, height, width = shape
    return make(shape, (height * width * channels, 1, width * channels, channels))


FOR_COMPILERS = {
    aten.conv2d.default: conv2d,
    aten.conv_transpose2d.input: conv_transpose2d,
    aten.max_pool2d.default: max_pool2d,
    torch.ops.torchvision.nms.default: nms,
}
