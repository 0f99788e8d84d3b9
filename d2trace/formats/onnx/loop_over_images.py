"""Makes a Loop of a graph that runs one image of a batch and adds to the results so far.

It comes after every other pass, so that the loop's body has been tuned like any graph.
"""

import onnx_ir as ir

from d2trace.formats.onnx.writer import Writer
from d2trace.settings import ExportSettings
from d2trace.signature import POSITION


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    body, given = model.graph, list(model.graph.inputs)
    if POSITION not in (names := [value.name for value in given]):
        return False
    inputs, (position, *gathered) = given[: names.index(POSITION)], given[names.index(POSITION) :]
    going = ir.Value(name="loop_going", type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
    body.inputs.clear()
    body.inputs.extend([position, going, *gathered])
    again = Writer(body, "loop_step")("Identity", going)
    again.type, again.shape = going.type, going.shape
    body.outputs.insert(0, again)

    model.graph = ir.Graph(inputs, [], nodes=[], opset_imports=body.opset_imports, name=body.name)
    body.name = "one_image"
    write = Writer(model.graph, "loop")
    batch = write("Gather", write("Shape", inputs[0]), 0)
    empty = [
        write("Cast", write("ConstantOfShape", [0, *value.shape[1:]]), to=value.dtype)
        for value in gathered
    ]
    loop = write.node("Loop", batch, write.constant(True), *empty, results=len(empty), body=body)
    for result, state, step in zip(loop.outputs, gathered, body.outputs[1:]):
        result.type = state.type
        state.shape = step.shape = ir.Shape([None, *state.shape[1:]])
    model.graph.outputs.extend(loop.outputs)
    return True
