"""Copies an ONNX file, so that on a CPU each fp16 tensor holds what it would on a GPU."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from d2trace.formats.onnx.files import write_file
from d2trace.formats.onnx.writer import Writer
from d2trace.formats.rounding import to_fp16

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_NO_NEW_VALUES = ("Relu", "MaxPool", "Transpose", "Reshape", "Constant")


def write_copy(file: Path, copy: Path) -> None:
    model = ir.load(file)
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for index, graph in enumerate(list(model.graphs())):
        write = Writer(graph, f"rounding{index}")
        for node in [node for node in graph if node.op_type not in _NO_NEW_VALUES]:
            for value in [value for value in node.outputs if value.dtype == _HALF]:
                readers = list(value.uses())
                result = write("Cast", to_fp16(write, write("Cast", value, to=_SINGLE)), to=_HALF)
                for reader, place in readers:
                    reader.replace_input_with(place, result)
                if value.is_graph_output():  # of a branch
                    result.type = value.type
                    graph.outputs[graph.outputs.index(value)] = result
    model.graph.sort()
    write_file(model, copy)
