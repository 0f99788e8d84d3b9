"""Carries a model's own checks past torch's ONNX exporter, which drops every assertion.

A graph's outputs are made to depend on its checks, through operators that the optimiser knows
nothing about; `write_checks` later spells them in standard ones. `assert_fx_safe` records
`_assert_async`. The tracer's own facts about sizes are `_assert_scalar`, and are let go.
https://github.com/pytorch/pytorch/issues/112622
"""

from typing import Any

import torch
from torch import Tensor, fx

from d2trace.capture.graph.editing import aten, calls, is_call
from d2trace.capture.graph.finishing import finish
from d2trace.formats.onnx.exporter import own_operator
from d2trace.settings import ExportSettings
from d2trace.tracing.torch_private import assert_async


@torch.library.custom_op("d2trace::check", mutates_args=())
def check(condition: Tensor, message: str) -> Tensor:
    assert_async(condition, message)
    return torch.ones((), dtype=torch.int64)


@torch.library.custom_op("d2trace::after", mutates_args=())
def after(value: Tensor, checks: list[Tensor]) -> Tensor:
    return value.clone()


@torch.library.custom_op("d2trace::measure", mutates_args=())
def measure(value: Tensor, axis: int | None) -> int:
    """A size, or with no axis the tensor's one integer, as a number that nothing is known about."""
    return int(value) if axis is None else value.shape[axis]


check.register_fake(lambda condition, message: condition.new_empty((), dtype=torch.int64))
after.register_fake(lambda value, checks: value.new_empty(value.shape))
measure.register_fake(lambda value, axis: value.fake_mode.shape_env.create_unbacked_symint())
_OPS = torch.ops.d2trace


def _check(condition: Any, message: str) -> Any:
    return own_operator("Check", condition, message=message)


def _after(value: Any, checks: Any) -> Any:
    return own_operator("After", value, *checks)


def _measure(value: Any, axis: int | None = None) -> Any:
    return own_operator("Measure", value, axis=axis)


TRANSLATIONS = {
    _OPS.check.default: _check,
    _OPS.after.default: _after,
    _OPS.measure.default: _measure,
}


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    """Branches and loop bodies hold their own checks."""
    finish(module)
    graphs = [one for one in module.modules() if isinstance(one, fx.GraphModule)]
    for function in graphs[1:]:
        # The exporter wants a loop's condition in a tuple.
        # https://github.com/pytorch/pytorch/issues/192040
        if isinstance((output := function.graph.output_node()).args[0], fx.Node):
            output.args = (output.args,)
            function.recompile()
    return sum(map(_keep, graphs)) > 0


def _keep(module: fx.GraphModule) -> bool:
    graph = module.graph
    if not (checks := calls(module, aten._assert_async.msg, aten._assert_async.default)):
        return False
    for node in checks:
        condition, message = node.args[0], node.args[1] if node.args[1:] else ""
        with graph.inserting_before(node):
            if is_call(condition, aten.scalar_tensor.default):
                condition = _measured_anew(condition)
        node.target, node.args = _OPS.check.default, (condition, message)
        node.meta["val"] = condition.meta["val"].new_empty((), dtype=torch.int64)

    def wait(result: fx.Node) -> fx.Node:
        if not isinstance(result.meta["val"], Tensor):
            return result
        waiting = graph.call_function(_OPS.after.default, (result, checks))
        waiting.meta["val"] = result.meta["val"]
        return waiting

    with graph.inserting_before(output := graph.output_node()):
        output.args = fx.map_arg(output.args, wait)
    module.recompile()
    return True


def _measured_anew(node: fx.Node) -> fx.Node:
    """A copy of a condition on sizes. The tracer has taken it as a fact, so the exporter would
    work it out to be true."""
    graph = node.graph
    is_item = is_call(node, aten.item.default, aten._local_scalar_dense.default)
    if is_call(node, aten.sym_size.int):
        copy = graph.call_function(_OPS.measure.default, node.args)
    elif is_item and not node.args[0].meta["val"].is_floating_point():
        if node.args[0].meta["val"].dtype == torch.bool:
            return node
        copy = graph.call_function(_OPS.measure.default, (node.args[0], None))
    elif node.op != "call_function" or any(
        isinstance(given.meta["val"], Tensor) for given in node.all_input_nodes
    ):
        return node
    else:
        args, kwargs = fx.map_arg((node.args, node.kwargs), _measured_anew)
        copy = graph.call_function(node.target, args, kwargs)
    copy.meta["val"] = node.meta["val"]
    return copy
