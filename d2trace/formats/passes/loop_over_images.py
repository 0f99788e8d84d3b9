"""Makes a loop of a graph that runs one image of a batch and adds to the results so far."""

import operator
from typing import Any

import torch
from torch import fx, nn

from d2trace.capture.graph.editing import aten, emit
from d2trace.capture.graph.exporting import exporting
from d2trace.settings import ExportSettings
from d2trace.signature import POSITION


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    graph = module.graph
    given = graph.find_nodes(op="placeholder")
    if POSITION not in (names := [node.target for node in given]):
        return False
    inputs, state = given[: names.index(POSITION)], given[names.index(POSITION) :]
    weights = [node for node in graph.find_nodes(op="get_attr") if "val" in node.meta]
    arguments, output = [*state, *inputs, *weights], graph.output_node()
    body = [node for node in graph.nodes if node not in (*arguments, output)]
    results = output.args[0]

    with exporting(), graph.inserting_before(output):
        onward = emit(module, aten.add.Tensor, state[0], 1)
        batch = emit(module, aten.sym_size.int, inputs[0], 0)
        unfinished = emit(module, aten.lt.Scalar, state[0], batch)
        functions = {
            "more_images": _function(module, arguments, [batch, unfinished], unfinished),
            "one_image": _function(module, arguments, [*body, onward], (onward, *results.values())),
        }
        for name, function in functions.items():
            module.add_module(name, function)
        start = tuple(_nothing_yet(module, inputs[0], node.meta["val"]) for node in state)
        parts = (*map(graph.get_attr, functions), start, (*inputs, *weights))
        loop = graph.call_function(torch.ops.higher_order.while_loop, parts)
        loop.meta["val"] = tuple(node.meta["val"] for node in (onward, *results.values()))
        ends = [graph.call_function(operator.getitem, (loop, n)) for n in range(len(state))]
    for end, value in zip(ends, loop.meta["val"]):
        end.meta["val"] = value
    output.args = (dict(zip(results, ends[1:])),)
    for node in reversed([*state, *body, onward, batch, unfinished]):
        graph.erase_node(node)
    module.meta["examples"] = module.meta["examples"][0][: len(inputs)], {}
    module.recompile()
    return True


def _nothing_yet(module: fx.GraphModule, like: fx.Node, value: torch.Tensor) -> fx.Node:
    shape = [0, *value.shape[1:]] if value.ndim else []
    return emit(module, aten.new_full.default, like, shape, 0, dtype=value.dtype)


def _function(
    module: fx.GraphModule, arguments: list[fx.Node], body: list[fx.Node], result: Any
) -> fx.GraphModule:
    graph, root = fx.Graph(), nn.Module()
    copies = {node: graph.placeholder(node.name) for node in arguments}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "get_attr":  # a branch or a loop inside this one
            root.add_module(node.target, getattr(module, node.target))
    for old, new in copies.items():
        new.meta = {key: old.meta[key] for key in ("val", "unbacked_bindings") if key in old.meta}
    graph.output(fx.map_arg(result, copies.__getitem__))
    return fx.GraphModule(root, graph)
