"""Works out the weights that a quantized layer computes anew on each call.

In training, a batch norm scales the weight before it is rounded. The convolution's result is then
scaled back, and normalised. Together the last steps only add a bias, and the layer can run in int8.
"""

from typing import Any

import torch
from torch import Tensor, fx

from d2trace.capture.graph.editing import (
    add_constant,
    aten,
    calls,
    follower,
    is_call,
    is_written_to,
)
from d2trace.capture.graph.program import arguments_of, writes_in_place
from d2trace.settings import ExportSettings

ROUNDINGS = (
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_channel_affine.default,
)
_NORM = aten._native_batch_norm_legit_no_training.default
_SHIFTS_AND_SCALES = (aten.div.Tensor, aten.mul.Tensor, aten.add.Tensor, _NORM)


class _Varies(Exception):
    """The value depends on the graph's input."""


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    changed = False
    for conv in calls(module, aten.conv2d.default):
        if is_call(rounding := conv.args[1], *ROUNDINGS) and rounding.args[0].op != "get_attr":
            try:
                weight = _value(module, rounding.args[0])
                with module.graph.inserting_before(rounding):
                    rounding.update_arg(0, add_constant(module, f"{conv.name}_weight", weight))
                changed = True
                _fold_norm(module, conv)
            except _Varies:
                continue
    return changed


def _value(module: fx.GraphModule, argument: Any, known: dict[fx.Node, Any] | None = None) -> Any:
    def compute(node: fx.Node) -> Any:
        if known and node in known:
            return known[node]
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op == "placeholder" or random or writes_in_place(node) or is_written_to(node):
            raise _Varies
        if node.op == "get_attr":
            return getattr(module, node.target)
        args, kwargs = fx.map_arg((node.args, node.kwargs), compute)
        return node.target(*args, **kwargs)

    return fx.map_arg(argument, compute)


def _fold_norm(module: fx.GraphModule, conv: fx.Node) -> None:
    last: Any = conv
    while not is_call(last, _NORM):
        step = follower(last, *_SHIFTS_AND_SCALES)
        if step is None or step.args[0] is not last:
            return
        last = step
    call, channels = arguments_of(conv), conv.meta["val"].shape[1]
    bias = 0 if call["bias"] is None else _value(module, call["bias"])

    def result_for(level: float) -> Tensor:
        given = (torch.full((channels,), level) + bias).reshape(1, channels, 1, 1)
        return _value(module, last, {conv: given})[0].flatten()

    shift, probe = result_for(0.0), 1024.0
    if len(shift) != channels or ((result_for(probe) - shift) / probe - 1).abs().max() > 1e-4:
        return
    with module.graph.inserting_before(conv):
        call["bias"] = add_constant(module, f"{conv.name}_bias", shift)
    conv.args, conv.kwargs = tuple(call.values()), {}
    for result in last.users:
        if result.args[1] == 0:
            result.replace_all_uses_with(conv)
