"""Spells the operators of `keep_checks` in standard ones.

ONNX has no assertion, so a false check springs two traps, in nodes whose names an error quotes.
A write out of range fails on a CPU, but a GPU kernel cannot raise. A Reshape to the wrong size can
fail there too, and comes second: after that error OpenVINO refuses good inputs as well.
"""

import onnx_ir as ir

from d2trace.formats.onnx.failed_checks import node_name
from d2trace.formats.onnx.writer import Writer, attributes_of, each_call
from d2trace.settings import ExportSettings

_BOOL, _INT = ir.DataType.BOOL, ir.DataType.INT64


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    changed = False
    for number, (write, node) in enumerate(each_call(model, "checking", "After")):
        (value, *checks), changed = node.inputs, True
        # Runtimes work back from the outputs: ONNX Runtime by way of the latest node, OpenVINO by
        # way of the first input. So checks come first, and fail before the code that they guard.
        passed = _all_of(write, [check.producer() for check in checks], number)
        operator = "And" if value.dtype == _BOOL else "Mul"
        write.replace(node.outputs[0], operator, write("Cast", passed, to=value.dtype), value)
    for write, node in each_call(model, "measuring", "Measure"):
        (value,), (result,) = node.inputs, node.outputs
        if (axis := attributes_of(node).get("axis")) is None:
            write.replace(result, "Squeeze", write("Cast", value, to=_INT))
        else:
            write.replace(result, "Gather", write("Shape", value), write.constant(axis))
    return changed


def _all_of(write: Writer, checks: list[ir.Node], number: int) -> ir.Value:
    """A scalar 1, or a failure."""
    conditions = [write("Cast", check.inputs[0], to=_BOOL) for check in checks]
    conditions = [write("Reshape", write("Cast", holds, to=_INT), [1]) for holds in conditions]
    passed = write.constant(1)
    for index, (check, holds) in enumerate(zip(checks, conditions)):
        fails = write("Sub", passed, holds)  # waits for the check before, as in the model
        by_index = write("ScatterND", [0], write("Reshape", fails, [1, 1]), fails)
        by_size = write("Reshape", write("Expand", 1, write("Add", by_index, 1)), [1, 1])
        for kind, trap in enumerate((by_index, by_size)):
            name = node_name(f"{number}.{index}.{kind}", attributes_of(check)["message"])
            trap.name = trap.producer().name = name
        passed = write("ReduceMax", by_size, keepdims=0)
    return passed
