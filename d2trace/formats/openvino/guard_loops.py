"""Runs a model's own loop only if it has a round, and hides from OpenVINO what it starts with.

After no round, OpenVINO may know no shape for a result. And it reads an empty constant as a scalar.
"""

import onnx_ir as ir

from d2trace.formats.onnx.writer import Writer, each_call
from d2trace.settings import ExportSettings


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    calls = [one for one in each_call(model, "guard", "Loop") if _is_own(one[1])]
    for number, (write, loop) in enumerate(calls):
        write.before, (_, start, *state) = loop, loop.inputs
        for place, value in enumerate(state):
            if value.shape is not None and value.shape.is_static() and 0 in value.shape.dims:
                one = write("Cast", write("Or", start, write("Not", start)), to=ir.DataType.INT64)
                shape = write("Mul", one, list(value.shape.dims))
                state[place] = write("Expand", write("Cast", one, to=value.dtype), shape)
        then, otherwise = (ir.Graph([], [], nodes=[], name=f"{n}{number}") for n in ("run", "skip"))
        inner = Writer(then, then.name).node(
            "Loop", None, start, *state, results=len(state), body=loop.attributes.pop("body").value
        )
        then.outputs.extend(inner.outputs)
        skip = Writer(otherwise, otherwise.name)
        otherwise.outputs.extend(skip.node("Identity", value).outputs[0] for value in state)
        choice = write.node(
            "If", start, results=len(state), then_branch=then, else_branch=otherwise
        )
        for old, *results in zip(loop.outputs, choice.outputs, then.outputs, otherwise.outputs):
            for result in results:
                result.type, result.shape = old.type, old.shape
            ir.convenience.replace_all_uses_with(old, results[0], replace_graph_outputs=True)
        loop.graph.remove(loop, safe=True)
    return bool(calls)


def _is_own(loop: ir.Node) -> bool:
    return loop.attributes["body"].value.name.startswith("round_")
