"""Moves what is marked into graphs of its own, behind `torch.cond` or `torch.while_loop`."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from d2trace.capture.graph.markers import DISCARD, JOIN, MARKERS, REPEAT, SIDE, branches_of
from d2trace.capture.graph.program import (
    fake_mode_of,
    owner_of,
    portable_meta,
    returns_view,
    writes_in_place,
)
from d2trace.errors import TraceError


class Span:
    """The nodes of the branch or loop that ends in `end`. A loop has only the side True."""

    def __init__(self, end: fx.Node) -> None:
        self.markers, self.is_loop = [end], end.target is not JOIN
        if self.is_loop:
            self.markers.insert(0, end.args[0].args[0])
            self.results = {True: list(end.args[1]) if end.args[1:] else [], False: []}
        else:
            while (previous := self.markers[0].args[0]).target is SIDE:
                self.markers.insert(0, previous)
            self.test = previous
            self.results = {True: list(self.markers[-2].args[1]), False: list(end.args[1])}
        self.side_of: dict[fx.Node, bool] = {}
        node = self.markers[0]
        while node is not end:
            if node in self.markers:
                outcome = self.is_loop or node.args[3]
            else:
                self.side_of[node] = outcome
            node = node.next


def ends(graph: fx.Graph) -> list[fx.Node]:
    """Of branches and loops. Inner ones come before those around them."""
    return [node for node in graph.nodes if node.target in (JOIN, REPEAT)]


def outline(module: fx.GraphModule) -> None:
    graph = module.graph
    for end in ends(graph):
        span = Span(end)
        _leave_out_shared(module, span)
        if span.results[True]:
            with graph.inserting_before(end):
                call = _loop(module, span) if span.is_loop else _choice(module, span)
            call.meta = {**end.meta, "val": tuple(end.meta["val"])}
            end.replace_all_uses_with(call)
        for node in sorted([*span.markers, *span.side_of], reverse=True):
            if _is_function(module, node):
                graph.erase_node(node)
                if not graph.find_nodes(op="get_attr", target=node.target):
                    delattr(module, node.target)
            else:
                graph.erase_node(node)


def drop_trials(module: fx.GraphModule) -> None:
    """Removes the rounds that were traced only to learn what a loop changes."""
    for end in (discards := module.graph.find_nodes(op="call_function", target=DISCARD)):
        span = Span(end)
        for node in [end, *list(span.side_of)[::-1], span.markers[0]]:
            if writes_in_place(node):  # the tracer names a tensor after the last such operator
                node.replace_all_uses_with(node.args[0])
            if not node.users:  # weights and sizes may have found later readers
                module.graph.erase_node(node)
            elif node.target in MARKERS:
                raise _used_outside(module, span)
    if discards:
        module.recompile()


def _choice(module: fx.GraphModule, span: Span) -> fx.Node:
    sides = {"then": _Side(module, span, True), "otherwise": _Side(module, span, False)}
    operands = list({**sides["then"].operands, **sides["otherwise"].operands})
    functions = [_held(module, span, label, side.finish(operands)) for label, side in sides.items()]
    arguments = span.test, *functions, tuple(operands)
    return module.graph.call_function(torch.ops.higher_order.cond, arguments)


def _loop(module: fx.GraphModule, span: Span) -> fx.Node:
    graph, enter = module.graph, span.markers[0]
    if not enter.users.keys() <= span.side_of.keys():
        raise _used_outside(module, span)
    parts, state = {part.args[1]: part for part in enter.users}, []
    for place, value in enumerate(enter.meta["val"]):
        state.append(parts.get(place) or graph.call_function(operator.getitem, (enter, place)))
        state[-1].meta["val"] = value
        span.side_of.pop(state[-1], None)
    body = _Side(module, span, True)
    constants = [node for node in body.operands if node not in state]
    span.side_of.update(dict.fromkeys(state, True))  # to be erased with the rest

    test = fx.Graph()
    given = [test.placeholder(node.name) for node in (*state, *constants)]
    going = test.call_function(torch.ops.aten.clone.default, (given[0],))
    for copy, node in zip((going, *given), (state[0], *state, *constants)):
        copy.meta = portable_meta(copy, {"val": node.meta["val"]})
    test.output(going).meta["val"] = going.meta["val"]
    functions = (
        _held(module, span, "goes_on", fx.GraphModule(nn.Module(), test, "Test")),
        _held(module, span, "round", body.finish([*state, *constants])),
    )
    arguments = *functions, tuple(enter.args[0]), tuple(constants)
    return graph.call_function(torch.ops.higher_order.while_loop, arguments)


def _held(module: fx.GraphModule, span: Span, label: str, function: nn.Module) -> fx.Node:
    module.add_module(name := f"{label}_{span.markers[-1].args[2]}", function)
    return module.graph.get_attr(name)


def _used_outside(module: fx.GraphModule, span: Span) -> TraceError:
    number = span.markers[0].args[1 if span.is_loop else 2]
    part = "one round of this loop" if span.is_loop else "one side of this branch"
    return TraceError(
        f"cannot trace the model: a tensor from {part} is used outside it\n"
        f"{branches_of(fake_mode_of(module).shape_env)[number].where}\n"
        "  Hand it on in a local variable, not in a cache or a global."
    )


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
            raise _used_outside(module, span)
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
            # The results may share memory neither with the operands nor with each other.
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
