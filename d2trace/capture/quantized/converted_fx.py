"""What `convert_fx` gives: layers and operators that work on torch's quantized tensors.

Layers are known by name, so that no export depends on torch.ao, which is deprecated.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from d2trace.capture.quantized.editing import round_after, stored_value
from d2trace.capture.quantized.grid import Grid, unsupported
from d2trace.capture.quantized.observers import descends_from
from d2trace.symbolic.swap import put_part

# By name. The result has the scale of the input: these only pick and move values, or round again.
_EXACT = {"relu", "relu_", "max_pool2d", "flatten", "view", "reshape", "permute", "contiguous"}
_EXACT |= {"transpose", "squeeze", "unsqueeze", "getitem", "Identity", "Flatten", "Dropout"}
_EXACT |= {"ReLU", "MaxPool2d"}
_AVERAGING = {"interpolate", "avg_pool2d", "adaptive_avg_pool2d", "mean", "Upsample"}
_AVERAGING |= {"AvgPool2d", "AdaptiveAvgPool2d"}
_SIZES = {"getattr", "size", "dim", "length"}
# torch.ops.quantized, which end in a scale and a zero point.
_OPERATORS = {"add": operator.add, "mul": operator.mul}


def is_layer(module: nn.Module) -> bool:
    homes = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
    return any(cls.__module__.startswith(homes) for cls in type(module).__mro__)


class _FloatLayer(nn.Module):
    """A quantized convolution or linear layer, but for the rounding of its result."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        weight, bias = layer.weight(), layer.bias()
        self.register_buffer("weight", weight.dequantize())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.grid, self.relu = Grid.of(weight), "ReLU" in type(layer).__name__
        names: tuple[str, ...] = ()
        self.function = "linear"
        if "ConvTranspose" in type(layer).__name__:
            self.function = "conv_transpose2d"
            names = "stride", "padding", "output_padding", "groups", "dilation"
        elif "Conv" in type(layer).__name__:
            self.function, names = "conv2d", ("stride", "padding", "dilation", "groups")
        self.geometry = [getattr(layer, name) for name in names]

    def forward(self, x: Tensor) -> Tensor:
        x = getattr(F, self.function)(x, self.grid(self.weight), self.bias, *self.geometry)
        return x.relu() if self.relu else x


def _has_float_form(layer: nn.Module) -> bool:
    plain = type(layer).__name__.replace("ReLU", "") in ("Conv2d", "ConvTranspose2d", "Linear")
    zero_padded = getattr(layer, "padding_mode", "zeros") == "zeros"
    return plain and zero_padded and ".dynamic" not in type(layer).__module__


def round_weights_in_float(layer: Any) -> bool:
    """A layer of `convert_to_reference_fx` is float already, and rounds its weight on each call."""
    if not descends_from(layer, "ReferenceQuantizedModule"):
        return False
    axis = layer.weight_axis_int if layer.weight_scale.ndim else None
    layer.weight.data = layer.get_weight()
    layer.grid = Grid.filling(layer.weight_dtype, layer.weight_scale, layer.weight_zero_point, axis)
    layer.get_weight = lambda: layer.grid(layer.weight)
    return True


def to_float(module: fx.GraphModule) -> None:
    """Follows each quantized tensor through the graph, with its grid."""
    grids: dict[fx.Node, Grid] = {}
    called = {
        n: module.get_submodule(n.target) for n in module.graph.nodes if n.op == "call_module"
    }
    for node in list(module.graph.nodes):
        given = [grids[one] for one in node.all_input_nodes if one in grids]
        layer: Any = called.get(node)
        name = type(layer).__name__ if layer is not None else _name_of(node.target)
        if node.target is torch.quantize_per_tensor:
            scale, zero, dtype = stored_value(module, node.args[1:])
            grid = Grid.filling(dtype, scale, zero)
            node.target, node.args = _unchanged, node.args[:1]
        elif not given or name in _SIZES:
            continue
        elif name == "dequantize":
            node.op, node.target = "call_function", _unchanged
            continue
        elif name in _EXACT:
            if layer is not None and is_layer(layer):
                put_part(module, node.target, nn.Identity())  # dropout
            grids[node] = given[0]
            continue
        elif name in _AVERAGING or node.target is torch.cat:
            grid = given[0]
        elif layer is not None and is_layer(layer) and _has_float_form(layer):
            grid = Grid(layer.scale, layer.zero_point, given[0].low, given[0].high)
            put_part(module, node.target, _FloatLayer(layer))
        elif str(node.target).startswith("quantized.") and len(node.args) == 4:
            grid = _operator_in_float(module, node, name, given[0])
        else:
            raise unsupported(f"{name} ({node.name}) works on quantized tensors")
        grids[round_after(module, node, grid)] = grid


def _operator_in_float(module: fx.GraphModule, node: fx.Node, name: str, given: Grid) -> Grid:
    if (plain := _OPERATORS.get(name.removesuffix("_relu"))) is None:
        raise unsupported(f"{name} ({node.name}) works on quantized tensors")
    scale, zero = stored_value(module, node.args[2:])
    node.target, node.args = plain, node.args[:2]
    if name.endswith("_relu"):
        with module.graph.inserting_before(node):
            node.target, node.args = torch.relu, (module.graph.call_function(plain, node.args),)
    return Grid(scale, zero, given.low, given.high)


def _name_of(target: Any) -> str:
    return getattr(target, "__name__", str(target))


def _unchanged(x: Tensor) -> Tensor:
    return x
