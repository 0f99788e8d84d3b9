"""Puts the pooled boxes of all levels back in order after the box head's first layer, where a row
is a twelfth as long."""

from torch import fx

from d2trace.capture.graph.editing import aten, calls, constant, emit, follower, is_call
from d2trace.settings import ExportSettings

_POOLING = "roi_align"


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    changed = False
    for sort in calls(module, aten.index_select.default):
        rows, axis, order = sort.args
        if axis == 0 and _is_pooled(rows) and (steps := _first_layer(module, sort)):
            with module.graph.inserting_before(steps[-1].next):
                for step in steps:
                    rows = emit(module, step.target, rows, *step.args[1:], **step.kwargs)
                rows = emit(module, aten.index_select.default, rows, 0, order)
            steps[-1].replace_all_uses_with(rows)
            for step in reversed(steps):
                if not step.users:  # one that writes in place would not be taken for dead
                    module.graph.erase_node(step)
            changed = True
    return changed


def _is_pooled(rows: fx.Node) -> bool:
    """Then there are as many rows before the sorting as after it."""
    return is_call(rows, aten.cat.default) and _POOLING in str(rows.args[0][-1].target)


def _first_layer(module: fx.GraphModule, sort: fx.Node) -> list[fx.Node]:
    """The calls up to a linear layer and its ReLU, if each treats every row on its own."""
    flat = follower(sort, aten.flatten.using_ints)
    if flat is None or flat.args[1:] != (1,):
        return []
    steps = [flat, *filter(None, [follower(flat, aten.to.dtype)])]
    layer = follower(steps[-1], aten.linear.default)
    if layer is None or any(constant(module, one) is None for one in layer.args[1:] if one):
        return []
    return [*steps, layer, *filter(None, [follower(layer, aten.relu.default, aten.relu_.default)])]
