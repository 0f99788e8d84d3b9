"""The last step before a graph runs or is saved. Passes work on what comes before it."""

import math
import operator
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.outline import outline
from d2trace.capture.graph.program import fake_mode_of
from d2trace.errors import TraceError

aten = torch.ops.aten
_ON_TENSORS = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
    operator.neg: aten.neg.default,
    operator.abs: aten.abs.default,
    operator.eq: aten.eq.Tensor,
    operator.ne: aten.ne.Tensor,
    operator.lt: aten.lt.Tensor,
    operator.le: aten.le.Tensor,
    operator.gt: aten.gt.Tensor,
    operator.ge: aten.ge.Tensor,
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
    torch.sym_sqrt: aten.sqrt.default,
    math.ceil: aten.ceil.default,
    math.floor: aten.floor.default,
    round: aten.round.default,
    **dict.fromkeys((torch.sym_float, torch.sym_int, math.trunc, operator.pos)),  # a cast will do
}
_DTYPES = {torch.SymInt: torch.int64, torch.SymBool: torch.bool, torch.SymFloat: torch.float32}


def finish(module: fx.GraphModule) -> None:
    if module.meta.get("helped") and not module.meta.get("finished"):
        _fractions_as_tensors(module)
        outline(module)
        module.recompile()
        module.meta["finished"] = True


def _kind(value: Any) -> type:
    return type(value.meta.get("val") if isinstance(value, fx.Node) else value)


def _holds_a_double(node: fx.Node) -> bool:
    if node.target not in (aten.full.default, aten.new_full.default, aten.scalar_tensor.default):
        return False
    return node.meta["val"].dtype == torch.float64 and not node.meta["val"].ndim


def _fractions_as_tensors(module: fx.GraphModule) -> None:
    """Arithmetic on Python floats, in float64 tensors. torch cannot save `math.ceil`, and its ONNX
    exporter works in float32, where `int(height * 0.7)` is at times one less."""
    graph, doubles = module.graph, dict[fx.Node, fx.Node]()

    def call(target: Any, *args: Any, gives: Any = torch.float64, **kwargs: Any) -> fx.Node:
        node = graph.call_function(target, args, kwargs)
        node.meta["may_leave_its_side"] = True
        with fake_mode_of(module):
            node.meta["val"] = torch.empty((), dtype=gives) if type(gives) is torch.dtype else gives
        return node

    def cast(node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return call(aten._to_copy.default, node, gives=dtype, dtype=dtype)

    def filled(value: Any, dtype: torch.dtype = torch.int64) -> fx.Node:
        image = next(n for n in graph.find_nodes(op="placeholder") if n.target == first_input)
        return call(aten.new_full.default, image, [], value, gives=dtype, dtype=dtype)

    def double(value: Any) -> fx.Node:
        if isinstance(value, float):
            if not math.isfinite(value):
                return filled(value, torch.float64)
            # The exporter would write the constant as float32. These two integers are exact.
            fraction, exponent = math.frexp(value)
            scale = call(aten.pow.Tensor_Tensor, double(2), double(exponent - 53))
            return call(aten.mul.Tensor, double(int(fraction * 2**53)), scale)
        return doubles[value] if value in doubles else cast(filled(value), torch.float64)

    def number(node: fx.Node, tensor: fx.Node) -> fx.Node:
        value = cast(tensor, _DTYPES[_kind(node)])
        return call(aten._local_scalar_dense.default, value, gives=node.meta["val"])

    first_input = graph.find_nodes(op="placeholder")[-1].target
    for node in list(graph.nodes):
        fractions = [given for given in node.all_input_nodes if given in doubles]
        if _kind(node) is not torch.SymFloat and not fractions:
            continue
        with graph.inserting_before(node):
            if node.target in (aten.item.default, aten._local_scalar_dense.default):
                flat = node.args[0]
                if flat.meta["val"].ndim:
                    flat = call(aten.reshape.default, flat, [], gives=flat.meta["val"].dtype)
                doubles[node] = cast(flat, torch.float64)
            elif _holds_a_double(node):
                node.replace_all_uses_with(call(aten.clone.default, doubles[fractions[0]]))
                graph.erase_node(node)
            elif _kind(node) not in _DTYPES:
                for given in fractions:
                    node.replace_input_with(given, number(given, doubles[given]))
            elif node.target not in _ON_TENSORS or node.target is round and any(node.args[1:]):
                raise TraceError(
                    f"{node.target.__name__} of a fraction that differs from image to image "
                    "cannot be exported\n  Compute it on a tensor."
                )
            else:
                result, *others = map(double, node.args[:1] if node.target is round else node.args)
                if (target := _ON_TENSORS[node.target]) is not None:
                    gives = torch.bool if _kind(node) is torch.SymBool else torch.float64
                    result = call(target, result, *others, gives=gives)
                if _kind(node) is torch.SymFloat:
                    doubles[node] = result
                else:
                    node.replace_all_uses_with(number(node, result))
                    graph.erase_node(node)
    for node in list(doubles)[::-1]:
        graph.erase_node(node)
