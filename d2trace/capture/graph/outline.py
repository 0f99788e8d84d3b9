"""Moves the marked sides of each branch into graphs of their own, behind `torch.cond`."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from d2trace.capture.graph.markers import JOIN, SIDE, branches_of
from d2trace.capture.graph.program import (
    fake_mode_of,
    owner_of,
    portable_meta,
    returns_view,
    writes_in_place,
)
from d2trace.errors import TraceError


class Span:
    """The nodes of the branch that ends in `join`."""

    def __init__(self, join: fx.Node) -> None:
        self.markers = [join]
        while (previous := self.markers[0].args[0]).target is SIDE:
            self.markers.insert(0, previous)
        self.test = previous
        self.results = {True: list(self.markers[-2].args[1]), False: list(join.args[1])}
        self.side_of: dict[fx.Node, bool] = {}
        node = self.markers[0]
        while node is not join:
            if node in self.markers:
                outcome = node.args[3]
            else:
                self.side_of[node] = outcome
            node = node.next


def joins(graph: fx.Graph) -> list[fx.Node]:
    """Inner branches come before those around them."""
    return [node for node in graph.nodes if node.target is JOIN]


def outline(module: fx.GraphModule) -> None:
    graph = module.graph
    for join in joins(graph):
        span = Span(join)
        _leave_out_shared(module, span)
        if span.results[True]:
            sides = [_Side(module, span, outcome) for outcome in (True, False)]
            operands = list({**sides[0].operands, **sides[1].operands})
            with graph.inserting_before(join):
                functions = []
                for side, label in zip(sides, ("then", "otherwise")):
                    module.add_module(name := f"{label}_{join.args[2]}", side.finish(operands))
                    functions.append(graph.get_attr(name))
                arguments = span.test, *functions, tuple(operands)
                choice = graph.call_function(torch.ops.higher_order.cond, arguments)
            choice.meta = {**join.meta, "val": tuple(join.meta["val"])}
            join.replace_all_uses_with(choice)
        for node in [*span.markers[::-1], *list(span.side_of)[::-1]]:
            if _is_function(module, node):
                graph.erase_node(node)
                if not graph.find_nodes(op="get_attr", target=node.target):
                    delattr(module, node.target)
            else:
                graph.erase_node(node)


def _is_function(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, node.target), nn.Module)


def _is_free(node: fx.Node) -> bool:
    is_plain = returns_view(node) or not node.all_input_nodes or "may_leave_its_side" in node.meta
    return is_plain and not writes_in_place(node)


def _leave_out_shared(module: fx.GraphModule, span: Span) -> None:
    """Weights stay outside, and so do sizes and views that a side was merely the first to use."""
    for node, outcome in list(span.side_of.items())[::-1]:
        shared = node in span.results[not outcome] or any(
            span.side_of.get(user) != outcome for user in node.users if user not in span.markers
        )
        if node.op == "get_attr":
            shared = shared or not _is_function(module, node)
        elif shared and isinstance(node.meta.get("val"), Tensor) and not _is_free(node):
            raise TraceError(
                "cannot trace the model: a tensor from one side of this branch is used outside it\n"
                f"{branches_of(fake_mode_of(module).shape_env)[span.markers[-1].args[2]].where}\n"
                "  Hand it on in a local variable, not in a cache or a global."
            )
        if shared:
            del span.side_of[node]


class _Side:
    def __init__(self, module: fx.GraphModule, span: Span, outcome: bool) -> None:
        self.module, self.graph, self.root = module, fx.Graph(), nn.Module()
        self.copies: dict[fx.Node, fx.Node] = {}
        self.operands: dict[fx.Node, None] = {}
        self.inside = {node: None for node, side in span.side_of.items() if side == outcome}
        for node in self.inside:
            self._copy(node)
        results, owners = list[fx.Node](), set[fx.Node]()
        for node in span.results[outcome]:
            result = self._copy(node)
            # torch.cond's results may share memory neither with its operands nor with each other.
            owner = owner_of(node)
            if owner not in self.inside or owner in owners:
                result = self.graph.call_function(torch.ops.aten.clone.default, (result,))
                result.meta = portable_meta(result, {"val": node.meta["val"]})
            owners.add(owner)
            results.append(result)
        self.graph.output(tuple(results)).meta["val"] = tuple(r.meta["val"] for r in results)

    def _copy(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            # Only tensors are handed in. Sizes are worked out again from them.
            if node not in self.inside and isinstance(node.meta.get("val"), Tensor):
                self.operands[node] = None
                copy = self.graph.placeholder(node.name)
            else:
                copy = self.graph.node_copy(node, self._copy)
                if node.op == "get_attr":
                    self.root.add_module(node.target, getattr(self.module, node.target))
            copy.meta = portable_meta(copy, node.meta)
            self.copies[node] = copy
        return self.copies[node]

    def finish(self, operands: list[fx.Node]) -> Any:
        for node in operands[::-1]:
            given = self._copy(node)
            given.target = given.name
            if given is not (first := next(iter(self.graph.nodes))):
                first.prepend(given)
        self.graph.eliminate_dead_code()
        return fx.GraphModule(self.root, self.graph, "Side")
