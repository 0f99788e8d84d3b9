"""Compiles a captured graph to TorchScript."""

import io
import math
import operator
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from d2trace.errors import TraceError, first_line
from d2trace.tracing.quiet import quiet
from d2trace.tracing.torch_private import assert_

aten = torch.ops.aten
_SIZE_FUNCTIONS = {
    aten.sym_size.int: aten.size,
    aten.sym_numel.default: aten.numel,
    aten._assert_scalar.default: assert_,
    aten._assert_async.msg: assert_,  # TorchScript would drop it as having no effect
    torch.sym_max: torch.ops.prim.max,
    torch.sym_min: torch.ops.prim.min,
    torch.sym_float: aten.Float,
    torch.sym_int: aten.Int,
    torch.sym_not: aten.__not__,
    math.trunc: aten.Int,
}


class _Loop(nn.Module):
    def __init__(self, condition: nn.Module, step: nn.Module) -> None:
        super().__init__()
        self.condition, self.step = condition, step

    def forward(self, state: list[Tensor], constants: list[Tensor]) -> list[Tensor]:
        while bool(self.condition(state + constants)[0]):
            state = self.step(state + constants)
        return state


class _Choice(nn.Module):
    def __init__(self, then: nn.Module, otherwise: nn.Module) -> None:
        super().__init__()
        self.then, self.otherwise = then, otherwise

    def forward(self, test: Tensor, operands: list[Tensor]) -> list[Tensor]:
        return self.then(operands) if bool(test) else self.otherwise(operands)


def script_graph(module: fx.GraphModule) -> torch.jit.ScriptModule:
    with quiet():
        try:
            return torch.jit.script(_scriptable(module, as_list=False))
        except (RuntimeError, torch.jit.frontend.FrontendError) as error:
            raise TraceError(
                f"TorchScript cannot express this graph: {first_line(error)}\n"
                "  Use --format graphmodule."
            ) from error


def save_script(module: torch.jit.ScriptModule, file: Path) -> None:
    """Without its debugging records, which name source files by their absolute paths."""
    saved = io.BytesIO(module.save_to_buffer())
    with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(file, "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(zipfile.ZipInfo(name), whole.read(name))


def _scriptable(module: fx.GraphModule, as_list: bool) -> fx.GraphModule:
    """`as_list` makes the function of a loop or a branch take and return one list of tensors."""
    root, graph = nn.Module(), fx.Graph()
    copies: dict[fx.Node, Any] = {}
    inputs = module.graph.find_nodes(op="placeholder")
    if as_list:
        given = graph.placeholder("values", type_expr=list[Tensor])
        copies = {
            n: graph.call_function(operator.getitem, (given, i)) for i, n in enumerate(inputs)
        }
    for node in module.graph.nodes:
        if node in copies or node.target is aten.sym_constrain_range_for_size.default:
            continue
        if node.op == "get_attr":
            value = getattr(module, node.target)
            if not isinstance(value, Tensor):
                copies[node] = _scriptable(value, as_list=True)
                continue
            root.register_buffer(node.target, value)
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "output":
            (results,) = args
            results = [results] if isinstance(results, fx.Node) else results
            graph.output(list(results) if as_list else dict(results))
        elif node.target is torch.ops.higher_order.while_loop:
            root.add_module(node.name, _Loop(*args[:2]))
            copies[node] = graph.call_module(node.name, (list(args[2]), list(args[3])))
        elif node.target is torch.ops.higher_order.cond:
            root.add_module(node.name, _Choice(*args[1:3]))
            copies[node] = graph.call_module(node.name, (args[0], list(args[3])))
        elif node.op == "call_function":
            copies[node] = _call(graph, node, args, kwargs)
        else:
            copies[node] = graph.create_node(node.op, node.target, name=node.name)
    return fx.GraphModule(root, graph, "Detector")


def _value(given: Any) -> Any:
    return given.meta["val"] if isinstance(given, fx.Node) else given


def _call(graph: fx.Graph, node: fx.Node, args: Any, kwargs: Any) -> fx.Node:
    # TorchScript chooses among an operator's overloads itself.
    target = _SIZE_FUNCTIONS.get(node.target) or getattr(node.target, "overloadpacket", node.target)
    if target in (aten.item, aten._local_scalar_dense):
        kinds = {torch.SymInt: aten.Int, torch.SymBool: aten.Bool}
        target = kinds.get(type(node.meta["val"]), aten.Float)
    if target is aten.floor_divide and not isinstance(_value(node.args[0]), Tensor):
        # It has no form for a number divided by a tensor.
        dtype = node.meta["val"].dtype
        args = (graph.call_function(aten.full_like, args[::-1], {"dtype": dtype}), args[1])
    return graph.create_node("call_function", target, tuple(args), dict(kwargs), node.name)
