"""Makes the stand-ins' top-k take the first among equal scores, as a stable sort and ONNX do.

torch's own takes any of them. The model's own calls of `topk` are left as eager runs them.
"""

from operator import getitem
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.editing import aten, calls, emit, is_call
from d2trace.settings import ExportSettings

_PADDING = torch.finfo(torch.float32).min  # what `selection.top` appends
_TINY = torch.finfo(torch.float32).smallest_normal
_PER_PLACE = 2.0**-51  # float64 shows it, and 2**26 of them are less than one step of float32


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    tops = [node for node in calls(module, aten.topk.default) if _is_padded(node.args[0])]
    for node in tops:
        scores = node.args[0]
        with module.graph.inserting_before(node):
            wide = emit(module, aten.to.dtype, scores, torch.float64)
            places = emit(module, aten.full_like.default, wide, _PER_PLACE)
            places = emit(module, aten.cumsum.default, places, 0)
            size = emit(module, aten.add.Tensor, emit(module, aten.abs.default, wide), _TINY)
            keys = emit(module, aten.addcmul.default, wide, size, places, value=-1)
            indices = emit(module, getitem, emit(module, node.target, keys, *node.args[1:]), 1)
            results = emit(module, aten.index_select.default, scores, 0, indices), indices
        for user in node.users:
            user.replace_all_uses_with(results[user.args[1]])
    return bool(tops)


def _is_padded(scores: Any) -> bool:
    if is_call(scores, aten.scatter.src):  # a further round, for a large k
        scores = scores.args[0]
    last: Any = scores.args[0][-1] if is_call(scores, aten.cat.default) else None
    return is_call(last, aten.new_full.default) and last.args[2] == _PADDING
