"""torch.onnx.export, without its second trace of graphs that do not need one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from d2trace.capture.graph.exporting import exporting
from d2trace.capture.graph.program import writes_in_place
from d2trace.tracing.patcher import Patcher
from d2trace.tracing.torch_private import OpOverload, onnx_call_op, onnx_promotion_rule, patches

_REMOVED_BY_THE_EXPORTER = ("_assert", "sym_constrain_range")


@contextmanager
def exporting_to_onnx(trust_values: bool = False) -> Iterator[None]:
    """With `trust_values`, the exporter does not work out each node's sizes again. In a branch
    it could not."""

    def decompose_if_needed(
        stock: Any, program: Any, registry: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if any(needs_decomposing(node, registry) for node in program.graph.nodes):
            return stock(program, registry, *args, **kwargs)
        return program

    with exporting(), Patcher() as patcher:
        patches.DECOMPOSITION.apply(patcher, lambda stock, _: partial(decompose_if_needed, stock))
        if trust_values:
            patches.TYPE_PROMOTION.apply(patcher, lambda *_: _promote_only)
        yield


def _promote_only(interpreter: Any, node: torch.fx.Node) -> Any:
    if node.op != "call_function" or "val" not in node.meta:
        return torch.fx.Interpreter.run_node(interpreter, node)
    if rule := onnx_promotion_rule(node, interpreter.type_promotion_table):
        interpreter._maybe_promote_node(node, rule)
    return node.meta["val"]


def needs_decomposing(node: torch.fx.Node, registry: Any) -> bool:
    operator = node.target
    if not isinstance(operator, OpOverload):
        return False
    if operator.__name__.startswith(_REMOVED_BY_THE_EXPORTER):
        return False
    return writes_in_place(node) or not registry.is_registered(operator)


def own_operator(name: str, *inputs: Any, **attributes: Any) -> Any:
    """For a translation: a node that the optimiser leaves alone, until a "file" pass spells it."""
    return onnx_call_op(name, *inputs, _domain="d2trace", **attributes)[0]


def while_loop(condition: Any, step: Any, state: Any, constants: Any) -> Any:
    """`repeat_while` as an ONNX Loop; torch 2.10 and older have no translation for it."""

    def like(name: str, dtype: Any, rank: int) -> Any:
        return ir.Value(
            name=f"{step.name}_{name}", type=ir.TensorType(dtype), shape=ir.Shape([None] * rank)
        )

    counter, going = like("count", ir.DataType.INT64, 0), like("going", ir.DataType.BOOL, 0)
    before = [like(f"in{n}", value.dtype, len(value.shape)) for n, value in enumerate(state)]
    after = [like(f"out{n}", value.dtype, len(value.shape)) for n, value in enumerate(state)]
    again = like("again", ir.DataType.BOOL, 0)
    nodes = [
        ir.Node(step.domain, step.name, [*before, *constants], outputs=after),
        ir.Node(condition.domain, condition.name, [*after, *constants], outputs=[again]),
    ]
    body = ir.Graph([counter, going, *before], [again, *after], nodes=nodes, name=step.name)
    (start,) = onnx_call_op(condition.name, *state, *constants, _domain=condition.domain)
    start.producer().version = 1  # as in the functions, and not that of ONNX's own operators
    return onnx_call_op("Loop", None, start, *state, _num_outputs=len(state), body=body)
