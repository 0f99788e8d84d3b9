"""Lets the NMS of a static graph pass over its rows of padding, by their score.

ONNX Runtime's CUDA kernel takes a bit for each pair of boxes above the score threshold: 800 MB for
1000 proposals and 80 classes. A top-k would save as much, and lose detections in a crowd.
"""

import onnx_ir as ir

from d2trace.formats.onnx.writer import each_call
from d2trace.settings import ExportSettings

_FAR_BELOW_ANY_SCORE = -1e29


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    changed = False
    for write, node in each_call(model, "padding", "NonMaxSuppression"):
        if (score := _padding_score(node.inputs[1])) is not None:
            node.replace_input_with(4, write.constant([score]))
            changed = True
    return changed


def _padding_score(scores: ir.Value) -> float | None:
    """Recognises `padded_nms`, whose last row is always padding."""
    node = scores.producer()
    while node is not None and node.op_type in ("Unsqueeze", "Reshape", "Cast"):
        node = node.inputs[0].producer()
    if node is None or node.op_type != "Concat":
        return None
    last = ir.convenience.get_const_tensor(node.inputs[-1])
    if last is None or last.size != 1:
        return None
    return score if (score := last.numpy().item()) < _FAR_BELOW_ANY_SCORE else None
