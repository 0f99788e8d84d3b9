"""Makes new tensors on the device of the image, so that the graph names no device of its own."""

import operator
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.editing import add_constant, aten, emit
from d2trace.capture.graph.program import arguments_of
from d2trace.errors import TraceError
from d2trace.settings import ExportSettings

_FILLS = {aten.zeros.default: 0, aten.ones.default: 1, aten.empty.memory_format: 0}
_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_MOVES = (aten.to.device, aten.to.dtype_layout, aten._to_copy.default)


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    image = module.graph.find_nodes(op="placeholder")[0]
    for node in list(module.graph.nodes):
        if not any(isinstance(a, torch.device) for a in (*node.args, *node.kwargs.values())):
            continue
        with module.graph.inserting_before(node):
            replacement = _without_device(module, node, image)
        if replacement is not node:
            node.replace_all_uses_with(replacement)
            module.graph.erase_node(node)
    return True


def _without_device(module: fx.GraphModule, node: fx.Node, image: fx.Node) -> fx.Node:
    call, value = arguments_of(node), node.meta["val"]

    def filled(size: Any, fill: Any, dtype: torch.dtype = value.dtype) -> fx.Node:
        return emit(module, aten.new_full.default, image, size, fill, dtype=dtype)

    if node.target in _MOVES:
        return emit(module, aten.to.dtype, node.args[0], value.dtype, False, True)
    if node.target in (*_FILLS, aten.full.default):
        return filled(call["size"], _FILLS.get(node.target, call.get("fill_value")))
    if node.target is aten.scalar_tensor.default:
        return filled([], call["s"])
    if node.target in _RANGES:
        start, step = call.get("start", 0), call.get("step", 1)
        ones = filled([_range_length(module, node, start, call["end"], step)], 1, torch.int64)
        counts = module.graph.call_function(aten.cumsum.default, (ones, 0))
        counts.meta["val"] = ones.meta["val"]
        steps = emit(module, aten.sub.Tensor, counts, 1)
        if value.dtype != torch.int64:
            steps = emit(module, aten.to.dtype, steps, value.dtype)
        if step != 1:
            steps = emit(module, aten.mul.Tensor, steps, step)
        return steps if start == 0 else emit(module, aten.add.Tensor, steps, start)
    if node.args and isinstance(getattr(node.args[0], "meta", {}).get("val"), torch.Tensor):
        node.kwargs = {key: given for key, given in node.kwargs.items() if key != "device"}
        return node
    if not node.all_input_nodes and torch.Tag.nondeterministic_seeded not in node.target.tags:
        made = add_constant(module, node.name, node.target(*node.args, **node.kwargs))
        return emit(module, aten.clone.default, made)
    raise TraceError(
        f"{node.target} would tie the graph to one device\n"
        "  Build that tensor from torch.arange or torch.full, or with another tensor's new_*."
    )


def _range_length(module: fx.GraphModule, node: fx.Node, start: Any, end: Any, step: Any) -> Any:
    length = node.meta["val"].shape[0]
    if isinstance(length, int):
        return length
    if not all(
        isinstance(getattr(v, "meta", {}).get("val", v), (int, torch.SymInt))
        for v in (start, end, step)
    ):
        raise TraceError(
            "torch.arange with fractional bounds that depend on the image cannot be exported\n"
            "  Write it as torch.arange(count) * step + start."
        )
    span = end if start == 0 else emit(module, operator.sub, end, start)
    if step == 1:
        return span
    rounded_down = emit(module, operator.floordiv, emit(module, operator.mul, span, -1), step)
    return emit(module, operator.mul, rounded_down, -1)
