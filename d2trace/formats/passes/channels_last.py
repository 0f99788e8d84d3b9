"""Keeps feature maps in the channels-last layout from one convolution to the next.

torch's CPU convolutions otherwise reorder their input and output on every call.
"""

from functools import partial

import torch
from torch import fx

from d2trace.capture.graph.editing import (
    CONVOLUTIONS,
    aten,
    calls,
    can_copy_at_exits,
    constant,
    grow_region,
    is_call,
    leave_region,
)
from d2trace.formats.passes.attention import before_attention
from d2trace.settings import ExportSettings


def is_layer(module: fx.GraphModule, node: fx.Node) -> bool:
    """Whether this pass makes the node's result channels-last."""
    if not is_call(node, *CONVOLUTIONS) or (weight := constant(module, node.args[1])) is None:
        return False
    only_convolved = all(is_call(user, *CONVOLUTIONS) for user in node.args[1].users)
    return only_convolved and weight.ndim == node.meta["val"].ndim


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    norms = calls(module, aten._native_batch_norm_legit_no_training.default)
    if not before_attention(module).isdisjoint(norms):
        return False  # they stay unfolded, and each would change the layout twice
    region = grow_region(module, partial(is_layer, module))
    if not region or not can_copy_at_exits(region):
        return False
    layout = {"memory_format": torch.channels_last}
    for node in filter(partial(is_layer, module), region):
        (source, weight), node.meta["layout"] = node.args[:2], layout
        setattr(module, weight.target, getattr(module, weight.target).contiguous(**layout))
        if source not in region:
            with module.graph.inserting_before(node):
                node.update_arg(0, _relaid(source, **layout))
    # The rest of the graph was traced with contiguous tensors, and may take views of them.
    leave_region(module, region, _relaid)
    return True


def _relaid(source: fx.Node, **layout: torch.memory_format) -> fx.Node:
    node = source.graph.call_function(aten.contiguous.default, (source,), layout)
    node.meta["val"] = source.meta["val"]
    return node
