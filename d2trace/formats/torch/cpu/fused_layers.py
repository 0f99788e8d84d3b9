"""Runs a loaded torch graph's layers through oneDNN, each with the sum and the ReLU after it.

It needs the `channels_last` pass to have run, since oneDNN gives that layout.
"""

from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.editing import absorb_relu, aten, calls, constant, follower
from d2trace.capture.graph.program import arguments_of
from d2trace.formats.passes.channels_last import is_layer
from d2trace.settings import ExportSettings
from d2trace.tracing.torch_private import onednn

_LEAST_LINEAR = 2**16  # weights; torch's own product starts up faster on fewer


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    if not onednn.has_onednn():
        return False
    layers = [node for node in calls(module, aten.conv2d.default) if is_layer(module, node)]
    for node in calls(module, aten.linear.default):
        weight = constant(module, node.args[1])
        if weight is not None and weight.ndim == 2 and weight.numel() >= _LEAST_LINEAR:
            layers.append(node)
    types = onednn.fast_types()
    layers = [node for node in layers if node.meta["val"].dtype in types]
    if any(node.meta["val"].dtype == torch.bfloat16 for node in layers):
        onednn.check_operators(torch.bfloat16)
    for node in layers:
        call, options = arguments_of(node), {}
        if is_convolution := "groups" in call:
            options = _absorb_sum(node)
            for key in ("stride", "padding", "dilation"):
                call[key] = (list(call[key]) * 2)[:2]
        node.target = onednn.convolution if is_convolution else onednn.linear
        node.args, node.kwargs = tuple(call.values()), {**options, "relu": absorb_relu(node)}
    return bool(layers)


def _absorb_sum(layer: fx.Node) -> dict[str, Any]:
    total = follower(layer, aten.add.Tensor, aten.add_.Tensor)
    if total is None or total.kwargs or len(total.args) != 2:
        return {}
    other = total.args[1] if total.args[0] is layer else total.args[0]
    if not isinstance(other, fx.Node) or not other < layer or _kind(other) != _kind(layer):
        return {}
    # Earlier layers keep no view of their input, unless they overwrote it.
    spare = other.target is onednn.convolution and all(
        user is total
        or user.target is aten.sym_size.int
        or (user.target is onednn.convolution and user.kwargs.get("plus") is not other)
        for user in other.users
    )
    if total.target is aten.add_.Tensor and total.args[0] is other and not spare:
        return {}
    total.replace_all_uses_with(layer)
    layer.graph.erase_node(total)
    return {"plus": other, "overwrite": spare}


def _kind(node: fx.Node) -> tuple[str, Any]:
    value = node.meta.get("val")
    return str(getattr(value, "shape", None)), getattr(value, "dtype", None)
