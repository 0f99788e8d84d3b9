"""In-place operators near a branch, in a form that survives being made functional."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.markers import branches_of
from d2trace.capture.graph.outline import Span, joins
from d2trace.capture.graph.program import fake_mode_of, owner_of, writes_in_place
from d2trace.capture.own_code.branches.views import take_views
from d2trace.errors import TraceError
from d2trace.tracing.torch_private.shape_env import expression

aten = torch.ops.aten


def isolate_writes(module: fx.GraphModule) -> None:
    """A side that writes to an older tensor writes to a copy, which is copied back afterwards."""
    graph, branches = module.graph, branches_of(fake_mode_of(module).shape_env)
    _refuse_lost_aliases(graph, branches, take_views(graph))  # the copies below hide some
    for join in joins(graph):
        span = Span(join)
        written = {owner_of(node): None for node in span.side_of if writes_in_place(node)}
        for owner in [node for node in written if node not in span.side_of]:
            if owner.op == "get_attr":
                raise TraceError(
                    f"cannot trace the model: one side of this branch changes the buffer "
                    f"`{owner.target}`, and a graph remembers nothing between images\n"
                    f"{branches[join.args[2]].where}\n  Keep that state in the calling code."
                )
            _work_on_copies(graph, Span(join), owner)
            branches[join.args[2]].shapes.append(list(map(expression, owner.meta["val"].shape)))
    _refuse_lost_aliases(graph, branches, [])


def _work_on_copies(graph: fx.Graph, span: Span, owner: fx.Node) -> None:
    join, inside = span.markers[-1], {*span.side_of, *span.markers}

    def call(target: Any, *args: Any) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta.update(val=owner.meta["val"], viewed=target is aten.copy_.default)
        return node

    # The tracer names a tensor after the last operator that wrote to it.
    for node in list(span.side_of)[::-1]:
        if writes_in_place(node) and owner_of(node) is owner:
            node.replace_all_uses_with(node.args[0])
    for outcome, start, end in zip((True, False), span.markers, span.markers[-2:]):
        with graph.inserting_before(start.next):
            copies = {owner: call(aten.clone.default, owner)}

        def on_copy(node: fx.Node, copies: dict[fx.Node, fx.Node] = copies) -> fx.Node:
            if node not in copies and node not in inside and owner_of(node) is owner:
                with graph.inserting_before(list(copies.values())[-1].next):
                    if writes_in_place(node):
                        return on_copy(node.args[0])
                    copies[node] = graph.node_copy(node, on_copy)
            return copies.get(node, node)

        for node in [*(n for n, side in span.side_of.items() if side == outcome), end]:
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), on_copy)
        end.update_arg(1, [*end.args[1], copies[owner]])
    join.meta["val"] = [*join.meta["val"], owner.meta["val"]]
    with graph.inserting_before(join.next):
        call(aten.copy_.default, owner, call(operator.getitem, join, len(join.args[1]) - 1))


def _refuse_lost_aliases(graph: fx.Graph, branches: list[Any], views: list[Any]) -> None:
    """A branch's result, or a slice, may be an older tensor. In the graph it is a new one, which
    writes show."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    sources = {owner_of(copy): ({owner_of(whole)}, place) for copy, whole, place in views}
    sides = defaultdict[fx.Node, set[tuple[fx.Node, bool]]](set)
    for join in joins(graph):
        results = (span := Span(join)).results.values()
        for node, side in {**span.side_of, span.markers[-2]: True, join: False}.items():
            sides[node].add((join, side))
        for result in join.users:
            owners = {owner_of(side[result.args[1]]) for side in results}
            sources[result] = owners, branches[join.args[2]].where
    shared: dict[fx.Node, set[fx.Node]] = {}
    for node in sorted(sources, key=position.__getitem__):
        shared[node] = sources[node][0].union(*(shared.get(one, ()) for one in sources[node][0]))
    if not shared:
        return
    readers = defaultdict[fx.Node, list[fx.Node]](list)
    for node in graph.nodes:
        for given in node.all_input_nodes if node.target is not aten.sym_size.int else ():
            readers[owner_of(given)].append(node)

    def may_follow(first: fx.Node, then: fx.Node) -> bool:
        apart = any((join, not side) in sides[then] for join, side in sides[first])
        return position[first] < position[then] and not apart

    for write in filter(writes_in_place, position):
        owner = owner_of(write)
        memory = {owner, *shared.get(owner, ())}
        for other in {*shared, *memory} - {owner}:
            is_read = may_follow(other, write) and any(may_follow(write, n) for n in readers[other])
            if is_read and memory & {other, *shared.get(other, ())}:
                raise TraceError(
                    "cannot trace the model: from here two names may share a tensor, which is "
                    f"then changed in place\n{sources[other if other in shared else owner][1]}\n"
                    "  Make that change out of place (x = x * 2), or clone the tensor first."
                )
