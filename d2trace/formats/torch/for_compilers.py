"""Adds to a `.pt2` file what makes AOTInductor compile it rightly; `remove` takes that out again.

`capture.module.operators` names the two faults. A file may hold only stock operators, so a trial
convolution shows whether results are misread. If so, each is read with the strides that it really
has. Otherwise the view has its own strides, and the graph computes just what it did.
"""

import operator
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.editing import CONVOLUTIONS, aten
from d2trace.capture.graph.program import fake_mode_of, portable_meta
from d2trace.settings import ExportSettings
from d2trace.tracing.torch_private import ValueRanges

_ADDED = "for_compilers"  # starts the name of each node
_IN_ITS_PLACE = f"{_ADDED}_as"  # of one that stands for the first node that it reads


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    mode, changed = fake_mode_of(module), False
    for function in module.modules():
        editor = _Editor(function.graph, mode, module.meta["ranges"])
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
            for node in list(function.graph.nodes):
                if node.target in CONVOLUTIONS and _value(node).ndim == 4:
                    if not all(isinstance(size, int) for size in _value(node).shape):
                        editor.correct_convolution(node)
                elif node.target is torch.ops.torchvision.nms.default:
                    editor.correct_nms(node)
        changed |= bool(editor.count)
        function.recompile()
    return changed


def remove(module: torch.nn.Module) -> None:
    for function in (one for one in module.modules() if isinstance(one, fx.GraphModule)):
        if added := [node for node in function.graph.nodes if node.name.startswith(_ADDED)]:
            for node in reversed(added):
                if node.name.startswith(_IN_ITS_PLACE):
                    source = node.all_input_nodes[0]
                    if node.target is aten.masked_select.default:
                        source.meta["val"] = node.meta["val"]
                    node.replace_all_uses_with(source)
                for check in list(node.users):
                    function.graph.erase_node(check)
                function.graph.erase_node(node)
            function.recompile()


class _Editor:
    """Each node is given its value, as torch's own rules would ask for those of the sizes."""

    def __init__(self, graph: fx.Graph, mode: Any, ranges: dict[Any, Any]) -> None:
        self.graph, self.sizes, self.ranges, self.count = graph, mode.shape_env, ranges, 0
        self.known: dict[str, fx.Node] = {}  # sizes, by their expression
        self.trial: fx.Node | None = None

    def add(self, target: Any, *args: Any, gives: Any, name: str = _ADDED, **kwargs: Any) -> Any:
        self.count += 1
        node = self.graph.create_node("call_function", target, args, kwargs, f"{name}_{self.count}")
        node.meta = portable_meta(node, {"val": gives})
        return node

    def symbol(self, least: int, most: int) -> Any:
        self.ranges[(number := self.sizes.create_unbacked_symint()).node.expr] = ValueRanges(
            least, most
        )
        return number

    def size(self, tensor: fx.Node, axis: int) -> Any:
        return self._number(tensor.meta["val"].shape[axis], aten.sym_size.int, tensor, axis)

    def times(self, one: Any, other: Any) -> Any:
        return self._number(_value(one) * _value(other), operator.mul, one, other)

    def _number(self, value: Any, target: Any, *args: Any) -> Any:
        if not isinstance(value, int) and str(value) not in self.known:
            self.known[str(value)] = self.add(target, *args, gives=value)
        return self.known.get(str(value), value)

    def _read(self, tensor: fx.Node, least: int, most: int) -> fx.Node:
        number = self.add(aten.item.default, tensor, gives=self.symbol(least, most))
        for test, bound in ((operator.ge, least), (operator.le, most)):
            holds = self.add(test, number, bound, gives=test(_value(number), bound))
            self.add(aten._assert_scalar.default, holds, "the trial convolution failed", gives=None)
        return number

    def _run_trial(self, given: fx.Node) -> fx.Node:
        """1 if the compiler misreads results, or else 0. The batch is a 1 that it does not know."""
        empty, long = _value(given).new_empty, {"dtype": torch.int64}
        one = self.add(aten.new_ones.default, given, [], gives=empty((), **long), **long)
        one = self._read(one, 1, 2)
        shape, like = [one, 2, 1, 2], empty(_value(one), 2, 1, 2)
        steps = self.add(aten.new_ones.default, given, shape, gives=like)
        steps = self.add(aten.cumsum.default, steps, 3, gives=like)
        weight = self.add(aten.new_ones.default, given, [2, 2, 1, 1], gives=empty(2, 2, 1, 1))
        sums = self.add(aten.conv2d.default, steps, weight, gives=like)
        # Rightly read, the sums of the two columns are 4 and 8. Misread, they are equal.
        sums = self.add(aten.sum.dim_IntList, sums, [0, 1, 2], gives=empty(2))
        sums = [self.add(aten.select.int, sums, 0, n, gives=empty(())) for n in (0, 1)]
        same = self.add(aten.eq.Tensor, *sums, gives=empty((), dtype=torch.bool))
        same = self.add(aten.to.dtype, same, torch.int64, gives=empty((), **long))
        return self._read(same, 0, 1)

    def correct_convolution(self, node: fx.Node) -> None:
        """By a view. A compiler would do a copy back into the result in place, and spoil it."""
        value, users = _value(node), list(node.users)

        def work_out(operation: Any, one: Any, other: Any) -> fx.Node:
            return self.add(operation, one, other, gives=operation(_value(one), _value(other)))

        with self.graph.inserting_before(node):
            misread = self.trial = self.trial or self._run_trial(node.args[0])
        with self.graph.inserting_before(node.next):
            _, channels, _, width = shape = [self.size(node, axis) for axis in range(4)]
            strides = [
                self.add(aten.sym_stride.int, node, n, gives=value.stride(n)) for n in range(4)
            ]
            for axis, real in ((1, 1), (2, self.times(width, channels)), (3, channels)):
                error = work_out(operator.mul, misread, work_out(operator.sub, real, strides[axis]))
                strides[axis] = work_out(operator.add, strides[axis], error)
            as_it = {"gives": value, "name": _IN_ITS_PLACE}
            view = self.add(aten.as_strided.default, node, shape, strides, **as_it)
            result = self.add(aten.contiguous.default, view, **as_it, **node.meta.get("layout", {}))
        for user in users:
            user.replace_input_with(node, result)

    def correct_nms(self, node: fx.Node) -> None:
        """Two empty boxes overlap nothing, so at least two are kept."""
        value, users = _value(node), list(node.users)
        with self.graph.inserting_before(node):
            count = self.size(node.args[0], 0)
            for place, given in enumerate(node.args[:2]):
                empty, rest = _value(given).new_empty, _value(given).shape[1:]
                zeros = self.add(aten.new_zeros.default, given, [2, *rest], gives=empty(2, *rest))
                like = empty(_value(count) + 2, *rest)
                padded = self.add(aten.cat.default, [given, zeros], gives=like, name=_IN_ITS_PLACE)
                node.update_arg(place, padded)
        with self.graph.inserting_before(node.next):
            like = value.new_empty(self.symbol(2, 2**31 - 1))
            real = self.add(
                aten.lt.Scalar, node, count, gives=like.new_empty(like.shape, dtype=torch.bool)
            )
            kept = self.add(aten.masked_select.default, node, real, gives=None, name=_IN_ITS_PLACE)
        kept.meta, node.meta = portable_meta(kept, node.meta), portable_meta(node, {"val": like})
        for user in users:
            user.replace_input_with(node, kept)


def _value(given: Any) -> Any:
    return given.meta["val"] if isinstance(given, fx.Node) else given
