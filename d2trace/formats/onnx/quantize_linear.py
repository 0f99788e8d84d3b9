"""Writes a quantized model's own roundings as QuantizeLinear and DequantizeLinear.

They pass torch's exporter as an operator that its optimiser knows nothing about, and so can
neither fold nor move.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from d2trace.errors import tell
from d2trace.formats.onnx.exporter import own_operator
from d2trace.formats.onnx.writer import Writer, attributes_of, each_call
from d2trace.settings import ExportSettings

NARROWS = "d2trace.narrows"  # in the `meta` of a Clip: the lowest and highest integer it lets pass


# The exporter prefers its own translations, unless the parameters bear the operator's names.
def _per_tensor(self: Any, scale: float, zero_point: int, quant_min: int, quant_max: int) -> Any:
    return own_operator("Grid", self, scale=scale, zero=zero_point, low=quant_min, high=quant_max)


def _per_channel(
    self: Any, scale: Any, zero_point: Any, axis: int, quant_min: int, quant_max: int
) -> Any:
    return own_operator("Grid", self, scale, zero_point, axis=axis, low=quant_min, high=quant_max)


TRANSLATIONS = {
    torch.ops.aten.fake_quantize_per_tensor_affine.default: _per_tensor,
    torch.ops.aten.fake_quantize_per_channel_affine.default: _per_channel,
}


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    spans = {True: 0, False: 0}  # the widest range of weights, and of activations
    for write, node in each_call(model, "int8", "Grid"):
        given, is_weight = attributes_of(node), _stored(node.inputs[0]) is not None
        spans[is_weight] = max(spans[is_weight], given["high"] - given["low"])
        _write_pair(write, node)
    if min(spans.values()) > 128:
        tell(
            "weights and activations both use all 8 bits, which can overflow on x86 CPUs without "
            "VNNI; run `d2trace verify` on the machine that you deploy to"
        )
    return any(spans.values())


def _write_pair(write: Writer, node: ir.Node) -> None:
    (source, *per_channel), given = node.inputs, attributes_of(node)
    low, high = given["low"], given["high"]
    kind = np.iinfo(np.uint8 if low >= 0 else np.int8)
    scale, zero = map(_stored, per_channel) if per_channel else (given["scale"], given["zero"])
    scale, zero = np.asarray(scale, np.float32), np.asarray(zero, kind.dtype)
    axis = {"axis": given["axis"]} if per_channel else {}
    # Lined up with the axis, for broadcasting.
    shape = [-1, *[1] * (len(source.shape) - 1 - given["axis"])] if per_channel else []
    step, origin = scale.reshape(shape), zero.astype(np.float32).reshape(shape)

    if (weight := _stored(source)) is not None:
        levels = np.rint(weight * (np.float32(1) / step)) + origin  # as torch rounds
        integers = write.constant(levels.clip(low, high).astype(kind.dtype))
    else:
        if (low, high) != (kind.min, kind.max):  # QuantizeLinear only stops at its type's ends
            least, most = (low - origin) * step, (high - origin) * step
            if per_channel:
                source = write("Min", write("Max", source, least), most)
            else:
                source = write("Clip", source, least, most)
                source.producer().meta[NARROWS] = np.array([low, high], kind.dtype)
        integers = write("QuantizeLinear", source, scale, zero, **axis)
    constants = map(write.constant, (scale, zero))
    write.replace(node.outputs[0], "DequantizeLinear", integers, *constants, **axis)


def _stored(value: ir.Value) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
