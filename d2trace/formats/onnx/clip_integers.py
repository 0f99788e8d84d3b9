"""Narrows a range after QuantizeLinear rather than before it, which gives the same integers.

ONNX Runtime only runs a layer in int8 if QuantizeLinear comes right after it.
"""

import onnx_ir as ir

from d2trace.formats.onnx.quantize_linear import NARROWS
from d2trace.formats.onnx.writer import each_call
from d2trace.settings import ExportSettings


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    changed = False
    for write, node in each_call(model, "narrow", "QuantizeLinear"):
        source, *grid = node.inputs
        if (clip := source.producer()) is not None and NARROWS in clip.meta:
            integers = write("QuantizeLinear", clip.inputs[0], *grid)
            ends = map(write.constant, clip.meta[NARROWS])
            write.replace(node.outputs[0], "Clip", integers, *ends)
            changed = True
    return changed
