"""Keeps equal values equal in the resizing of a heat map whose peaks are then sought.

An enlarged map is level along its border, and each pixel of a level top equals the maximum around
it. ONNX Runtime's Resize rounds such pixels apart, and so fewer of them would count as peaks.
"""

from typing import Any

from torch import Tensor, fx

from d2trace.capture.detector.resize import stretched
from d2trace.capture.graph.editing import CONVOLUTIONS, aten, calls, is_call
from d2trace.capture.graph.splicing import each_call, replace, splice
from d2trace.settings import ExportSettings

_COMPARISONS = (aten.eq.Tensor, aten.ne.Tensor, aten.ge.Tensor, aten.lt.Tensor)


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    pools = calls(module, aten.max_pool2d.default)
    maps = {pool for pool in pools if any(is_call(user, *_COMPARISONS) for user in pool.users)}
    for node in reversed(module.graph.nodes):
        if node in maps and node.target not in CONVOLUTIONS:
            maps.update(n for n in node.all_input_nodes if isinstance(n.meta.get("val"), Tensor))
    resizes = {n for n in maps if is_call(n, aten.upsample_bilinear2d.vec) and _fits(*n.args)}
    for node in each_call(module) if resizes else ():
        if node in resizes:
            replace(node, splice(module, _resized, *node.args))
    return bool(resizes)


def _fits(_maps: fx.Node, _size: Any, align_corners: bool, factors: list[float] | None) -> bool:
    return not align_corners and all(factor == int(factor) for factor in factors or ())


def _resized(maps: Tensor, size: Any, _align_corners: bool, factors: list[float]) -> Tensor:
    height, width = size or [side * int(factor) for side, factor in zip(maps.shape[2:], factors)]
    return stretched(stretched(maps, 3, width), 2, height).to(maps.dtype)
