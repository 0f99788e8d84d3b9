"""Readies the modules of `load_module` for another capture, alone or inside a user's module."""

import itertools
import linecache
import sys
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import fx, nn

from d2trace.capture.module import operators
from d2trace.capture.module.stage import Numbered, Stage
from d2trace.errors import TraceError

aten = torch.ops.aten
_STOCK = {ours: stock for stock, ours in operators.FOR_COMPILERS.items()}
_BRANCH = """def branch(test, then, otherwise, operands):
    if test:
        return then(*operands)
    return otherwise(*operands)


def loop(count, step, state, constants):
    state = tuple(state)
    for _ in range(count):
        state = tuple(step(*state, *constants))
        if not state[0]:
            break
    return state
"""


def make_plain(model: nn.Module) -> None:
    """Changes `model`, a private copy. Each conditional becomes an `if`, and each loop of the
    model a `for`, in a file of its own. Capture and verification treat them as the model's."""
    numbers = itertools.count(1)
    for stage in _stages(model):
        for node in list(stage.graph.nodes):
            if node.target is torch.ops.higher_order.cond:
                node.target = _source_file(next(numbers)).branch
                node.update_arg(0, _truth(node.args[0]))
            elif _is_own_loop(node):
                node.target = _source_file(next(numbers)).loop
                node.update_arg(0, _truth(node.args[2][0].args[0]))  # its state starts `count > 0`
            elif node.op == "call_function":
                node.target = _STOCK.get(node.target, node.target)
        stage.recompile()


def undo_tuning(model: nn.Module) -> None:
    """Changes `model`, a private copy. Takes back the passes that only suit torch's formats, so
    that each format's own find the graph that they expect."""
    for stage in _stages(model):
        for tensor in (*stage.parameters(recurse=False), *stage.buffers(recurse=False)):
            tensor.data = tensor.data.contiguous()
        for node in list(stage.graph.nodes):
            if node.target is operators.checked:  # the graph takes views of its inputs
                node.target, node.args = aten.clone.default, node.args[:1]
                node.kwargs = {"memory_format": torch.contiguous_format}
            elif node.target is aten.contiguous.default:  # channels_last
                node.op, node.target, node.args, node.kwargs = (
                    "call_method",
                    "contiguous",
                    node.args[:1],
                    {},
                )
            elif wide := _source(node, aten.topk.default, aten.addcmul.default):  # ties_by_index
                if node.args[0].kwargs == {"value": -1} and wide.args[1:] == (torch.float64,):
                    node.update_arg(0, wide.args[0])
            elif ones := _source(node, aten.sub.Tensor, aten.cumsum.default):  # follow_input_device
                is_count = ones.target is aten.new_full.default and ones.kwargs == {
                    "dtype": torch.int64
                }
                if is_count and (len(ones.args[1]), ones.args[2], *node.args[1:]) == (1, 1, 1):
                    node.target, node.args = torch.arange, tuple(ones.args[1])
        stage.recompile()


def show_to_the_tracer(model: nn.Module) -> None:
    """Changes `model`, a private copy. torch notes no module's path inside a GraphModule."""
    for stage in _stages(model):
        stage.__class__ = type(type(stage).__name__, (Numbered,), {"forward": type(stage).forward})


def loaded_in(model: Any) -> dict[str, Stage]:
    """The modules of `load_module` and `trace` in it, by their paths."""
    members = model.named_modules() if isinstance(model, nn.Module) else ()
    return {path: m for path, m in members if isinstance(m, Stage) and "manifest" in vars(m)}


def _stages(model: nn.Module) -> list[Stage]:
    return [one for one in model.modules() if isinstance(one, Stage)]


def _source(node: Any, *targets: Any) -> Any:
    """The node that goes, as first argument, through `targets` to become `node`; or None."""
    for target in targets:
        if node.target is not target or not isinstance(node := node.args[0], fx.Node):
            return None
    return node


def _is_own_loop(node: fx.Node) -> bool:
    is_loop = node.target is torch.ops.higher_order.while_loop
    return is_loop and node.args[2][0].target is aten.gt.Scalar


def _truth(test: fx.Node) -> Any:
    """A test on sizes tells the tracer what holds on each side."""
    is_filled = test.target is aten.new_full.default and isinstance(test.args[2], fx.Node)
    return test.args[2] if is_filled else test


def check_doubles(model: nn.Module, format: str) -> None:
    """A first capture leaves arithmetic on Python floats as float64 tensors. Which rounding each
    served can no longer be told, and so not whether float32 would do."""
    nodes = (node for stage in _stages(model) for node in stage.graph.nodes)
    casts = (node.kwargs.get("dtype") for node in nodes if node.target is aten._to_copy.default)
    if format == "openvino" and torch.float64 in casts:
        raise TraceError(
            "the model's own code computes with Python floats, and OpenVINO has no float64\n"
            "  Use --format onnx, or export the model itself to OpenVINO."
        )


def is_branch(function: Any) -> bool:
    return function.__module__.endswith("_of_the_graph")


@cache
def _source_file(number: int) -> Any:
    module = ModuleType(name := f"branch_{number}_of_the_graph")
    module.__file__ = file = f"{name}.py"
    linecache.cache[file] = len(_BRANCH), None, _BRANCH.splitlines(keepends=True), file
    exec(compile(_BRANCH, file, "exec"), vars(module))
    sys.modules[name] = module
    return module
