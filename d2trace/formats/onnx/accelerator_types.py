"""Rewrites the ONNX operators that TensorRT only takes in floating point."""

import onnx
from onnx import TensorProto, helper

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def apply(model: onnx.ModelProto) -> bool:
    """Needs the exporter's `value_info`. Sums of counts stay exact in float32 up to 2^24."""
    graph, nodes = model.graph, []
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    for node in graph.node:
        node = onnx.NodeProto.FromString(node.SerializeToString())
        kind = types.get(node.input[0]) if node.input else None
        if not kind or kind in _FLOATS or node.op_type not in ("Clip", "CumSum", "NonZero"):
            nodes.append(node)
            continue
        source, result = node.input[0], node.output[0]
        if node.op_type == "Clip":
            for operator, bound in zip(("Max", "Min"), node.input[1:]):
                if bound:
                    nodes.append(_node(operator, [source, bound], source := f"{result}_{operator}"))
            nodes.append(_node("Identity", [source], result))
            continue
        node.input[0] = f"{result}_input"
        nodes += [_node("Cast", [source], node.input[0], to=TensorProto.FLOAT), node]
        if node.op_type == "CumSum":
            node.output[0] = f"{result}_float"
            nodes.append(_node("Cast", [node.output[0]], result, to=kind))
    changed = len(nodes) != len(graph.node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return changed


def _node(operator: str, inputs: list[str], output: str, **attributes: int) -> onnx.NodeProto:
    return helper.make_node(operator, inputs, [output], f"node_{output}_{operator}", **attributes)
