"""torch.onnx.export, without its second trace of graphs that do not need one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.onnx._internal.exporter import _fx_passes

from d2trace.tracing.exporting import exporting
from d2trace.tracing.patcher import Patcher, unpatched
from d2trace.tracing.program import writes_in_place

_REMOVED_BY_THE_EXPORTER = ("_assert", "sym_constrain_range")


@contextmanager
def exporting_to_onnx() -> Iterator[None]:
    stock = unpatched(getattr(_fx_passes, "decompose_with_registry", None))

    def decompose_if_needed(program: Any, registry: Any, *args: Any, **kwargs: Any) -> Any:
        if any(_needs_decomposing(node, registry) for node in program.graph.nodes):
            return stock(program, registry, *args, **kwargs)
        return program

    with exporting(), Patcher() as patcher:
        if stock is not None:
            patcher.patch(_fx_passes, "decompose_with_registry", decompose_if_needed)
        yield


def _needs_decomposing(node: torch.fx.Node, registry: Any) -> bool:
    operator = node.target
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    if operator.__name__.startswith(_REMOVED_BY_THE_EXPORTER):
        return False
    return writes_in_place(node) or not registry.is_registered(operator)
