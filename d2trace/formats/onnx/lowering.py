"""Brings the operators of users' own code down to those that the ONNX exporter translates.

The exporter would do it by tracing the whole graph again, which takes as long as the first trace,
and can fail in a branch, where it does not know what holds. This traces single operators.
"""

import functools
from contextlib import suppress
from typing import Any

from torch import fx

from d2trace.capture.graph.splicing import each_call, replace, splice
from d2trace.formats.onnx.exporter import needs_decomposing
from d2trace.formats.onnx.operators import translations
from d2trace.formats.onnx.safe_forms import FORMS
from d2trace.formats.onnx.view_writes import remove_writes
from d2trace.tracing.torch_private import OnnxRegistry, onnx_decompositions, onnx_overloads


def lower(module: fx.GraphModule) -> None:
    registry, own, table = _known_operators()

    def is_unknown(node: fx.Node) -> bool:
        return needs_decomposing(node, registry) and node.target not in own

    _use_safe_forms(module)
    for node in filter(is_unknown, each_call(module)):
        with suppress(Exception):  # the exporter's own trace may do it, or will say why not
            lowered = splice(module, node.target, *node.args, decompositions=table, **node.kwargs)
            replace(node, lowered)
    remove_writes(module)
    _use_safe_forms(module)


@functools.cache
def _known_operators() -> tuple[Any, set[Any], dict[Any, Any]]:
    registry, own = OnnxRegistry.from_torchlib(), set(translations())
    known = {*onnx_overloads(registry), *own, *FORMS}
    return registry, own, onnx_decompositions(known)


def _use_safe_forms(module: fx.GraphModule) -> None:
    for node in each_call(module):
        if node.target in FORMS:
            applies, form = FORMS[node.target]
            if applies(*fx.map_arg(node.args, lambda given: given.meta["val"])):
                replace(node, splice(module, form, *node.args, **node.kwargs))
