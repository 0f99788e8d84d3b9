"""Writes ONNX nodes, for the passes that work on an exported graph."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir


class Writer:
    """Puts nodes in front of `before`, or at the end of the graph, and names them after `prefix`.

    Equal constants and equal calls are written once, so `before` may only move forward.
    """

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.graph, self.prefix = graph, prefix
        self.before: ir.Node | None = None
        self._known: dict[Any, ir.Value] = {}
        self._count = 0

    def constant(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        key: Any = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = ir.Value(name=self._name(), const_value=ir.tensor(array))
            self.graph.register_initializer(self._known[key])
        return self._known[key]

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [
            given if isinstance(given, ir.Value) else self.constant(given) for given in inputs
        ]
        key = (operator, *values, repr(attributes))
        if key not in self._known:
            (self._known[key],) = self.node(operator, *values, **attributes).outputs
        return self._known[key]

    def node(self, operator: str, *inputs: Any, results: int = 1, **given: Any) -> ir.Node:
        """A node that is shared with no other call."""
        outputs = [ir.Value(name=self._name()) for _ in range(results)]
        node = ir.node(operator, inputs, given, outputs=outputs, name=outputs[0].name)
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return node

    def replace(self, old: ir.Value, operator: str, *inputs: Any, **given: Any) -> ir.Value:
        """Writes the node that takes over the name and the readers of `old`."""
        (new,) = self.node(operator, *inputs, **given).outputs
        new.name, old.name = old.name, new.name
        new.type, new.shape = old.type, old.shape
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        return new

    def _name(self) -> str:
        self._count += 1
        return f"{self.prefix}_{self._count}"


def each_call(model: ir.Model, prefix: str, *operators: str) -> Iterator[tuple[Writer, ir.Node]]:
    """The calls to `operators`, in subgraphs too, each with a writer that stands in front of it."""
    for index, graph in enumerate(list(model.graphs())):
        write = Writer(graph, f"{prefix}{index or ''}")
        for node in [node for node in graph if node.op_type in operators]:
            write.before = node
            yield write, node


def only_reader(value: ir.Value, operator: str) -> ir.Node | None:
    """The one call that reads `value`, if it is to `operator` and in the same graph."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0] if readers[0].op_type == operator and readers[0].inputs[0] is value else None


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def known_size(value: ir.Value, axis: int) -> int:
    """As the exporter noted it, or 0 for a size that varies."""
    size = value.shape[axis] if value.shape else None
    return size if isinstance(size, int) else 0
