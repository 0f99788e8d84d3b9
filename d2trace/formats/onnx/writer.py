"""Writes ONNX nodes, for the passes that work on an exported graph."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Writer:
    """Appends nodes, named after `prefix`; equal constants and equal calls are written once."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph, self.prefix = graph, prefix
        self.nodes: list[onnx.NodeProto] = []
        self._known: dict[Any, str] = {}

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        key: Any = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = f"{self.prefix}_{len(self._known)}"
            self.graph.initializer.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        key = (operator, *names, repr(attributes))
        if key not in self._known:
            name = self._known[key] = f"{self.prefix}_{len(self._known)}"
            self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return self._known[key]

    def named(self, result: str, operator: str, *inputs: str, **attributes: Any) -> None:
        """Writes the node that takes over an existing result."""
        self.nodes.append(helper.make_node(operator, inputs, [result], result, **attributes))

    def finish(self) -> None:
        """Makes the graph consist of the written nodes and the constants that its outputs need."""
        graph = self.graph
        needed, kept = {value.name for value in graph.output}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                kept.append(onnx.NodeProto.FromString(node.SerializeToString()))
                needed.update(_reads(node))
        graph.ClearField("node")
        graph.node.extend(reversed(kept))
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in needed:
                del graph.initializer[index]


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def known_shapes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """As the exporter noted them, with 0 for a size that varies."""
    noted = (value for value in graph.value_info if value.type.tensor_type.shape.dim)
    return {v.name: [size.dim_value for size in v.type.tensor_type.shape.dim] for v in noted}


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = [inner for attribute in node.attribute for inner in attribute.g.node]
    return [*node.input, *(name for one in inner for name in _reads(one))]
