"""Copies an OpenVINO file, so that on a CPU each fp16 tensor holds what it would on a GPU."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13

from d2trace.formats.fp16_rounding import rounded
from d2trace.formats.openvino.pin_precision import bodies, unpin

_NO_NEW_VALUES = ("Relu", "MaxPool", "Transpose", "Reshape", "Constant", "Parameter", "Result")
_OPERATORS = {
    "Abs": opset13.absolute,
    "Add": opset13.add,
    "Less": opset13.less,
    "Mul": opset13.multiply,
    "Round": opset13.round,
    "Sub": opset13.subtract,
    "Where": opset13.select,
}


def write_copy(file: Path, copy: Path) -> None:
    model = openvino.Core().read_model(file)
    unpin(model)
    for body in bodies(model):
        nodes = [node for node in body.get_ops() if node.get_type_name() not in _NO_NEW_VALUES]
        for value in [value for node in nodes for value in node.outputs()]:
            if value.get_element_type() == openvino.Type.f16:
                readers = value.get_target_inputs()
                result = rounded(_call, opset13.convert(value, np.float32))
                half = opset13.convert(result, np.float16).output(0)
                for reader in readers:
                    reader.replace_source_output(half)
    openvino.save_model(model, copy, compress_to_fp16=False)


def _call(operator: str, *inputs: Any) -> Any:
    return _OPERATORS[operator](
        *(opset13.constant(np.float32(one)) if isinstance(one, float) else one for one in inputs)
    )
