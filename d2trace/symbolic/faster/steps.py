"""What a rewritten graph calls. Each step reads its layers' tensors anew at every call."""

from typing import Any

import torch
from torch import Tensor, nn

from d2trace.kernels.anchor_head import AnchorHead
from d2trace.kernels.convolution import Layer, convolve
from d2trace.kernels.roi_align import Bins, PoolLevels
from d2trace.kernels.winograd import rows_of
from d2trace.symbolic.components import merge_levels
from d2trace.tracing.torch_private import pair


def convolution(conv: Any, x: Tensor, norm: Any, plus: Any, relu: bool, sparse: bool) -> Tensor:
    scale, bias = None, conv.bias
    if norm is not None:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias + scale * (
            -norm.running_mean if bias is None else bias - norm.running_mean
        )
    layer = _layer(conv, relu, sparse and keeps_size(conv))
    if x.ndim == 3:  # One image, with no batch axis.
        return convolve(x[None], conv.weight, scale, bias, plus, layer)[0]
    return convolve(x, conv.weight, scale, bias, plus, layer)


def anchor_head(conv: Any, x: Tensor, predictors: list[Any]) -> tuple[Tensor, ...]:
    tensors = [tensor for one in (conv, *predictors) for tensor in (one.weight, one.bias)]
    return AnchorHead.apply(_layer(conv, True, False), x, *tensors)


def keeps_size(conv: Any) -> bool:
    """And reads all channels."""
    reaches = zip(conv.weight.shape[2:], conv.stride, conv.padding, conv.dilation)
    is_centred = all(step == 1 and 2 * pad == gap * (taps - 1) for taps, step, pad, gap in reaches)
    return is_centred and conv.groups == 1


def _layer(conv: Any, relu: bool, sparse: bool) -> Layer:
    return Layer(conv.stride, conv.padding, conv.dilation, conv.groups, relu, sparse)


def pool(poolers: list[Any], maps: list[Tensor], rois: Tensor, rows: list[Tensor] | None) -> Tensor:
    """`rows` has the boxes of each level, if there are several."""
    rows = rows or [torch.arange(len(rois), device=rois.device)]
    is_plain = all(x.is_cpu and x.dtype in (torch.float32, torch.float64) for x in maps)
    if not (is_plain and rois.isfinite().all()):
        pooled = [pooler(x, rois[own]) for pooler, x, own in zip(poolers, maps, rows)]
        return merge_levels(pooled, rows) if len(pooled) > 1 else pooled[0]
    bins = list(map(_bins, poolers))
    return PoolLevels.apply(rois.detach().to(maps[0].dtype), rows, bins, *maps)


def _bins(pooler: Any) -> Bins:
    down, across = pair(pooler.output_size)
    return Bins(pooler.spatial_scale, down, across, pooler.sampling_ratio, pooler.aligned)


def true_class_logits(predictor: nn.Conv2d, x: Tensor, instances: list[Any]) -> Tensor:
    """The one mask of each box that the loss reads, as a head for all classes alike gives it."""
    if not len(x):
        return predictor(x)
    classes = torch.cat([one.gt_classes for one in instances if len(one)]).long()
    pixels = rows_of(x).view(len(x), -1, x.shape[1])
    logits = torch.bmm(predictor.weight[classes].flatten(1)[:, None], pixels.transpose(1, 2))
    if predictor.bias is not None:
        logits = logits + predictor.bias[classes, None, None].to(logits.dtype)
    return logits.view(len(x), 1, *x.shape[2:])
