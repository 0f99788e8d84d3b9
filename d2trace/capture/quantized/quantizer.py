"""Tells torchao where to round, so that ONNX Runtime and OpenVINO run whole layers in int8."""

import torch
from torch import fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from d2trace.capture.graph.editing import BETWEEN_LAYERS, aten, follower, is_call
from d2trace.capture.quantized.int8_layers import Operation, hidden_layers

_LAYERS = (aten.conv2d.default, aten.linear.default)
_RELUS = (aten.relu.default, aten.relu_.default)
_SUMS = (aten.add.Tensor, aten.add_.Tensor)
_ROUNDING = pt2e.FusedMovingAvgObsFakeQuantize

ACTIVATIONS = QuantizationSpec(
    torch.uint8,
    _ROUNDING.with_args(observer=pt2e.MovingAverageMinMaxObserver),
    0,
    255,
    torch.per_tensor_affine,
)
# Seven bits: CPUs without VNNI add pairs of products in 16 bits, which full weights overflow.
WEIGHTS = QuantizationSpec(
    torch.int8,
    _ROUNDING.with_args(observer=pt2e.MovingAveragePerChannelMinMaxObserver),
    -64,
    63,
    torch.per_channel_symmetric,
    ch_axis=0,
)


class RuntimeQuantizer(Quantizer):
    """With `predicts`, the last layers give scores or box offsets, and stay in float."""

    def __init__(self, predicts: bool) -> None:
        super().__init__()
        self.predicts = predicts

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        for node in self.chosen(model):
            if is_call(node, *_RELUS):
                continue
            result = node
            inputs = dict.fromkeys(_data(node), ACTIVATIONS)
            output = ACTIVATIONS
            if is_call(node, *_LAYERS, *_SUMS):
                result = follower(node, *_RELUS) or node
            else:  # it only picks among its input's values
                output = SharedQuantizationSpec((node.args[0], node))
            if is_call(node, *_LAYERS):
                inputs[node.args[1]] = WEIGHTS
            _annotation(node).input_qspec_map = inputs
            _annotation(result).output_qspec = output
        return model

    def chosen(self, model: fx.GraphModule) -> list[fx.Node]:
        operations = [
            Operation(node.name, _kind(node), [source.name for source in _data(node)])
            for node in model.graph.nodes
        ]
        if not self.predicts:  # as if a layer read each result
            results = model.graph.output_node().all_input_nodes
            operations.append(Operation("", "layer", [node.name for node in results]))
        hidden = hidden_layers(operations)
        return [node for node in model.graph.nodes if node.name in hidden]

    def validate(self, model: fx.GraphModule) -> None:
        pass


def _kind(node: fx.Node) -> str:
    if is_call(node, *_LAYERS):
        return "layer"
    if is_call(node, *_RELUS):
        return "relu"
    return "between" if is_call(node, *BETWEEN_LAYERS) else "other"


def _data(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[: 2 if is_call(node, *_SUMS) else 1]


def _annotation(node: fx.Node) -> QuantizationAnnotation:
    return node.meta.setdefault("quantization_annotation", QuantizationAnnotation(_annotated=True))
