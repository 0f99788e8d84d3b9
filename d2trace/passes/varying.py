"""Finds the shapes in a graph that depend on the data."""

from torch import fx

from d2trace.passes.editing import aten, is_call


def is_nms(node: fx.Node) -> bool:
    """torchvision's, or the form that a format's pass has given it."""
    return str(node.target).endswith(".nms.default")


def varying_nodes(graph: fx.GraphModule) -> list[fx.Node]:
    """Those whose shape depends on data, other than an NMS and its padding."""

    def varies(node: fx.Node) -> bool:
        shape = getattr(node.meta.get("val"), "shape", ())
        return not all(isinstance(size, int) or size.node.expr.is_number for size in shape)

    def is_excused(node: fx.Node) -> bool:
        return is_nms(node) or is_call(node, aten.cat.default) and is_nms(node.args[0][0])

    return [node for node in graph.graph.nodes if varies(node) and not is_excused(node)]
