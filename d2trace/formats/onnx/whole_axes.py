"""Drops the slices that only gave a part's input axes their symbols. Each would be a copy."""

import onnx_ir as ir

from d2trace.settings import ExportSettings
from d2trace.signature import WHOLE_AXIS


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    slices = [node for node in model.graph if node.op_type == "Slice"]
    whole = [node for node in slices if node.outputs[0].name.startswith(WHOLE_AXIS)]
    for node in whole:
        ir.convenience.replace_all_uses_with(node.outputs[0], node.inputs[0], True)
    return bool(whole)
