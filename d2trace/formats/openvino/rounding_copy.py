"""Copies an OpenVINO file, so that each 16-bit tensor holds what its type can."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13

from d2trace.formats.openvino.pin_precision import bodies, unpin
from d2trace.formats.rounding import to_bf16, to_fp16

_NO_NEW_VALUES = ("Relu", "MaxPool", "Transpose", "Reshape", "Constant", "Parameter", "Result")
_ROUNDINGS = {openvino.Type.f16: to_fp16, openvino.Type.bf16: to_bf16}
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
            if rounded := _ROUNDINGS.get(kind := value.get_element_type()):
                readers = value.get_target_inputs()
                result = rounded(_call, opset13.convert(value, np.float32))
                half = opset13.convert(result, kind).output(0)
                for reader in readers:
                    reader.replace_source_output(half)
    openvino.save_model(model, copy, compress_to_fp16=False)


def _call(operator: str, *inputs: Any) -> Any:
    return _OPERATORS[operator](
        *(opset13.constant(np.float32(one)) if isinstance(one, float) else one for one in inputs)
    )
