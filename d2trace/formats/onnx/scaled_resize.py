"""Gives a resize by a factor such as 0.7 the size that torch gives it.

ONNX holds the factor as float32, in which `int(170 * 0.7)` is 119 and not 118. So this resizes a
slightly larger map, whose edge repeats as the sampling's own does, and cuts the result to size.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx

from d2trace.capture.graph.editing import aten
from d2trace.capture.graph.splicing import each_call, replace, splice

_RESIZES = (
    aten.upsample_nearest1d.vec,
    aten.upsample_nearest2d.vec,
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_bicubic2d.vec,
)
_EXACT_STEPS = 64  # a side times a multiple of 1 / 64 fits in float32


def size_exactly(module: fx.GraphModule) -> None:
    for node in each_call(module):
        if node.target in _RESIZES and any(
            isinstance(factor, float) and factor * _EXACT_STEPS % 1
            for factor in node.args[-1] or ()
        ):
            resized = splice(module, _resized, node.target, *node.args)
            resized.meta["val"] = node.meta["val"]
            replace(node, resized)


def _resized(resize: Any, x: Tensor, _sizes: None, *options: Any) -> Tensor:
    *aligns_corners, factors = options
    sizes = [math.trunc(side * factor) for side, factor in zip(x.shape[2:], factors)]
    if any(aligns_corners):  # the factor then only sets the size
        return resize(x, sizes, True, None)
    for axis, factor in enumerate(factors, 2):
        side = x.shape[axis]
        x = x.index_select(axis, torch.arange(side + math.ceil(2 / factor)).clamp(max=side - 1))
    x = resize(x, None, *options)
    for axis, size in enumerate(sizes, 2):
        x = x.index_select(axis, torch.arange(size))
    return x
