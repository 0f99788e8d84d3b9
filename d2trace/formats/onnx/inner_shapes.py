"""Keeps a shape on each value, which the TensorRT provider needs wherever it splits a graph."""

from itertools import count

import onnx_ir as ir
from onnx_ir.passes import common


def inner_values(model: ir.Model) -> list[ir.Value]:
    results = (value for graph in model.graphs() for node in graph for value in node.outputs)
    return [value for value in results if not value.is_graph_output()]


def state_inner_shapes(model: ir.Model) -> None:
    """Of the exporter's shapes only the ranks are trusted, as passes have run since. ONNX infers
    the rest. No two free sizes get one name: ONNX Runtime would let them share a buffer."""
    names = (f"size_{number}" for number in count())
    for value in inner_values(model):
        value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    common.ShapeInferencePass()(model)
    for value in inner_values(model):
        if value.shape is not None:
            sizes = (size if isinstance(size, int) else next(names) for size in value.shape)
            value.shape = ir.Shape(list(sizes))
