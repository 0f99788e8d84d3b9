"""Rewrites the ONNX operators that TensorRT only takes in floating point."""

import onnx_ir as ir

from d2trace.formats.onnx.writer import attributes_of, each_call
from d2trace.settings import ExportSettings

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    """Sums of counts stay exact in float32 up to 2^24."""
    changed = _sizes_from_floats(model)
    for write, node in each_call(model, "typed", "Clip", "CumSum", "NonZero"):
        (source, *others), (result,) = node.inputs, node.outputs
        if (kind := source.dtype) is None or kind in _FLOATS:
            continue
        changed = True
        if node.op_type == "Clip":
            for operator, bound in zip(("Max", "Min"), others):
                source = source if bound is None else write(operator, source, bound)
            write.replace(result, "Identity", source)
            continue
        (source,) = write.node("Cast", source, to=ir.DataType.FLOAT).outputs
        if node.op_type == "CumSum":
            sums = write("CumSum", source, *others, **attributes_of(node))
            write.replace(result, "Cast", sums, to=kind)
        else:
            node.replace_input_with(0, source)
    return changed


def _sizes_from_floats(model: ir.Model) -> bool:
    """Bytes may go only into a Cast, so their shape is read from its result."""
    changed = False
    for image in (value for value in model.graph.inputs if value.dtype == ir.DataType.UINT8):
        readers = list(image.consumers())
        if cast := next((node for node in readers if node.op_type == "Cast"), None):
            for shape in (node for node in readers if node.op_type == "Shape"):
                shape.replace_input_with(0, cast.outputs[0])
                changed = True
    if changed:
        model.graph.sort()
    return changed
