"""Puts back the constants that onnxscript's optimiser drops.

When it fuses two Clips, it names the new limit after their input. A second pair on the same input
takes that name, and the first is left reading a value that the graph no longer has.
"""

import onnx_ir as ir


def restore(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for value in node.inputs:
            if value is None or value.const_value is None or value.producer() is not None:
                continue
            if not value.is_initializer():
                value.name = f"{value.name}_{node.outputs[0].name}"
                model.graph.register_initializer(value)
