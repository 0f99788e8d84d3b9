"""In-place operators near a branch or a loop, in a form that survives being made functional."""

import operator
from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.markers import branches_of
from d2trace.capture.graph.outline import Span, ends
from d2trace.capture.graph.program import fake_mode_of, owner_of, writes_in_place
from d2trace.capture.own_code.branches.own_rows import listed_rows
from d2trace.capture.own_code.branches.views import take_views
from d2trace.errors import TraceError
from d2trace.tracing.torch_private.shape_env import expression

aten = torch.ops.aten


def isolate_writes(module: fx.GraphModule) -> None:
    """A side or a round that writes to an older tensor writes to a copy, which is copied back."""
    graph, branches = module.graph, branches_of(fake_mode_of(module).shape_env)
    views = take_views(graph)
    items, harmless = listed_rows(graph, branches, views)
    _refuse_lost_aliases(graph, branches, views, harmless)  # the copies below hide some
    if harmless:
        _refuse_lost_aliases(graph, branches, [one for one in views if one not in items])
    if ends(graph):
        _keep_numbers_as_read(graph)
    for end in ends(graph):
        span, branch = Span(end), branches[end.args[2]]
        for owner in {owner_of(node): None for node in span.side_of if writes_in_place(node)}:
            if owner.op == "get_attr" and owner not in span.side_of:
                part = "this loop" if span.is_loop else "one side of this branch"
                raise TraceError(
                    f"cannot trace the model: {part} changes the buffer `{owner.target}`, and a "
                    f"graph remembers nothing between images\n"
                    f"{branch.where}\n  Keep that state in the calling code."
                )
            if owner not in span.side_of:
                _work_on_copies(graph, Span(end), owner)
                branch.shapes.append(list(map(expression, owner.meta["val"].shape)))
            elif span.is_loop and owner.args[:1] == (span.markers[0],):  # of the loop's state
                with graph.inserting_after(owner):
                    copy = _call(graph, owner, aten.clone.default, owner)
                _read_instead(owner, copy)
    _refuse_lost_aliases(graph, branches, [])


def _call(graph: fx.Graph, like: fx.Node, target: Any, *args: Any) -> fx.Node:
    node = graph.call_function(target, args)
    node.meta.update(val=like.meta["val"], viewed=target is aten.copy_.default)
    return node


def _read_instead(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new, lambda user: user is not new)


def _keep_numbers_as_read(graph: fx.Graph) -> None:
    """A side or a round reads an older number from its tensor again, which may have changed."""
    last_writes = {owner_of(node): node for node in graph.nodes if writes_in_place(node)}
    for node in list(graph.nodes):
        is_item = node.target in (aten.item.default, aten._local_scalar_dense.default)
        if is_item and last_writes.get(owner_of(source := node.args[0]), node) > node:
            with graph.inserting_before(node):
                node.update_arg(0, _call(graph, source, aten.clone.default, source))


def _work_on_copies(graph: fx.Graph, span: Span, owner: fx.Node) -> None:
    last, inside = span.markers[-1], {*span.side_of, *span.markers}
    # The tracer names a tensor after the last operator that wrote to it.
    for node in list(span.side_of)[::-1]:
        if writes_in_place(node) and owner_of(node) is owner:
            node.replace_all_uses_with(node.args[0])
    for outcome, start, end in zip((True, False), span.markers, span.markers[-2 + span.is_loop :]):
        with graph.inserting_before(start.next):
            given = owner
            if span.is_loop:
                given = _call(graph, owner, operator.getitem, start, len(start.args[0]))
                start.update_arg(0, [*start.args[0], owner])
                start.meta["val"] = [*start.meta["val"], owner.meta["val"]]
            copies = {owner: _call(graph, owner, aten.clone.default, given)}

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
    last.meta["val"] = [*last.meta["val"], owner.meta["val"]]
    with graph.inserting_before(last.next):
        result = _call(graph, owner, operator.getitem, last, len(last.args[1]) - 1)
        _call(graph, owner, aten.copy_.default, owner, result)


def _refuse_lost_aliases(
    graph: fx.Graph, branches: list[Any], views: list[Any], harmless: Container[fx.Node] = ()
) -> None:
    """A branch's result, a loop's state or a slice may be an older tensor. In the graph it is a new
    one, which writes show."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    spans, places = [Span(end) for end in ends(graph)], dict[fx.Node, str]()
    sources = defaultdict[fx.Node, set[fx.Node]](set)
    for copy, whole, place in views:
        sources[owner_of(copy)].add(owner_of(whole))
        places[owner_of(copy)] = place
    sides, loop_of = defaultdict[fx.Node, set[tuple[Span, bool]]](set), dict[fx.Node, Span]()
    for span in spans:
        start, end = span.markers[0], span.markers[-1]
        marked = {end: True} if span.is_loop else {span.markers[-2]: True, end: False}
        for node, side in {**span.side_of, **marked}.items():
            sides[node].add((span, side))
        given = (start.args[0], span.results[True]) if span.is_loop else span.results.values()
        for part in [*end.users, *(start.users if span.is_loop else ())]:
            sources[part] |= {owner_of(values[part.args[1]]) for values in given}
            places[part] = branches[end.args[2]].where
            loop_of |= {part: span} if span.is_loop else {}
    if not (shared := _shared_memory(sources, loop_of)):
        return
    readers = defaultdict[fx.Node, list[fx.Node]](list)
    for node in graph.nodes:
        for one in node.all_input_nodes if node.target is not aten.sym_size.int else ():
            readers[owner_of(one)].append(node)

    def may_follow(first: fx.Node, then: fx.Node) -> bool:
        apart = any((span, not side) in sides[then] for span, side in sides[first])
        return position[first] < position[then] and not apart

    def is_read_after(write: fx.Node, other: fx.Node) -> bool:
        loops = {one for one in sides[write] - sides[other] if one[0].is_loop}
        return any(may_follow(write, node) or loops & sides[node] for node in readers[other])

    for write in (node for node in filter(writes_in_place, position) if node not in harmless):
        owner = owner_of(write)
        memory = {owner, *shared.get(owner, ())}
        for other in ({*shared, *memory} - {owner}) & position.keys():
            if not memory & {other, *shared.get(other, ())}:
                continue
            if may_follow(other, write) and is_read_after(write, other):
                raise TraceError(
                    "cannot trace the model: from here two names may share a tensor, which is "
                    f"then changed in place\n{places[other if other in shared else owner]}\n"
                    "  Make that change out of place (x = x * 2), or clone the tensor first."
                )


def _shared_memory(
    sources: dict[fx.Node, set[fx.Node]], loop_of: dict[fx.Node, Span]
) -> dict[fx.Node, set[Any]]:
    """All that each node may be. What an earlier round has made is not that of this round."""
    shared: dict[fx.Node, set[Any]] = {node: set() for node in sources}
    size = -1
    while size < (size := sum(map(len, shared.values()))):
        for node in sorted(sources):
            inside = loop_of[node].side_of if node in loop_of else {}
            found = sources[node].union(*(shared.get(one, ()) for one in sources[node]))
            shared[node] |= {("earlier", one) if one in inside else one for one in found}
    return shared
