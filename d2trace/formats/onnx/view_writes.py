"""Replaces every in-place operator, even one that writes to a view, without a second trace."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from d2trace.capture.graph.editing import aten
from d2trace.capture.graph.program import owner_of, viewed, writes_in_place
from d2trace.capture.graph.splicing import each_call, replace, splice
from d2trace.tracing.torch_private import pytree

_TESTS = ("eq_.", "ne_.", "lt_.", "le_.", "gt_.", "ge_.", "greater_", "less_", "logical_")


def remove_writes(module: fx.GraphModule) -> bool:
    if not all(map(_plain, filter(writes_in_place, module.graph.nodes))):
        return False  # left to the exporter
    for node in module.graph.nodes:
        viewed(node)  # before any node's source changes
    changed = False
    for node in filter(writes_in_place, each_call(module)):
        changed = True
        if torch.Tag.inplace_view in node.target.tags:  # the tracer has renamed the tensor
            node.target = _plain(node)
            continue
        owner, target = owner_of(node), node.args[0]
        written = _new_value(module, node)
        if target is not owner:
            places = _same_view(node, target, {owner: splice(module, _places, owner)})
            written = splice(module, _scattered, owner, places, written)
        written.meta["viewed"] = False
        node.replace_all_uses_with(target)
        _read_from_now_on(node, owner, written)
        replace(node, target)
    return changed


def _plain(node: fx.Node) -> Any:
    packet, overload = node.target.__name__.split(".")
    name = packet.replace("__i", "__") if packet.startswith("__") else packet.removesuffix("_")
    overload = "default" if node.target is aten.floor_divide_.Tensor else overload
    plain = getattr(getattr(aten, name, None), overload, None)
    return None if plain is None or plain._schema.is_mutable else plain


def _new_value(module: fx.GraphModule, node: fx.Node) -> fx.Node:
    target = node.args[0].meta["val"]
    if node.target is aten.zero_.default:
        return splice(module, torch.zeros_like, node.args[0])
    if node.target is aten.fill_.Scalar:
        return splice(module, torch.full_like, *node.args)
    if node.target in (aten.copy_.default, aten.fill_.Tensor):
        return splice(module, _copied, *node.args[:2])
    result = module.graph.call_function(_plain(node), node.args, node.kwargs)
    result.meta.update(val=target, viewed=False)
    if gives_truths(node) or torch.Tag.pointwise in node.target.tags and not has_one_dtype(node):
        wider = splice(module, _plain(node), *node.args, **node.kwargs)
        return splice(module, aten._to_copy.default, wider, dtype=target.dtype)
    return result


def has_one_dtype(node: fx.Node) -> bool:
    values = [given.meta["val"] for given in node.all_input_nodes]
    return {one.dtype for one in values if isinstance(one, Tensor)} == {node.meta["val"].dtype}


def gives_truths(node: fx.Node) -> bool:
    """In place, `x.gt_(0.5)` keeps the type of `x`."""
    return node.target.__name__.startswith(_TESTS)


def _copied(target: Tensor, source: Any) -> Tensor:
    if not isinstance(source, Tensor):
        return torch.full_like(target, source)
    return aten._to_copy.default(source.expand(target.shape), dtype=target.dtype)


def _places(owner: Tensor) -> Tensor:
    return torch.arange(math.prod(owner.shape)).reshape(owner.shape)


def _scattered(owner: Tensor, places: Tensor, values: Tensor) -> Tensor:
    flat, places, values = (one.reshape(math.prod(one.shape)) for one in (owner, places, values))
    return flat.scatter(0, places, values).reshape(owner.shape)


def _same_view(write: fx.Node, view: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    """`view`, but of the tensor that `copies` has for its owner."""
    if view not in copies:
        source = _same_view(write, view.args[0], copies)
        dtype = pytree.tree_leaves(source.meta["val"])[0].dtype
        if view.target in (aten.to.dtype, aten.to.device, aten.to.dtype_layout):
            return source
        copy = copies[view] = write.graph.node_copy(view)
        copy.update_arg(0, source)
        copy.meta.pop("unbacked_bindings", None)
        copy.meta["val"] = pytree.tree_map(
            lambda v: v.new_empty(v.shape, dtype=dtype), copy.meta["val"]
        )
    return copies[view]


def _read_from_now_on(write: fx.Node, owner: fx.Node, written: fx.Node) -> None:
    views, pending = [], [owner]
    while pending:
        views.append(view := pending.pop())
        pending += [user for user in view.users if user < write and viewed(user) is view]
    copies = {owner: written}
    for view in views:
        for user in [user for user in view.users if user > write]:
            user.replace_input_with(view, _same_view(write, view, copies))
