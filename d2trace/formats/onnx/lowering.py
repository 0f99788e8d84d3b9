"""Brings the operators of users' own code down to those that the ONNX exporter translates.

The exporter would do it by tracing the whole graph again, which takes as long as the first trace,
and fails in a branch, where it does not know what holds. This traces single operators.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.onnx._internal.exporter import _decomp, _registration

from d2trace.errors import TraceError
from d2trace.formats.onnx.exporter import needs_decomposing
from d2trace.formats.onnx.operators import translations
from d2trace.formats.onnx.view_writes import remove_writes
from d2trace.passes.editing import aten
from d2trace.torch_export.splicing import each_call, replace, splice


def lower(module: fx.GraphModule) -> None:
    registry, table = _known_operators()
    for node in each_call(module):
        if needs_decomposing(node, registry) and node.target not in {*translations(), *_FORMS}:
            if node.target not in table:
                raise TraceError(
                    f"ONNX has no operator for {node.target}\n  Use --format graphmodule."
                )
            lowered = splice(module, node.target, *node.args, decompositions=table, **node.kwargs)
            replace(node, lowered)
    remove_writes(module)
    for node in each_call(module):
        applies, form = _FORMS.get(node.target, (None, None))
        if applies and form and applies(*fx.map_arg(node.args, lambda given: given.meta["val"])):
            replace(node, splice(module, form, *node.args, **node.kwargs))


@functools.cache
def _known_operators() -> tuple[Any, dict[Any, Any]]:
    registry = _registration.ONNXRegistry.from_torchlib()
    known = {*_decomp.get_onnx_implemented_overloads(registry), *translations()}
    return registry, _decomp.create_onnx_friendly_decomposition_table(known)


def _has_mask(_x: Tensor, indices: list[Any], *_rest: Any) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _without_masks(indices: list[Any]) -> list[Any]:
    places: list[Any] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            found = index.nonzero()
            places += [found.select(1, axis) for axis in range(index.ndim)]
        else:
            places.append(index)
    return places


def _index(x: Tensor, indices: list[Any]) -> Tensor:
    return aten.index.Tensor(x, _without_masks(indices))


def _over_all_axes(reduction: Any) -> tuple[Callable[..., bool], Callable[..., Any]]:
    def form(x: Tensor, _axes: Any = (), keepdim: bool = False) -> Tensor:
        return reduction(x, list(range(x.ndim)), keepdim)

    return (lambda x, axes=(), *_: bool(x.ndim) and not axes), form


# Where the exporter's own translation is wrong or fails: when, and what to write instead.
_FORMS: dict[Any, tuple[Callable[..., bool], Callable[..., Any]]] = {
    aten.index.Tensor: (_has_mask, _index),
    aten.sym_numel.default: (lambda _x: True, lambda x: math.prod(x.shape)),
    aten.amax.default: _over_all_axes(torch.amax),
    aten.amin.default: _over_all_axes(torch.amin),
}
