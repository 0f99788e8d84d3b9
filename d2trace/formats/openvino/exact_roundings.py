"""Rounds and compares fractions of sizes and counts as Python does, though without float64.

In float32, `int(height * 0.7)` is at times one more. So each such result is computed in integers,
or read from a table of Python's own results, or refused.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from d2trace.capture.graph.editing import add_constant, aten
from d2trace.capture.graph.shapes import size_tensor, upper_bound
from d2trace.capture.graph.splicing import each_call, splice
from d2trace.errors import TraceError
from d2trace.formats.onnx.lowering import lower
from d2trace.formats.openvino.ratios import OPERATIONS, Inexact, Ratio, ratio_of
from d2trace.settings import MAX_SIDE, ExportSettings

_LONGEST_TABLE = 4 * MAX_SIDE
_WHOLE = (torch.SymInt, torch.SymBool)


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    if not module.meta.get("helped"):
        return False
    changed = False
    for node in each_call(module):
        is_rounding = isinstance(node.meta.get("val"), _WHOLE) and any(
            isinstance(_value(given), (float, torch.SymFloat)) for given in node.args
        )
        if not is_rounding or not node.users or (sources := _sources(node)) is None:
            continue
        result = _exactly(module, node, sources)
        node.target, node.args = aten._local_scalar_dense.default, (result,)
        changed = True
    if changed:
        lower(module)
    return changed


def _value(given: Any) -> Any:
    return given.meta["val"] if isinstance(given, fx.Node) else given


def _sources(node: fx.Node) -> list[fx.Node] | None:
    """The whole numbers that it is computed from. None if a fraction that the model has measured
    is among them: every runtime rounds that in its own way."""
    found: dict[fx.Node, None] = {}
    for given in node.all_input_nodes:
        if isinstance(value := _value(given), (int, *_WHOLE)):
            found[given] = None
            continue
        is_step = not isinstance(value, Tensor) or (
            not value.ndim and value.dtype in (torch.float64, torch.bool)
        )
        if not is_step or given.op != "call_function" or (further := _sources(given)) is None:
            return None
        found |= dict.fromkeys(further)
    return list(found)


def _exactly(module: fx.GraphModule, node: fx.Node, sources: list[fx.Node]) -> fx.Node:
    with suppress(Inexact):
        return _in_ratios(module, node, sources)
    with suppress(Inexact):
        return _from_table(module, node, sources)
    place = module.meta["roundings"].get(str(_value(node).node.expr))
    raise TraceError(
        "OpenVINO has no float64, and would not always round or compare a fraction of sizes "
        "as Python does\n"
        + (f"{place}\n" if place else "")
        + "  Compute it in integers, as in `width * 800 // height`; or use --format onnx."
    )


def _in_ratios(module: fx.GraphModule, node: fx.Node, sources: list[fx.Node]) -> fx.Node:
    def compute(*numbers: Any) -> Tensor:
        known = {one: Ratio(size_tensor(n, torch.int64)) for one, n in zip(sources, numbers)}

        def ratio(given: Any) -> Any:
            if not isinstance(given, fx.Node):
                return None if given is None else ratio_of(given)
            if given not in known:
                if given.target not in OPERATIONS:
                    raise Inexact
                known[given] = OPERATIONS[given.target](*map(ratio, given.args))
            return known[given]

        return ratio(node)

    return splice(module, compute, *sources)


def _from_table(module: fx.GraphModule, node: fx.Node, sources: list[fx.Node]) -> fx.Node:
    """For what depends on one number with few values."""
    number = _value(sources[0]) if sources else None
    if not isinstance(number, torch.SymInt) or len({str(_value(one)) for one in sources}) > 1:
        raise Inexact
    depth, high = upper_bound(-number), upper_bound(number)
    if depth is None or high is None or high + depth > _LONGEST_TABLE:
        raise Inexact

    def computed(step: fx.Node, known: dict[fx.Node, Any]) -> Any:
        if step not in known:
            args, kwargs = fx.map_arg((step.args, step.kwargs), lambda one: computed(one, known))
            known[step] = step.target(*args, **kwargs)
        return known[step]

    entries = [0] * (high + depth + 1)
    for value in range(-depth, high + 1):
        with suppress(ArithmeticError, ValueError, TypeError):  # where the model raises too
            entries[value + depth] = int(computed(node, dict.fromkeys(sources, value)))
    if max(map(abs, entries)) >= 2**31:
        raise Inexact
    table = add_constant(module, "roundings", torch.tensor(entries, dtype=torch.int32))
    dtype = torch.bool if isinstance(_value(node), torch.SymBool) else torch.int64

    def look_up(rows: Tensor, value: Any) -> Tensor:
        row = torch.full((1,), value + depth, dtype=torch.int64)
        return aten._to_copy.default(rows.index_select(0, row).reshape(()), dtype=dtype)

    return splice(module, look_up, table, sources[0])
