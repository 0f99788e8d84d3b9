"""oneDNN's layers, with a sum and a ReLU fused in. torch keeps them private, for its compiler."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled


def fast_types() -> tuple[torch.dtype, ...]:
    """Those that it computes in on this CPU."""
    has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return (torch.float32, torch.bfloat16) if has_bf16 else (torch.float32,)


def has_matrix_units() -> bool:
    """Intel's AMX."""
    return torch.cpu._is_amx_tile_supported()


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    *,
    relu: bool = False,
    plus: Tensor | None = None,
    overwrite: bool = False,
) -> Tensor:
    """`plus`, of the result's shape, is added before the ReLU; `overwrite` reuses its memory."""
    if not len(x):  # oneDNN refuses an empty batch
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
    layer = weight, bias, padding, stride, dilation, groups
    if plus is None:
        return torch.ops.mkldnn._convolution_pointwise(
            x, *layer, "relu" if relu else "none", [], ""
        )
    if groups > 1:  # torch would add the sum itself, with an operator that lacks bf16
        total = convolution(x, *layer[:2], stride, padding, dilation, groups).add_(plus)
        return total.relu_() if relu else total
    x = x.contiguous(memory_format=torch.channels_last)
    plus = plus.contiguous(memory_format=torch.channels_last)
    then: tuple = "add", None, "relu" if relu else None, [], None
    if not overwrite and plus.is_contiguous():  # with both layouts at once, only in place works
        plus, overwrite = plus.clone(), True
    if overwrite:
        return torch.ops.mkldnn._convolution_pointwise_.binary(plus, x, *layer, *then)
    return torch.ops.mkldnn._convolution_pointwise.binary(x, plus, *layer, *then)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    if not x.numel():
        return torch.nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")


def pack_pointwise(weight: Tensor, groups: int, input_shape: Sequence[int]) -> Tensor:
    """1x1 weights in oneDNN's own layout, for one input shape and the present thread count.

    With any other, oneDNN may convert them on each call, far more slowly than plain weights.
    """
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight, [0, 0], [1, 1], [1, 1], groups, input_shape
    )


def check_operators(dtype: torch.dtype = torch.float32) -> None:
    """Raises if one of the private operators is gone, or no longer means what it did."""
    x, plus, weight, bias = (
        torch.arange(math.prod(shape), dtype=torch.float32, device="cpu")
        .sin()
        .view(shape)
        .to(dtype)
        for shape in ((2, 4, 5, 6), (2, 4, 3, 4), (4, 2, 1, 1), (4,))
    )
    layer: Any = weight, bias, (2, 3), (0, 2), (1, 1), 2
    plain, packed = torch.conv2d(x, *layer), pack_pointwise(weight, 2, x.shape)
    dense: Any = x[:, :2], *layer[:-1]
    total = torch.conv2d(*dense) + plus
    pairs = [
        (convolution(x, *layer, relu=True), plain.relu()),
        (convolution(*dense, relu=True, plus=plus), total.relu()),
        (convolution(*dense, plus=plus.clone(), overwrite=True), total),
        (convolution(x, packed, groups=2), torch.conv2d(x, weight, groups=2)),
        (linear(plus, plus[0, :, 0], bias, relu=True), (plus @ plus[0, :, 0].T + bias).relu()),
    ]
    # Loosely, since the caller may have allowed oneDNN a lower precision.
    if not all(a.shape == b.shape and torch.allclose(a, b, atol=0.05) for a, b in pairs):
        raise RuntimeError("oneDNN's fused layers give other results than torch's plain ones")
