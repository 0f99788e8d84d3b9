"""Writes operators in the forms that torch's ONNX exporter translates directly, and correctly."""

import functools
import operator
from typing import Any

from torch import fx

from d2trace.capture.graph.editing import aten, calls, emit
from d2trace.capture.graph.program import arguments_of
from d2trace.formats.onnx.arithmetic import floor_sizes
from d2trace.formats.onnx.lowering import lower
from d2trace.formats.onnx.scaled_resize import size_exactly
from d2trace.settings import ExportSettings

# The exporter knows these operators only by the second name.
_SYNONYMS = {
    aten.item.default: aten._local_scalar_dense.default,
    aten.__and__.Tensor: aten.bitwise_and.Tensor,
    aten.__or__.Tensor: aten.bitwise_or.Tensor,
}
_CONVOLUTION_ARGUMENTS = (
    "input weight bias stride padding dilation transposed output_padding groups"
)


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    for node in calls(module, *_SYNONYMS):
        node.target = _SYNONYMS[node.target]
    for node in calls(module, aten.square.default):
        node.target, node.args = aten.mul.Tensor, node.args * 2
    for node in calls(module, aten.rsub.Scalar):
        if arguments_of(node)["alpha"] == 1:
            with module.graph.inserting_before(node):
                node.update_arg(0, emit(module, aten.neg.default, node.args[0]))
            node.target = aten.add.Tensor
    for node in calls(module, aten.conv_transpose2d.input):
        call = {**arguments_of(node), "transposed": True}
        node.target, node.kwargs = aten.convolution.default, {}
        node.args = tuple(call[name] for name in _CONVOLUTION_ARGUMENTS.split())
    for node in calls(module, aten.flatten.using_ints):
        _spell_out_sizes(module, node)
    if module.meta.get("helped"):
        size_exactly(module)
        lower(module)
    for function in module.modules():
        floor_sizes(function)
    return True


def _spell_out_sizes(module: fx.GraphModule, node: fx.Node) -> None:
    """The exporter flattens to a size of -1, which ONNX cannot work out for an empty tensor."""
    call, source = arguments_of(node), node.args[0]
    shape = source.meta["val"].shape
    if node.meta["val"].ndim < 2 or all(isinstance(size, int) for size in shape):
        return
    first, last = call["start_dim"] % len(shape), call["end_dim"] % len(shape)

    def times(one: Any, other: Any) -> Any:
        known = isinstance(one, int) and isinstance(other, int)
        return one * other if known else emit(module, operator.mul, one, other)

    with module.graph.inserting_before(node):
        sizes = [
            size if isinstance(size, int) else emit(module, aten.sym_size.int, source, axis)
            for axis, size in enumerate(shape)
        ]
        sizes[first : last + 1] = [functools.reduce(times, sizes[first : last + 1])]
    node.target, node.args, node.kwargs = aten.reshape.default, (source, sizes), {}
