"""Edits that both kinds of converted graph need."""

from operator import attrgetter
from typing import Any

from torch import fx

from d2trace.capture.quantized.grid import Grid, unsupported


def stored_value(module: fx.GraphModule, argument: Any) -> Any:
    def read(node: fx.Node) -> Any:
        if node.op != "get_attr":
            raise unsupported(f"{node.name} picks a new scale for each input")
        return attrgetter(node.target)(module)

    return fx.map_arg(argument, read)


def round_after(module: fx.GraphModule, node: fx.Node, grid: Grid) -> fx.Node:
    """The new node, which the readers of `node` now read."""
    module.add_module(name := f"{node.name}_grid", grid)
    with module.graph.inserting_after(node):
        rounded = module.graph.call_module(name, (node,))
    node.replace_all_uses_with(rounded, lambda user: user is not rounded)
    return rounded
