"""Edits a captured graph by tracing a few lines of torch code into it."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from d2trace.capture.graph.markers import ENTER, JOIN, REPEAT, SIDE, branches_of
from d2trace.capture.graph.program import fake_mode_of
from d2trace.tracing.torch_private import enable_python_dispatcher, make_fx


def each_call(module: fx.GraphModule) -> Iterator[fx.Node]:
    """In order. At each, new nodes go before it, and the tracer knows what holds on its side."""
    sizes = fake_mode_of(module).shape_env
    for node in list(module.graph.nodes):
        if node.target is SIDE:
            branches_of(sizes)[node.args[2]].enter(sizes, node.args[3])
        elif node.target is ENTER:
            branches_of(sizes)[node.args[1]].enter(sizes, True)
        elif node.target in (JOIN, REPEAT):
            branches_of(sizes)[node.args[2]].leave()
        elif node.op == "call_function" and not node._erased:
            with module.graph.inserting_before(node):
                yield node


def splice(
    module: fx.GraphModule,
    function: Callable[..., Any],
    *args: Any,
    decompositions: dict[Any, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Calls `function` on the values of the nodes in the arguments, and gives its nodes."""
    given: dict[fx.Node, None] = {}
    fx.map_arg((args, kwargs), given.setdefault)

    def call(*values: Any) -> Any:
        positional, named = fx.map_arg((args, kwargs), dict(zip(given, values)).__getitem__)
        return function(*positional, **named)

    mode = fake_mode_of(module)
    with mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols():
        # A tensor of its own for each, or the tracer would take two that are one object for one.
        values = [node.meta["val"] for node in given]
        values = [v.detach() if hasattr(v, "detach") else v for v in values]
        traced = make_fx(call, decompositions, pre_dispatch=decompositions is None)(*values)
    traced.graph.eliminate_dead_code()
    return module.graph.graph_copy(
        traced.graph, dict(zip(traced.graph.find_nodes(op="placeholder"), given))
    )


def replace(node: fx.Node, result: Any) -> None:
    """`result` is a node, or one for each of the results of `node`."""
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    else:
        for part in list(node.users):
            part.replace_all_uses_with(result[part.args[1]])
            node.graph.erase_node(part)
    node.graph.erase_node(node)
