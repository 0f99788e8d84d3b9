"""Runs convolutions and linear layers in 16 bits. Box arithmetic, pooling and NMS stay fp32."""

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


def apply(module: fx.GraphModule, settings: ExportSettings) -> bool:
    name = settings.precision
    half = torch.bfloat16 if name == "bf16" else torch.float16

    def is_layer(node: fx.Node) -> bool:
        return is_call(node, *CONVOLUTIONS, aten.linear.default)

    region = grow_region(module, is_layer)
    if not can_copy_at_exits(region):
        raise TraceError(
            f"{name} cannot be applied: the model changes a layer's output in place while another "
            "layer reads it\n  Use --precision fp32, or make that operation return a new tensor."
        )
    halves: dict[fx.Node, fx.Node] = {}
    for node in region:
        for source in node.all_input_nodes:
            if source in region:
                continue
            with module.graph.inserting_before(node):
                if (weight := constant(module, source)) is None:
                    halves[source] = emit(module, aten.to.dtype, source, half)
                elif source not in halves:
                    halves[source] = add_constant(
                        module, f"{source.target}_{name}", weight.to(half)
                    )
            node.replace_input_with(source, halves[source])
        if is_layer(node):
            refresh(module, node)
        else:
            node.meta["val"] = node.meta["val"].new_empty(node.meta["val"].shape, dtype=half)
    leave_region(module, region, lambda node: emit(module, aten.to.dtype, node, torch.float32))
    return bool(region)
