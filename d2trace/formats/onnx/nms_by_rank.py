"""Gives NMS each score's rank in place of the score, which keeps the order exactly.

OpenCV's dnn module refuses a negative threshold, and an RPN's scores are logits.
"""

import numpy as np
import onnx_ir as ir

from d2trace.formats.onnx.writer import each_call
from d2trace.settings import ExportSettings


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    changed = False
    for write, node in each_call(model, "rank", "NonMaxSuppression"):
        given = node.inputs[1]
        # One score more, since several runtimes cannot sort none.
        scores = write("Concat", write("Reshape", given, [-1]), [-np.inf], axis=0)
        count = write("Shape", scores)
        order = write.node("TopK", scores, count, results=2, axis=0).outputs[1]
        falling = write("Range", write("Squeeze", count), 0, -1)
        ranks = write(
            "ScatterElements", scores, order, write("Cast", falling, to=ir.DataType.FLOAT), axis=0
        )
        ranks = write("Unsqueeze", write("Slice", ranks, [0], [-1]), [0, 1])
        node.replace_input_with(1, ranks)
        node.replace_input_with(4, write.constant([0.0]))
        changed = True
    return changed
