"""Makes OpenVINO pool from channels-last maps, which is many times as fast.

Its RoiAlign takes the layout of whatever feeds it. A convolution gives channels-last and a Winograd
layer does not, so such a layer is followed by a convolution that changes nothing.
"""

import numpy as np
import onnx_ir as ir

from d2trace.formats.onnx.winograd import TILED
from d2trace.formats.onnx.writer import Writer
from d2trace.settings import ExportSettings


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    pools = (node for node in model.graph.all_nodes() if node.op_type == "RoiAlign")
    maps = dict.fromkeys(node.inputs[0] for node in pools if TILED in node.inputs[0].meta)
    for index, planar in enumerate(maps):
        write = Writer(model.graph, f"channels_last{index}")
        ones = write.constant(np.ones((channels := planar.meta[TILED], 1, 1, 1)))
        copy = write.replace(planar, "Conv", planar, ones, group=channels).producer()
        copy.replace_input_with(0, planar)  # it was among the readers that were moved
        planar.producer().append(copy)
    return bool(maps)
