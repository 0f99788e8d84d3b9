"""Post-training int8 for ONNX Runtime, as standard QuantizeLinear and DequantizeLinear pairs."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from d2trace.passes.int8_layers import Operation, hidden_layers

_KINDS = {"Relu": "relu", "Add": "between", "MaxPool": "between", "Resize": "between"}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: Iterator[dict[str, np.ndarray]]) -> None:
        self.inputs = inputs

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.inputs, None)


def quantise(model: onnx.ModelProto, inputs: Iterator[dict[str, np.ndarray]], path: Path) -> None:
    stored = {tensor.name for tensor in model.graph.initializer}
    producer = {name: node.name for node in model.graph.node for name in node.output}
    operations = []
    for node in model.graph.node:
        is_layer = node.op_type in ("Conv", "Gemm") and node.input[1] in stored
        data = node.input if node.op_type == "Add" else node.input[:1]
        kind = "layer" if is_layer else _KINDS.get(node.op_type, "other")
        operations.append(Operation(node.name, kind, [producer.get(name, "") for name in data]))
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises a pre-processing step that export has covered
    try:
        quantization.quantize_static(
            model,
            path,
            _Reader(inputs),
            nodes_to_quantize=sorted(hidden_layers(operations)),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            # CPUs without VNNI add pairs of products in 16 bits, which full weights overflow.
            reduce_range=True,
        )
    finally:
        logging.disable(before)
