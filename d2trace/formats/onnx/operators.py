"""Our own ONNX forms of the operators whose stock form fails on empty input, or does not exist."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, numpy_helper
from onnxscript import opset18 as op

import d2trace.formats.onnx.early_nms_stop  # noqa: F401 (defines d2trace::nms)
from d2trace.formats.onnx.exporter import while_loop

OPSET = 18
_INT32_MAX = 2**31 - 1


def _constant(values: Any, dtype: Any = np.int64) -> Any:
    return op.Constant(value=numpy_helper.from_array(np.asarray(values, dtype)))


def _scalar_tensor(
    s: Any,
    dtype: int = TensorProto.FLOAT,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
) -> Any:
    """The stock form passes a Python float through float32 on its way to float64."""
    if isinstance(s, float) and dtype == TensorProto.DOUBLE:
        return _constant(s, np.float64)
    return op.Cast(s, to=TensorProto.FLOAT if dtype == -1 else dtype)


def _nms(dets: Any, scores: Any, iou_threshold: float) -> Any:
    return _limited_nms(dets, scores, iou_threshold, _INT32_MAX)


def _limited_nms(boxes: Any, scores: Any, threshold: float, limit: int) -> Any:
    kept = op.NonMaxSuppression(
        op.Unsqueeze(boxes, _constant([0])),
        op.Unsqueeze(scores, _constant([0, 1])),
        _constant([limit]),
        _constant([threshold], np.float32),
        _constant([np.finfo(np.float32).min], np.float32),
    )
    return op.Gather(kept, _constant(2), axis=1)


def _roi_align(
    input: Any,
    rois: Any,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Any:
    return op.RoiAlign(
        input,
        op.Slice(rois, _constant([1]), _constant([5]), _constant([1])),
        op.Cast(op.Gather(rois, _constant(0), axis=1), to=TensorProto.INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        mode="avg",
        output_height=pooled_height,
        output_width=pooled_width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=spatial_scale,
    )


def _group_norm(
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    shape = op.Shape(input)
    values = op.ReduceProd(op.Shape(input, start=1), keepdims=1)
    groups = _constant([num_groups])
    split = op.Concat(op.Shape(input, end=1), groups, op.Div(values, groups), axis=0)
    normal = op.InstanceNormalization(
        op.Reshape(input, split, allowzero=1),
        _constant(np.ones(num_groups), np.float32),
        _constant(np.zeros(num_groups), np.float32),
        epsilon=eps,
    )
    result = op.Reshape(normal, shape, allowzero=1)
    per_channel = _constant([-1] + [1] * (len(input.shape) - 2))
    if weight is not None:
        result = op.Mul(result, op.Reshape(weight, per_channel))
    return result if bias is None else op.Add(result, op.Reshape(bias, per_channel))


def _deform_conv(
    input: Any,
    weight: Any,
    offset: Any,
    mask: Any,
    bias: Any,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Any:
    """Samples each tap with GridSample, then mixes the taps with a 1x1 convolution."""
    filters, _, kernel_h, kernel_w = weight.shape
    channels, taps = input.shape[1], kernel_h * kernel_w
    batch, height, width = (op.Shape(offset, start=n, end=n + 1) for n in (0, 2, 3))

    def reshape(value: Any, *sizes: Any) -> Any:
        parts = [_constant([size]) if isinstance(size, int) else size for size in sizes]
        return op.Reshape(value, op.Concat(*parts, axis=0), allowzero=1)

    def as_float(value: Any) -> Any:
        return op.Cast(value, to=TensorProto.FLOAT)

    maps = op.Mul(batch, _constant([offset_groups]))
    shifts = reshape(offset, maps, taps, 2, height, width)
    tap_y, tap_x = np.divmod(np.arange(taps), kernel_w)
    coordinates = []
    for axis, length, stride, start in (
        (1, width, stride_w, tap_x * dilation_w - pad_w),
        (0, height, stride_h, tap_y * dilation_h - pad_h),
    ):
        steps = as_float(op.Range(_constant(0), op.Squeeze(length), _constant(1)))
        steps = op.Mul(steps if axis else reshape(steps, -1, 1), _constant(stride, np.float32))
        place = op.Add(steps, _constant(start[:, None, None] + 0.5, np.float32))
        place = op.Add(place, op.Gather(shifts, _constant(axis), axis=2))
        side = as_float(op.Shape(input, start=2 + axis, end=3 + axis))
        place = op.Sub(op.Div(op.Add(place, place), side), _constant(1, np.float32))
        coordinates.append(reshape(place, maps, taps, op.Mul(height, width), 1))
    planes = reshape(input, maps, channels // offset_groups, op.Shape(input, start=2))
    sampled = op.GridSample(planes, op.Concat(*coordinates, axis=3), align_corners=0)
    if use_mask:
        sampled = op.Mul(sampled, reshape(mask, maps, 1, taps, op.Mul(height, width)))
    columns = reshape(sampled, batch, channels * taps, height, width)
    return op.Conv(columns, reshape(weight, filters, -1, 1, 1), bias, group=groups)


def translations() -> dict[Any, Callable[..., Any]]:
    vision = torch.ops.torchvision
    return {
        vision.nms.default: _nms,
        torch.ops.d2trace.nms.default: _limited_nms,
        vision.roi_align.default: _roi_align,
        vision.deform_conv2d.default: _deform_conv,
        torch.ops.higher_order.while_loop: while_loop,
        torch.ops.aten.group_norm.default: _group_norm,
        torch.ops.aten.scalar_tensor.default: _scalar_tensor,
    }
