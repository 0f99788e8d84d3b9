"""Where the call of each of the model's modules starts and ends in a flat graph, as plain JSON.

A stage has its `path`, its class as `kind`, and the names of its `first` and `last` tensor. Where a
module takes or gives only tensors, `takes` or `gives` has their names as the module arranges them.
"""

import inspect
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

aten = torch.ops.aten
_READ_A_SIZE = (aten.sym_size.int, aten.sym_numel.default)
Calls = dict[str, list[tuple[str, Any, Any]]]  # by path: each call's class, arguments and result


@contextmanager
def calls_noted(adapter: nn.Module) -> Iterator[Calls]:
    """The hook is on no module, where tracing would take it for part of the model."""
    calls: Calls = defaultdict(list)
    paths, thread = {id(m): path for path, m in adapter.named_modules()}, threading.get_ident()

    def note(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if threading.get_ident() == thread and (path := paths.get(id(module))):
            names = inspect.signature(module.forward).parameters
            takes = dict(zip(names, args)) if len(args) <= len(names) and not kwargs else None
            calls[path].append((type(module).__name__, _frozen(takes), _frozen(result)))

    with nn.modules.module.register_module_forward_hook(note, with_kwargs=True):
        yield calls


def _frozen(value: Any) -> Any:
    """Tensors in plain containers, which the model may go on to change. None for all else."""
    if isinstance(value, dict) and all(type(key) is str for key in value):
        members = {key: _frozen(item) for key, item in value.items()}
        return None if any(one is None for one in members.values()) else {"dict": members}
    if type(value) in (list, tuple):
        items = [*map(_frozen, value)]
        return None if any(one is None for one in items) else {type(value).__name__: items}
    return value.shape if isinstance(value, Tensor) else None


def stages_of(module: fx.GraphModule) -> list[dict[str, Any]]:
    """The modules that are called once, and whose steps the passes have left together."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    places: dict[str, list[int]] = defaultdict(list)
    placed = [
        n for n, one in enumerate(nodes) if is_tensor(one) and one.meta.get("nn_module_stack")
    ]
    for place in placed:
        for path, _ in nodes[place].meta["nn_module_stack"].values():
            places[path].append(place)
    stages = []
    for path, calls in module.meta.get("calls", {}).items():
        own = places[path]
        is_together = own and placed.index(own[-1]) - placed.index(own[0]) + 1 == len(own)
        if len(calls) == 1 and path != "model" and is_together:
            kind, takes, gives = calls[0]
            inputs, results = crossing(inside := nodes[own[0] : own[-1] + 1])
            stage = {"path": path.removeprefix("model."), "kind": kind}
            stage |= {"first": inside[0].name, "last": inside[-1].name}
            stages.append(stage | {"takes": _named(takes, inputs), "gives": _named(gives, results)})
    return stages


def is_tensor(node: fx.Node) -> bool:
    return hasattr(node.meta.get("val"), "shape")


def lends_its_device(user: fx.Node, given: fx.Node) -> bool:
    """Then any other tensor would do as well."""
    is_maker = user.target is aten.new_full.default and "dtype" in user.kwargs
    return is_maker and given.op == "placeholder"


def crossing(inside: Collection[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The tensors whose values come in, weights aside, and those whose values go out."""

    def reads(user: fx.Node, given: fx.Node) -> bool:
        is_read = user.target not in _READ_A_SIZE and not lends_its_device(user, given)
        return is_read and is_tensor(given) and given.op != "get_attr"

    own = set(inside)
    inputs = (one for n in inside for one in n.all_input_nodes if one not in own and reads(n, one))
    results = [n for n in inside if any(u not in own and reads(u, n) for u in n.users)]
    return list(dict.fromkeys(inputs)), results


def _named(tree: Any, nodes: list[fx.Node]) -> Any:
    """Passes replace nodes, so each is known by its shape. None unless that leaves no doubt."""
    shapes = [str(node.meta["val"].shape) for node in nodes]
    found: list[str] = []

    def named(part: Any) -> Any:
        if isinstance(part, dict):
            ((kind, items),) = part.items()
            is_dict = kind == "dict"
            return {
                kind: {k: named(v) for k, v in items.items()} if is_dict else [*map(named, items)]
            }
        if str(part) not in shapes:
            return None  # nothing reads it
        found.append(str(part))
        return nodes[shapes.index(str(part))].name

    result = None if tree is None else named(tree)
    return result if sorted(found) == sorted(shapes) == sorted(set(shapes)) else None
