"""Finds the layers whose rounding a transformer after them would magnify."""

from torch import fx

from d2trace.capture.graph.editing import aten, is_call


def before_attention(module: fx.GraphModule) -> set[fx.Node]:
    """With Winograd tiles or folded norms there, trained DETR's boxes move by over 0.1 px."""
    found: set[fx.Node] = set()
    for node in reversed(module.graph.nodes):
        if node in found or _is_attention(node):
            found.update(node.all_input_nodes)
    return found


def _is_attention(node: fx.Node) -> bool:
    if is_call(node, aten.bmm.default, aten.matmul.default):
        weights = node.all_input_nodes[0]
        while is_call(weights, aten.dropout.default):
            weights = weights.all_input_nodes[0]
        return is_call(weights, aten.softmax.int)
    return is_call(node, aten.scaled_dot_product_attention.default)
