"""Which mode a plain graph was recorded in. FX tools keep one graph, where a part may have two."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.fx.node import map_arg

from d2trace.tracing.state import CONSTANT_PREFIX

_FLAGS = ("training", "train")


@dataclass(frozen=True)
class ModeDifference:
    """`marks` holds the steps that training has more of, with evaluation's count of each."""

    differs: bool = False
    marks: tuple[tuple[str, int], ...] = ()

    @classmethod
    def between(cls, training: fx.Graph, evaluation: fx.Graph) -> "ModeDifference":
        usual = _steps(evaluation)
        marks = tuple((step, usual[step]) for step in _steps(training) - usual)
        return cls(training is not evaluation, marks)

    def mode_of(self, graph: fx.Graph, has_flags: bool) -> bool | None:
        """The one mode that `graph` is right for, or None if it serves both."""
        steps = _steps(graph)
        if any(steps[step] > count for step, count in self.marks):
            return True
        return False if self.differs and (self.marks or not has_flags) else None


def flag_place(node: fx.Node) -> int | str | None:
    """Where an operator such as dropout or batch norm is told whether it is training."""
    if node.op != "call_function":
        return None
    if named := [name for name in _FLAGS if name in node.kwargs]:
        return named[0]
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", [])[: len(node.args)]
    return next((i for i, argument in enumerate(arguments) if argument.name in _FLAGS), None)


def training_nodes(graph: fx.Graph) -> set[str]:
    """Nodes whose flag is on. One that is off may be a frozen norm, and must stay off."""
    places = {node: flag_place(node) for node in graph.nodes}
    return {
        node.name
        for node, place in places.items()
        if place is not None and {**dict(enumerate(node.args)), **node.kwargs}[place] is True
    }


def set_flag(node: fx.Node, mode: bool) -> None:
    place = flag_place(node)
    if isinstance(place, str):
        node.update_kwarg(place, mode)
    elif place is not None:
        node.update_arg(place, mode)


def _steps(graph: fx.Graph) -> Counter[str]:
    def step(node: fx.Node) -> Any:
        kwargs = {name: value for name, value in node.kwargs.items() if name not in _FLAGS}
        constants = map_arg((node.args, kwargs), lambda _: None)
        return getattr(node.target, "__name__", node.target), constants

    return Counter(
        repr(step(node))
        for node in graph.nodes
        if node.op not in ("placeholder", "output") and CONSTANT_PREFIX not in str(node.target)
    )
