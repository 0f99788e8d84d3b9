"""Recognises a quantized model, and brings it into the one form that capture takes."""

import torch
from torch import fx, nn

from d2trace.capture.quantized import converted_fx, converted_pt2e
from d2trace.capture.quantized.grid import unsupported
from d2trace.capture.quantized.observers import grid_of, is_fake_quantizer, is_observer, rounds
from d2trace.symbolic.swap import put_part


def is_quantized(model: nn.Module) -> bool:
    return any(
        rounds(module) or converted_fx.is_layer(module) or _is_converted(module)
        for module in model.modules()
    )


def _is_converted(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and any(
        node.target is torch.quantize_per_tensor or converted_pt2e.is_operator(node)
        for node in module.graph.nodes
    )


def simulate_in_float(model: nn.Module) -> None:
    """Changes `model`, which must be a private copy with fixed scales."""
    for module in list(filter(_is_converted, model.modules())):
        converted_pt2e.to_float(module)
        converted_fx.to_float(module)
        module.recompile()
    _replace_layers(model, "")


def _replace_layers(module: nn.Module, prefix: str) -> None:
    for name, child in list(module._modules.items()):
        if child is None:
            continue
        if rounds(child):
            put_part(module, name, grid_of(child, prefix + name))
        elif is_fake_quantizer(child) or is_observer(child):
            put_part(module, name, nn.Identity())
        elif not converted_fx.is_layer(child):
            _replace_layers(child, f"{prefix}{name}.")
        elif not converted_fx.round_weights_in_float(child):
            raise unsupported(
                f"{prefix}{name} is a {child._get_name()} that convert_fx did not wire"
            )
