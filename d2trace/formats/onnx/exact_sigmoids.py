"""Writes a sigmoid out as torch computes it, where it decides an argmax.

ONNX Runtime's Sigmoid is right to about 1e-7, and loses the order of values that near 0 or 1. At a
pixel that no query's mask covers, every class would tie.
"""

import torch
from torch import fx

from d2trace.capture.graph.editing import aten, calls, emit
from d2trace.settings import ExportSettings

_CHOICES = (aten.argmax.default, aten.max.dim)
# After these, a value is no longer in proportion to the sigmoid.
_SWAMPING = (aten.conv2d.default, aten.linear.default, aten.add.Tensor, aten.sub.Tensor)


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    deciding: set[fx.Node] = set()
    for node in reversed(module.graph.nodes):
        passes_on = node in deciding and node.target not in _SWAMPING
        if passes_on or node.target in _CHOICES:
            deciding.update(filter(_holds_floats, node.all_input_nodes))
    sigmoids = [n for n in calls(module, aten.sigmoid.default) if n in deciding]
    for node in sigmoids:
        with module.graph.inserting_before(node):
            odds = emit(module, aten.exp.default, emit(module, aten.neg.default, node.args[0]))
            node.args = (emit(module, aten.add.Tensor, odds, 1.0),)
        node.target = aten.reciprocal.default
    return bool(sigmoids)


def _holds_floats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, (list, tuple)) else [value]
    return any(isinstance(one, torch.Tensor) and one.is_floating_point() for one in values)
