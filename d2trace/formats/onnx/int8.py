"""Post-training int8 for ONNX Runtime, as standard QuantizeLinear and DequantizeLinear pairs."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization

from d2trace.capture.quantized.int8_layers import Operation, hidden_layers
from d2trace.formats.onnx.files import needs_external_data, temporary_file
from d2trace.formats.onnx.inner_reads import shield_inner_reads
from d2trace.tracing.patcher import Patcher

_KINDS = {"Relu": "relu", "Add": "between", "MaxPool": "between", "Resize": "between"}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: Iterator[dict[str, np.ndarray]]) -> None:
        self.inputs = inputs

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.inputs, None)


def quantise(
    model: ir.Model, inputs: Iterator[dict[str, np.ndarray]], path: Path, symmetric: bool
) -> None:
    """TensorRT takes only the `symmetric` kind: signed, with no zero points and a float bias."""
    operations = []
    for node in model.graph:
        is_layer = node.op_type in ("Conv", "Gemm") and node.inputs[1].is_initializer()
        data = node.inputs if node.op_type == "Add" else node.inputs[:1]
        kind = "layer" if is_layer else _KINDS.get(node.op_type, "other")
        operations.append(Operation(node.name, kind, [_producer(value) for value in data]))
    # It also works out scales for tensors that stay in float, and some of those hold infinities.
    unbothered = np.errstate(invalid="ignore")
    with temporary_file(model, path.parent) as source, Patcher() as patcher, unbothered:
        # It logs through the root logger, and advises a pre-processing step that export covers.
        for level in ("info", "warning"):
            patcher.patch(logging, level, logging.getLogger("d2trace").debug)
        quantization.quantize_static(
            source,
            path,
            _Reader(inputs),
            nodes_to_quantize=sorted(hidden_layers(operations)),
            per_channel=True,
            activation_type=getattr(quantization.QuantType, "QInt8" if symmetric else "QUInt8"),
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False} if symmetric else {},
            # CPUs without VNNI add pairs of products in 16 bits, which full weights overflow.
            reduce_range=True,
            use_external_data_format=needs_external_data(model),
        )
    # It orders the nodes without regard to what the body of a loop or a branch reads.
    (quantised := ir.load(path)).graph.sort()
    shield_inner_reads(quantised)
    ir.save(quantised, path)


def _producer(value: ir.Value | None) -> str:
    node = None if value is None else value.producer()
    return "" if node is None else node.name
