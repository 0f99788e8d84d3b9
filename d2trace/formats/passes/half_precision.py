"""Runs convolutions and linear layers in 16 bits. Box arithmetic, pooling and NMS stay fp32, and so
does a layer whose values are out of fp16's range, and in bf16 the first layer and the last ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.editing import (
    CONVOLUTIONS,
    add_constant,
    aten,
    calls,
    can_copy_at_exits,
    constant,
    emit,
    grow_region,
    is_call,
    leave_region,
    refresh,
)
from d2trace.errors import TraceError
from d2trace.formats.passes.fp16_range import out_of_range
from d2trace.settings import ExportSettings

_NAMED = 5
_MOST_PIXEL_CHANNELS = 3


def apply(module: fx.GraphModule, settings: ExportSettings) -> bool:
    name = settings.precision
    half = torch.bfloat16 if name == "bf16" else torch.float16

    def is_layer(node: fx.Node) -> bool:
        return is_call(node, *CONVOLUTIONS, aten.linear.default)

    if name == "bf16":  # It has the range of fp32, but only 8 bits to tell scores apart.
        exact = _stems(module) | _last_layers(module, is_layer)
        region = grow_region(module, is_layer, without=exact)
    else:
        region = grow_region(module, is_layer)
        unfit = out_of_range(module, region, settings.examples())
        layers = list(filter(is_layer, region))
        region = grow_region(module, is_layer, without=unfit)
        if kept := [layer for layer in layers if layer in unfit]:
            module.meta.setdefault("notes", []).append(_note(module, kept, len(layers)))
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


def _stems(module: fx.GraphModule) -> set[fx.Node]:
    """Rounding the pixels, and the layer on them, would add as much error as all other layers."""
    layers = calls(module, aten.conv2d.default)
    return {one for one in layers if one.args[0].meta["val"].shape[-3] <= _MOST_PIXEL_CHANNELS}


def _last_layers(module: fx.GraphModule, is_layer: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Those from which scores and boxes, of proposals too, come with no other layer between."""
    outputs: Any = module.graph.output_node().args[0]
    reached = {outputs[name] for name in ("boxes", "scores") if name in outputs}
    for node in reversed(module.graph.nodes):
        if node in reached and not is_layer(node) and not is_call(node, aten.sym_size.int):
            reached.update(node.all_input_nodes)
    return set(filter(is_layer, reached))


def _note(module: fx.GraphModule, kept: list[fx.Node], total: int) -> str:
    def name_of(layer: fx.Node) -> str:
        weight: Any = layer.args[1]
        if constant(module, weight) is None:
            return layer.name
        return weight.target.removesuffix("_weight").removesuffix("_folded")

    names = list(dict.fromkeys(map(name_of, kept)))
    more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    return (
        f"{len(kept)} of {total} layers stay in fp32, as their values are too large or too small "
        f"for fp16, or no image reached them: {', '.join(names[:_NAMED])}{more}"
    )
