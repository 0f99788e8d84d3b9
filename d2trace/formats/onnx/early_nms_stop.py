"""Tells NMS how many survivors are wanted, for runtimes that can then stop early."""

import torch
import torchvision
from torch import Tensor, fx

from d2trace.capture.graph.editing import aten, calls, is_call
from d2trace.settings import ExportSettings


@torch.library.custom_op("d2trace::nms", mutates_args=())
def limited_nms(boxes: Tensor, scores: Tensor, threshold: float, limit: int) -> Tensor:
    """Never stored: the ONNX format writes it as the standard NonMaxSuppression."""
    return torchvision.ops.nms(boxes, scores, threshold)[:limit].clone()


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    changed = False
    for node in calls(module, torch.ops.torchvision.nms.default):
        readers = [user for user in node.users if user.target is not aten.sym_size.int]
        if len(readers) == 1 and (limit := _prefix_length(readers[0])) is not None:
            node.target, node.args = torch.ops.d2trace.nms.default, (*node.args, limit)
            changed = True
    return changed


def _prefix_length(node: fx.Node) -> int | None:
    """Recognises `rewrites.selection.first`: index_select at nonzero(arange(n) < limit).

    And `padded_nms`: cat, and then index_select at arange(limit).
    """
    if is_call(node, aten.cat.default) and len(node.users) == 1:
        (reader,) = node.users
        is_padding = is_call(reader, aten.index_select.default) and is_call(
            reader.args[2], aten.arange.default
        )
        length = reader.args[2].args[0] if is_padding else None
        return length if isinstance(length, int) else None
    if not is_call(node, aten.index_select.default):
        return None
    node = node.args[2]
    while is_call(node, aten.select.int, aten.slice.Tensor, aten.nonzero.default):
        node = node.args[0]
    is_prefix = is_call(node, aten.lt.Scalar) and is_call(node.args[0], aten.arange.default)
    return node.args[1] if is_prefix and isinstance(node.args[1], int) else None
