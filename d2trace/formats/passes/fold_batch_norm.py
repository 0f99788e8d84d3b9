"""Folds each batch norm into the convolution before it."""

from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.editing import add_constant, aten, calls, constant, is_call
from d2trace.capture.graph.program import arguments_of
from d2trace.formats.passes.attention import before_attention
from d2trace.settings import ExportSettings

_STACK = "nn_module_stack"


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    changed, delicate = False, before_attention(module)
    for norm in calls(module, aten._native_batch_norm_legit_no_training.default):
        conv, *statistics, _, eps = norm.args
        if not is_call(conv, aten.conv2d.default) or conv in delicate:
            continue
        if any(u is not norm and u.target is not aten.sym_size.int for u in conv.users):
            continue
        call = arguments_of(conv)
        sources = [call["weight"], call["bias"], *statistics]
        values = [constant(module, node) for node in sources]
        if any(node is not None and value is None for node, value in zip(sources, values)):
            continue
        weight, bias, gain, shift, mean, variance = (
            torch.tensor(default) if value is None else value.double()
            for value, default in zip(values, (1.0, 0.0, 1.0, 0.0, 0.0, 1.0))
        )
        scale = gain / (variance + eps).sqrt()
        name = call["weight"].target.removesuffix("_weight")
        with module.graph.inserting_before(conv):
            folded = (weight * scale[:, None, None, None]).float()
            call["weight"] = add_constant(module, f"{name}_folded_weight", folded)
            folded = ((bias - mean) * scale + shift).float()
            call["bias"] = add_constant(module, f"{name}_folded_bias", folded)
        conv.args, conv.kwargs = tuple(call.values()), {}
        conv.meta[_STACK] = _shared_stack(conv, norm)
        for result in norm.users:
            if result.args[1] == 0:
                result.replace_all_uses_with(conv)
        changed = True
    return changed


def _shared_stack(conv: fx.Node, norm: fx.Node) -> dict[str, Any]:
    """A module that holds the convolution alone does not give what the folded one gives."""
    return {k: v for k, v in conv.meta.get(_STACK, {}).items() if k in norm.meta.get(_STACK, {})}
