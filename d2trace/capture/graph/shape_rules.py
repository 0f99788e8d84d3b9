"""Shape rules for operators whose stock rules ask for a size's value.

torch picks a convolution backend even for symbolic tensors, which needs actual sizes, and several
kernels special-case a batch of 0 or 1. Neither affects the result's shape, and the graph records
the operator itself, which makes those choices again when it runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.markers import enter_rule, join_rule, side_rule
from d2trace.capture.graph.shapes import convolved_shape, upper_bound
from d2trace.tracing.patcher import Patcher
from d2trace.tracing.torch_private import (
    GuardOnDataDependentSymNode,
    constrain_range_for_size,
    patches,
    suggest_memory_format,
)


def _convolution(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(convolved_shape(x, *rest))


def _convolution_in_its_layout(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    result = _convolution(x, weight, *rest)
    # A weight's sizes are known. Of an input's strides, only a 1 is sure to be.
    last = isinstance(x.stride(1), int) and x.stride(1) == 1
    last = last or suggest_memory_format(weight) == torch.channels_last
    if x.ndim != 4 or not last:
        return result
    _, channels, height, width = result.shape
    strides = height * width * channels, 1, width * channels, channels
    return x.new_empty_strided(result.shape, strides)


def _deform_conv(x: Tensor, weight: Tensor, offset: Tensor, *_rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:])


def _pooled(
    x: Tensor, kernel: Any, stride: Any, padding: Any, gaps: Any, ceil_mode: bool
) -> Tensor:
    sides = []
    for side, axis in zip(x.shape[-2:], (0, -1)):
        step, pad = (stride or kernel)[axis], padding[axis]
        reach = gaps[axis] * (kernel[axis] - 1) + 1 - 2 * pad
        # Rounding up adds a window only if that starts before the padding on the far side.
        reach = max(reach - step + 1, 1 - pad) if ceil_mode else reach
        sides.append((side - reach) // step + 1)
    return x.new_empty(*x.shape[:-2], *sides)


def _max_pool(
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    pooled = _pooled(x, kernel, stride, padding, dilation, ceil_mode)
    return pooled, pooled.new_empty(pooled.shape, dtype=torch.int64)


def _average_pool(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), ceil_mode: bool = False, *_: Any
) -> Tensor:
    return _pooled(x, kernel, stride, padding, (1,), ceil_mode)


def _resized(x: Tensor, size: Any, *_rest: Any) -> Tensor:
    return x.new_empty(*x.shape[:2], *size)


def _batch_norm(x: Tensor, *_rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0), x.new_empty(0)


def _rounded(x: Tensor, *_rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.bool)


def _running_sum(x: Tensor, _axis: int, dtype: Any = None) -> Tensor:
    """The stock rule builds a square mask, which is slow for the maps of a position encoding."""
    return x.new_empty(x.shape, dtype=dtype or (x.dtype if x.is_floating_point() else torch.int64))


def _nms(boxes: Tensor, *_rest: Any) -> Tensor:
    # torchvision's rule claims at least two survivors, and the graph would assert it. It also sets
    # no upper bound, on which the ONNX exporter overflows.
    count = boxes.fake_mode.shape_env.create_unbacked_symint()
    most = upper_bound(boxes.shape[0]) or 2**31 - 1
    constrain_range_for_size(count, min=0, max=max(most, 3))
    return boxes.new_empty(count, dtype=torch.int64)


def _nothing(x: Tensor) -> Tensor:
    return x.new_empty(())


def _in_place(x: Tensor, *others: Any, **_options: Any) -> Any:
    """The stock rules for the commonest operators of a backbone are slow."""
    same = all(isinstance(o, Tensor) and str(o.shape) == str(x.shape) for o in others)
    return x if same and x.is_floating_point() else NotImplemented


_RULES: dict[str, Callable[..., Any]] = {
    "aten::convolution": _convolution,
    "aten::max_pool2d_with_indices": _max_pool,
    "aten::avg_pool2d": _average_pool,
    "aten::upsample_nearest2d": _resized,
    "aten::upsample_bilinear2d": _resized,
    "aten::upsample_bicubic2d": _resized,
    "aten::_adaptive_avg_pool2d": _resized,
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::fake_quantize_per_tensor_affine_cachemask": _rounded,
    "aten::fake_quantize_per_channel_affine_cachemask": _rounded,
    "aten::cumsum": _running_sum,
    "aten::relu_": _in_place,
    "aten::add_.Tensor": _in_place,
    "torchvision::nms": _nms,
    "d2trace::nms": _nms,
    "d2trace::side": side_rule,
    "d2trace::join": join_rule,
    "d2trace::enter": enter_rule,
    "d2trace::repeat": join_rule,
    "d2trace::discard": _nothing,
    "torchvision::deform_conv2d": _deform_conv,
}
# A compiler reads results by the strides that these give. For sizes with no example value, torch's
# rule says that every convolution gives a contiguous result, although it keeps channels last.
COMPILER_RULES: dict[str, Callable[..., Any]] = {
    "aten::convolution": _convolution_in_its_layout,
    "torchvision::nms": _nms,
}


def _beyond_zero_and_one(stock: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Before 2.10, torch's own kernels take the general path for a size that may be 0 or 1 only if
    it is a bare symbol. This extends that to sizes computed from symbols."""

    def decide(condition: Any) -> bool:
        try:
            return stock(condition)
        except GuardOnDataDependentSymNode:
            test = condition.node.expr
            if not test.is_Relational or not {test.lhs, test.rhs} & {0, 1}:
                raise
            return bool(test.subs(dict.fromkeys(test.free_symbols, 1024)))

    return decide


def _scale(stock: Any, old: Any, new: Any, align_corners: bool, *rest: Any) -> Any:
    if not (align_corners and isinstance(new, torch.SymInt)):
        return stock(old, new, align_corners, *rest)
    return (old - 1.0) / torch.sym_max(new - 1, 1)  # a single pixel is at 0 with any scale


@contextmanager
def direct_shape_rules(rules: dict[str, Callable[..., Any]] = _RULES) -> Iterator[None]:
    def dispatch(
        stock: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        rule = rules.get(op.name()) if hasattr(op, "name") else None
        if rule is not None:
            with mode:
                if (result := rule(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return stock(mode, op, types, args, kwargs or {})

    with Patcher() as patcher:
        patches.SHAPE_RULES.apply(patcher, lambda stock, _: partial(dispatch, stock))
        patches.CORNER_SCALE.apply(patcher, lambda stock, _: partial(_scale, stock))
        if torch.__version__ < (2, 10):
            patches.ZERO_OR_ONE.apply(  # torch's kernels have imported it by name
                patcher, lambda one, _: patcher.patch_everywhere({one: _beyond_zero_and_one(one)})
            )
            patches.STRIDES.apply(patcher, lambda *_: lambda *_: False)
        yield
