"""What `convert_pt2e` gives: float operators between pairs that quantize and dequantize."""

from typing import Any

import torch
from torch import fx

from d2trace.capture.quantized.editing import round_after, stored_value
from d2trace.capture.quantized.grid import Grid, unsupported

_HOME = "quantized_decomposed."


def is_operator(node: fx.Node) -> bool:
    return node.op == "call_function" and str(node.target).startswith(_HOME)


def to_float(module: fx.GraphModule) -> None:
    """Each pair becomes one rounding. So does a stored integer tensor, with what dequantizes it."""
    graph = module.graph
    for node in [node for node in graph.nodes if is_operator(node)]:
        name, source = str(node.target).split(".")[1], node.args[0]
        if name not in ("dequantize_per_tensor", "dequantize_per_channel"):
            continue
        settings = stored_value(module, node.args[1:])
        if source.op == "get_attr":
            values = node.target(stored_value(module, source), *settings, **node.kwargs)
            module.register_buffer(f"{node.name}_stored", values)
            with graph.inserting_before(node):
                floats = graph.get_attr(f"{node.name}_stored")
        elif is_operator(source) and _same(stored_value(module, source.args[1:]), settings):
            floats = source.args[0]
        else:
            raise unsupported(f"{node.name} reads integers that were made with another scale")
        node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (floats,), {}
        scale, zero, *axis, low, high, dtype = settings
        if dtype != torch.int32:  # a bias, which runtimes quantize for themselves
            zero = torch.zeros_like(scale) if zero is None else zero
            round_after(module, node, Grid(scale, zero, low, high, *axis))
    for node in [node for node in reversed(graph.nodes) if is_operator(node)]:
        if node.users:
            raise unsupported(f"the graph computes with the result of {node.target}")
        graph.erase_node(node)


def _same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(
        torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b for a, b in zip(one, other)
    )
