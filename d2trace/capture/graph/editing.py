"""Small tools for editing a captured graph while keeping each node's symbolic value."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from d2trace.capture.graph.markers import MARKERS
from d2trace.capture.graph.program import (
    arguments_of,
    fake_mode_of,
    returns_view,
    symbolic_result,
    writes_in_place,
)

aten = torch.ops.aten
CONVOLUTIONS = (aten.conv2d.default, aten.conv_transpose2d.input)
# What runs between the convolutions of a network, in any memory layout and precision.
BETWEEN_LAYERS = (
    aten.relu.default,
    aten.relu_.default,
    aten.add.Tensor,
    aten.add_.Tensor,
    aten.max_pool2d.default,
    aten.upsample_nearest2d.vec,
)


def calls(module: fx.GraphModule, *targets: Any) -> list[fx.Node]:
    return [n for n in module.graph.nodes if n.op == "call_function" and n.target in targets]


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def constant(module: fx.GraphModule, node: Any) -> Tensor | None:
    if isinstance(node, fx.Node) and node.op == "get_attr":
        return getattr(module, node.target)
    return None


def pointwise_weights(module: fx.GraphModule, layer: fx.Node) -> tuple[Tensor, Tensor] | None:
    """The stored weight and bias of a convolution, if it is a plain 1x1."""
    call = arguments_of(layer)
    weight, bias = constant(module, call["weight"]), constant(module, call["bias"])
    if weight is None or bias is None or any(call["padding"]):
        return None
    return (weight, bias) if {call["groups"], *call["stride"], *weight.shape[2:]} == {1} else None


def add_constant(module: fx.GraphModule, name: str, value: Tensor) -> fx.Node:
    """A new buffer and its node, at the graph's insertion point."""
    while hasattr(module, name):
        name += "_"
    module.register_buffer(name, value)
    node = module.graph.get_attr(name)
    node.meta["val"] = fake_mode_of(module).from_tensor(value, static_shapes=True)
    return node


def emit(module: fx.GraphModule, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new call, at the graph's insertion point."""
    node = module.graph.call_function(target, args, kwargs)
    refresh(module, node)
    return node


def refresh(module: fx.GraphModule, node: fx.Node) -> None:
    node.meta["val"] = symbolic_result(module, node)


def follower(node: fx.Node, *targets: Any) -> fx.Node | None:
    """The one call that reads `node`, if it is to one of `targets` and could run right after it."""
    readers = [user for user in node.users if user.target is not aten.sym_size.int]
    if len(readers) != 1 or not is_call(readers[0], *targets):
        return None
    while (node := node.next) is not readers[0]:
        if writes_in_place(node):
            return None
    return node


def absorb_relu(layer: fx.Node) -> bool:
    """Removes the ReLU after `layer`, if there is one. The caller has the layer do its work."""
    if (relu := follower(layer, aten.relu.default, aten.relu_.default)) is None:
        return False
    relu.replace_all_uses_with(layer)
    layer.graph.erase_node(relu)
    return True


def grow_region(
    module: fx.GraphModule, is_seed: Callable[[fx.Node], bool], without: Container[fx.Node] = ()
) -> dict[fx.Node, None]:
    """The seeds, and every in-between operator whose tensors all come from the region; in order."""
    region: dict[fx.Node, None] = {}
    for node in (node for node in module.graph.nodes if node not in without):
        inputs = node.all_input_nodes
        if is_seed(node) or (is_call(node, *BETWEEN_LAYERS) and all(n in region for n in inputs)):
            region[node] = None
    return region


def leave_region(
    module: fx.GraphModule, region: dict[fx.Node, None], convert: Callable[[fx.Node], fx.Node]
) -> None:
    """Give every user outside the region a converted copy. It is made late, so that a stage of the
    model gives each of its results once."""
    for node in region:
        if outside := _outside_users(node, region):
            place = node.next
            while place not in outside and not is_call(place, *MARKERS):
                place = place.next
            with module.graph.inserting_before(place):
                converted = convert(node)
            for user in outside:
                user.replace_input_with(node, converted)


def can_copy_at_exits(region: dict[fx.Node, None]) -> bool:
    """False where users inside and outside share a tensor that one of them writes to."""
    return not any(
        is_written_to(node)
        for node in region
        if _outside_users(node, region) and any(user in region for user in node.users)
    )


def _outside_users(node: fx.Node, region: Iterable[fx.Node]) -> list[fx.Node]:
    return [u for u in node.users if u not in region and u.target is not aten.sym_size.int]


def is_written_to(node: fx.Node) -> bool:
    return any(
        writes_in_place(user) or (returns_view(user) and is_written_to(user))
        for user in node.users
        if user.args and user.args[0] is node
    )
