"""Runs narrow 1x1 layers that read one map as one layer, such as the RPN's for scores and boxes.
Reading the map is what takes their time."""

import torch
from torch import fx

from d2trace.capture.graph.editing import (
    add_constant,
    aten,
    calls,
    emit,
    is_call,
    pointwise_weights,
)
from d2trace.settings import ExportSettings

_MOST_CHANNELS = 32


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    changed, stored = False, dict[tuple[str, ...], list[fx.Node]]()
    for first in calls(module, aten.conv2d.default):
        second = _next_layer(first)
        if second is None or not first.users or first.args[0] is not second.args[0]:
            continue
        one, other = pointwise_weights(module, first), pointwise_weights(module, second)
        if not (one and other) or one[0].dtype != other[0].dtype:
            continue
        made = len(one[0]) + len(other[0])
        if made > _MOST_CHANNELS or first.meta["val"].ndim != 4:
            continue
        # All levels share them. They come first, as a level may stand in a branch.
        key = tuple(str(given.target) for layer in (first, second) for given in layer.args[1:3])
        if key not in stored:
            with module.graph.inserting_before(
                next(n for n in module.graph.nodes if n.op != "placeholder")
            ):
                both = map(torch.cat, zip(one, other))
                stored[key] = [add_constant(module, "merged_predictors", each) for each in both]
        with module.graph.inserting_before(first):
            merged = emit(module, aten.conv2d.default, first.args[0], *stored[key])
            for layer, start, end in (first, 0, len(one[0])), (second, len(one[0]), made):
                part = emit(module, aten.slice.Tensor, merged, 1, start, end)
                own = emit(module, aten.clone.default, part, memory_format=torch.contiguous_format)
                layer.replace_all_uses_with(own)
        changed = True
    return changed


def _next_layer(node: fx.Node) -> fx.Node | None:
    """The convolution that follows with only its weights in between."""
    node = node.next
    while node.op == "get_attr":
        node = node.next
    return node if is_call(node, aten.conv2d.default) else None
