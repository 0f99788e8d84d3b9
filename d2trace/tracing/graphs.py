"""Graphs as plain data. FX's own pickling keeps only the code, and traces it again to load."""

import sys
from importlib import import_module
from typing import Any, NamedTuple

import torch.fx
from torch.fx.node import map_aggregate

from d2trace.tracing.nodes import keep_calls


class _Reference:
    def __init__(self, index: int) -> None:
        self.index = index


class _Layout:
    """Recent releases of torch cannot pickle `torch.channels_last` and its kin."""

    def __init__(self, layout: torch.memory_format) -> None:
        self.name = str(layout).removeprefix("torch.")


class Row(NamedTuple):
    op: str
    name: str
    target: Any
    args: Any
    kwargs: Any
    wrapped: bool


def to_rows(graph: torch.fx.Graph) -> list[Row]:
    references = {node: _Reference(index) for index, node in enumerate(graph.nodes)}

    def stored(value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            return references[value]
        return _Layout(value) if isinstance(value, torch.memory_format) else value

    rows = []
    for node in graph.nodes:
        target: Any = node.target
        # Pickle cannot find F.max_pool2d and its kin: they are closures that were given a name.
        if node.op == "call_function" and "<locals>" in getattr(target, "__qualname__", ""):
            home, name = target.__module__, target.__name__
            if getattr(sys.modules.get(home), name, None) is target:
                target = home, name
        args, kwargs = map_aggregate((node.args, node.kwargs), stored)
        rows.append(Row(node.op, node.name, target, args, kwargs, "is_wrapped" in node.meta))
    return rows


def from_rows(rows: list[Row]) -> torch.fx.Graph:
    graph = torch.fx.Graph()
    made: list[torch.fx.Node] = []

    def restored(value: Any) -> Any:
        if isinstance(value, _Reference):
            return made[value.index]
        return getattr(torch, value.name) if isinstance(value, _Layout) else value

    for op, name, target, args, kwargs, wrapped in rows:
        if isinstance(target, tuple):
            target = getattr(import_module(target[0]), target[1])
        args, kwargs = map_aggregate((args, kwargs), restored)
        made.append(graph.create_node(op, target, tuple(args), dict(kwargs), name))
        if wrapped:
            made[-1].meta["is_wrapped"] = True
            keep_calls(target)
    return graph


def empty_graph() -> torch.fx.Graph:
    graph = torch.fx.Graph()
    graph.output(None)
    return graph


def empty_module() -> torch.fx.GraphModule:
    return torch.fx.GraphModule(torch.nn.Module(), empty_graph())
