"""A `forward` that writes to a weight, such as to normalize or clamp it.

If a second call would read the same values as the first, those become constants of the graph.
"""

import torch
from torch import Tensor, fx

from d2trace.capture.graph.editing import add_constant, aten
from d2trace.capture.graph.markers import MARKERS
from d2trace.capture.graph.outline import Span, ends
from d2trace.capture.graph.program import owner_of, writes_in_place
from d2trace.errors import TraceError

_ROUNDING = 1e-5  # of a tensor's largest value
_CALLS = 3
Reads = dict[tuple[fx.Node, fx.Node], Tensor]  # by the reader, and the node that it reads


def settle_weights(module: fx.GraphModule) -> None:
    graph = module.graph
    writes = [n for n in graph.nodes if writes_in_place(n) and "weight" in owner_of(n).meta]
    if not writes:
        return
    steps, changed = _of_constants(graph), {owner_of(node): None for node in writes}
    for write in writes:
        if write not in steps:
            raise _refusal(owner_of(write), "with values that depend on the image")
    for weight in changed:
        _refuse_old_views(weight, writes)
    for node in steps:  # all that follows from a weight which changes
        if any(one in changed for one in node.all_input_nodes):
            changed[node] = None
    state = {n: getattr(module, n.target).clone() for n in steps if n.op == "get_attr"}
    first, *later = (_call(graph, steps, changed, state) for _ in range(_CALLS))
    for (reader, node), value in first.items():
        if not all(_is_close(value, reads[reader, node]) for reads in later):
            raise _refusal(owner_of(writes[0]), "anew in each call")
    _refuse_skipped_writes(graph, writes, first)
    for (reader, node), value in first.items():
        with graph.inserting_before(reader):
            name = f"{owner_of(writes[0]).target}_settled"
            reader.replace_input_with(node, add_constant(module, name, value))
    for node in [node for node in steps if node in changed][::-1]:
        graph.erase_node(node)
    module.recompile()


def _of_constants(graph: fx.Graph) -> dict[fx.Node, None]:
    """The nodes that depend on no input, in order."""
    steps: dict[fx.Node, None] = {}
    spoilt: set[fx.Node] = set()  # constants at first, and then written to with other values
    for node in graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_step = node.op == "call_function" and node.target not in MARKERS and not is_random
        is_known = all(n in steps and owner_of(n) not in spoilt for n in node.all_input_nodes)
        if is_known and (is_step or node.op == "get_attr" and "val" in node.meta):
            steps[node] = None
        elif writes_in_place(node):
            spoilt.add(owner_of(node))
    return steps


def _call(
    graph: fx.Graph, steps: dict[fx.Node, None], changed: dict[fx.Node, None], state: dict
) -> Reads:
    """Runs the `steps`, and gives what the other nodes would read of those that change."""
    values, reads = dict(state), Reads()
    for node in graph.nodes:
        if node not in steps:
            for given in filter(changed.__contains__, node.all_input_nodes):
                if not isinstance(values[given], Tensor) or writes_in_place(node):
                    raise _refusal(next(iter(changed)), "and uses it in a way that a graph cannot")
                reads[node, given] = values[given].clone()
        elif node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    return reads


def _is_close(first: Tensor, later: Tensor) -> bool:
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, later)
    return bool((first - later).abs().max() <= _ROUNDING * first.abs().max())


def _refuse_old_views(weight: fx.Node, writes: list[fx.Node]) -> None:
    """Setting `data` was traced as a copy into the weight, but it leaves the old values alone."""
    for write in (one for one in writes if one.target is aten.copy_.default):
        for view in (node for node in weight.graph.nodes if node < write and node is not weight):
            is_old = owner_of(view) is weight is owner_of(write) and not writes_in_place(view)
            if is_old and any(user > write for user in view.users):
                raise _refusal(weight, "and goes on to use its old values")


def _refuse_skipped_writes(graph: fx.Graph, writes: list[fx.Node], reads: Reads) -> None:
    """What is read after a write that only some images make depends on the images before."""
    spans = [Span(end).side_of for end in ends(graph)]
    for weight in {owner_of(write): None for write in writes}:
        own = [write for write in writes if owner_of(write) is weight]
        inside = [span for span in spans if any(write in span for write in own)]
        for reader, _ in reads if inside else ():
            if not all(span.get(reader) == span.get(write) for span in inside for write in own):
                raise _refusal(weight, "for some images only")


def _refusal(weight: fx.Node, how: str) -> TraceError:
    return TraceError(
        f"cannot trace the model: its forward changes the weight `{weight.meta['weight']}` {how}, "
        "and a graph remembers nothing between images\n"
        "  Keep the new values in a variable, and leave the weight as it is."
    )
