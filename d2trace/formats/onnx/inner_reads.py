"""Keeps dequantized tensors from reaching a loop or a branch through changes of shape alone.

ONNX Runtime carries a DequantizeLinear forward through such nodes. If the next reader is inside
a body, it aborts the whole process while it opens the file.
"""

import onnx_ir as ir

_CARRIED_THROUGH = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")


def shield_inner_reads(model: ir.Model) -> None:
    for graph in list(model.graphs()):
        reached: set[ir.Value] = set()
        for node in list(graph):
            if node.op_type == "DequantizeLinear":
                reached.add(node.outputs[0])
            elif node.op_type in _CARRIED_THROUGH and node.inputs[0] in reached:
                reached.add(value := node.outputs[0])
                if inner := [use for use in value.uses() if use.node.graph is not graph]:
                    # A sum of one term, as an Identity would be optimised away.
                    graph.insert_after(node, copy := ir.node("Sum", [value]))
                    copy.outputs[0].name = f"{value.name}_for_bodies"
                    for reader, place in inner:
                        reader.replace_input_with(place, copy.outputs[0])
