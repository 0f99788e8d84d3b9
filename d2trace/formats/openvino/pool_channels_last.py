"""Makes OpenVINO pool from channels-last maps, which is many times as fast.

Its RoiAlign takes the layout of whatever feeds it. A convolution gives channels-last and a Winograd
layer does not, so such a layer is followed by a convolution that changes nothing.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def apply(model: onnx.ModelProto, channels: dict[str, int]) -> None:
    """`channels` gives the width of each Winograd layer, by the name of its result."""
    graph = model.graph
    pooled = {node.input[0] for node in graph.node if node.op_type == "RoiAlign"}
    for index, node in reversed(list(enumerate(graph.node))):
        if (result := node.output[0]) in pooled and result in channels:
            node.output[0], ones = f"{result}_planar", f"{result}_ones"
            weight = np.ones((channels[result], 1, 1, 1), np.float32)
            graph.initializer.append(numpy_helper.from_array(weight, ones))
            copy = helper.make_node("Conv", [node.output[0], ones], [result], group=len(weight))
            graph.node.insert(index + 1, copy)
