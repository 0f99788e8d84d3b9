"""Runs convolutions and linear layers in fp16. Box arithmetic, pooling and NMS stay in fp32."""

import torch
from torch import fx

from d2trace.errors import TraceError
from d2trace.passes.editing import (
    CONVOLUTIONS,
    add_constant,
    aten,
    can_copy_at_exits,
    constant,
    emit,
    grow_region,
    is_call,
    leave_region,
    refresh,
)
from d2trace.settings import ExportSettings


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    def is_layer(node: fx.Node) -> bool:
        return is_call(node, *CONVOLUTIONS, aten.linear.default)

    region = grow_region(module, is_layer)
    if not can_copy_at_exits(region):
        raise TraceError(
            "fp16 cannot be applied: the model changes a layer's output in place while another "
            "layer reads it\n  Use --precision fp32, or make that operation return a new tensor."
        )
    halves: dict[fx.Node, fx.Node] = {}
    for node in region:
        for source in node.all_input_nodes:
            if source in region:
                continue
            with module.graph.inserting_before(node):
                if (weight := constant(module, source)) is None:
                    halves[source] = emit(module, aten.to.dtype, source, torch.float16)
                elif source not in halves:
                    halves[source] = add_constant(module, f"{source.target}_fp16", weight.half())
            node.replace_input_with(source, halves[source])
        if is_layer(node):
            refresh(module, node)
        else:
            node.meta["val"] = node.meta["val"].new_empty(node.meta["val"].shape, dtype=torch.half)
    leave_region(module, region, lambda node: emit(module, aten.to.dtype, node, torch.float32))
    return bool(region)
