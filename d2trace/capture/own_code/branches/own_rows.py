"""A round may change its own row of a tensor in place, and list it: no later round gets there."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.markers import Branch
from d2trace.capture.graph.outline import Span, ends
from d2trace.capture.graph.program import owner_of, viewed, writes_in_place
from d2trace.tracing.torch_private.shape_env import expression

View = tuple[fx.Node, fx.Node, str]
# Views in which no two places are one in memory, as they are after `expand`.
_APART = {"alias", "detach", "permute", "reshape", "select", "slice", "squeeze", "to", "transpose"}
_APART |= {"unsqueeze", "view"}


def listed_rows(
    graph: fx.Graph, branches: list[Branch], views: list[View]
) -> tuple[set[View], set[fx.Node]]:
    """The views that are such items, and the writes that come before them.

    Only for one loop, as the rows of a second could be the items of the first.
    """
    loops = [(Span(end), branches[end.args[2]]) for end in ends(graph)]
    loops = [(span, branch) for span, branch in loops if span.is_loop]
    depth = Counter(node for span, _ in loops for node in span.side_of)
    for span, branch in loops:
        items, harmless = set(), set()
        for view in (one for one in views if one[0] in span.side_of):
            copy, item, _ = view
            row = next((one for one in _chain(item) if _is_own_row(one, span, branch)), None)
            writes = [*filter(writes_in_place, span.side_of)]
            writes = [one for one in writes if owner_of(one) is owner_of(item)]
            is_flat = all(depth[node] == 1 for node in (copy, *writes))
            if writes and is_flat and all(one < copy and row in _chain(one) for one in writes):
                items.add(view)
                harmless.update(writes)
        if items:
            return items, harmless
    return set(), set()


def _chain(node: fx.Node | None) -> Iterator[fx.Node]:
    while node is not None:
        yield node
        node = viewed(node)


def _is_own_row(node: fx.Node, span: Span, loop: Branch) -> bool:
    if node.target is not torch.ops.aten.select.int or not isinstance(node.args[2], fx.Node):
        return False
    *steps, owner = _chain(node.args[0])
    if any(one in span.side_of for one in (*steps, owner)) or not all(map(_is_apart, steps)):
        return False
    gaps: Any = (expression(node.args[2].meta["val"]) - place for place in loop.places)
    return any(gap.is_Integer and gap >= 0 for gap in gaps)


def _is_apart(view: fx.Node) -> bool:
    return writes_in_place(view) or view.target.__name__.partition(".")[0] in _APART
