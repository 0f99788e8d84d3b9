"""Moves the stages of a flat graph into modules of their own. What it computes stays as it is."""

import keyword
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from d2trace.capture.graph.program import arguments_of
from d2trace.capture.module import operators
from d2trace.capture.module.boundaries import aten, crossing, is_tensor, lends_its_device
from d2trace.capture.module.stage import Inlined, Stage, empty_stage
from d2trace.manifest import Manifest
from d2trace.signature import THRESHOLD_NAME
from d2trace.tracing.torch_private import OpOverload

_CONTAINERS = {"list": list, "tuple": tuple}


def detector_module(
    flat: fx.GraphModule, stages: Sequence[dict[str, Any]], manifest: Manifest
) -> Stage:
    """`stages` are as `boundaries` gives them. They may come from a file that anyone wrote."""
    module = _nested(flat, stages, "Detector" if manifest.part is None else "Part")
    start = next(node for node in module.graph.nodes if node.op != "placeholder")
    for given, spec in zip(module.graph.find_nodes(op="placeholder"), manifest.inputs):
        facts = spec.name, getattr(torch, spec.dtype), spec.shape
        with module.graph.inserting_before(start):
            checked = module.graph.call_function(operators.checked, (given, *facts))
        given.replace_all_uses_with(checked, lambda user, checked=checked: user is not checked)
    module.recompile()
    module.manifest, module.record = manifest, None
    return module


def _nested(flat: fx.GraphModule, stages: Sequence[dict[str, Any]], kind: str) -> Stage:
    nodes = [node for node in flat.graph.nodes if node.op == "call_function"]
    places = {node.name: place for place, node in enumerate(nodes)}
    # After such an operator, an earlier size is no longer that of its tensor.
    eager = any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in nodes)
    waiting = sorted(
        (one for one in stages if not eager and {one["first"], one["last"]} <= places.keys()),
        key=lambda one: (places[one["first"]], -places[one["last"]], len(one["path"])),
    )
    builder = root = _Builder(flat, {"path": "", "kind": kind}, None, nodes)
    for node in flat.graph.find_nodes(op="placeholder"):
        root.keep(node, root.graph.placeholder(node.target))
    for node in nodes:
        while waiting and waiting[0]["first"] == node.name:
            inside = nodes[places[node.name] : places[(stage := waiting.pop(0))["last"]] + 1]
            if builder.can_hold(stage, inside):
                builder = _Builder(flat, stage, builder, inside)
        if eager or not _is_size(node):
            builder.copy(node)
        while builder.parent is not None and builder.stage["last"] == node.name:
            builder = builder.close(builder.parent)
    root.graph.output(fx.map_arg(flat.graph.output_node().args[0], root.value))
    return root.finish()


def _is_size(node: fx.Node) -> bool:
    """Such a number is worked out in each stage that needs it, and so need not be handed on."""
    is_arithmetic = getattr(node.target, "__module__", "") in ("_operator", "torch")
    is_arithmetic &= node.target is not operator.getitem and not isinstance(node.target, OpOverload)
    return node.op == "call_function" and (is_arithmetic or node.target is aten.sym_size.int)


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text) and text != "self"


def _leaves(tree: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[str | None, tuple[Any, ...]]]:
    """Each name, and the keys that lead to it."""
    if not isinstance(tree, dict):
        yield tree, keys
        return
    for items in tree.values():
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            yield from _leaves(item, (*keys, key))


def _filled(tree: Any, values: dict[str, fx.Node]) -> Any:
    if not isinstance(tree, dict):
        return values.get(tree)
    ((kind, items),) = tree.items()
    if kind == "dict":
        return {key: _filled(item, values) for key, item in items.items() if item is not None}
    return _CONTAINERS[kind](_filled(item, values) for item in items)


def _indexed(whole: fx.Node, keys: Sequence[Any]) -> fx.Node:
    for key in keys:
        whole = whole.graph.call_function(operator.getitem, (whole, key))
    return whole


class _Builder:
    """Of one stage. `inside` are its nodes in the flat graph, with those of the stages in it."""

    def __init__(
        self,
        flat: fx.GraphModule,
        stage: dict[str, Any],
        parent: "_Builder | None",
        inside: list[fx.Node],
    ) -> None:
        self.flat, self.stage, self.parent, self.inside = flat, stage, parent, set(inside)
        self.graph = fx.Graph()
        self.module = empty_stage(stage["kind"] if _is_name(stage["kind"]) else "Stage")
        self.children: dict[str, _Builder] = {}
        self.copies: dict[fx.Node, fx.Node] = {}
        self.sizes: dict[str, tuple[fx.Node, int]] = {}  # the latest tensor and axis with each
        self.inputs: dict[fx.Node, fx.Node] = {}  # with its placeholder
        self.results: dict[fx.Node, fx.Node] = {}  # with the node that the parent reads it by
        self.takes, self.gives = crossing(inside) if parent else ([], [])
        for node in self.takes:
            self._take(node)

    def can_hold(self, stage: dict[str, Any], inside: list[fx.Node]) -> bool:
        prefix = f"{self.stage['path']}.".lstrip(".")
        names = (path := stage["path"].removeprefix(prefix)).split(".")
        is_free = all(n.isdecimal() or _is_name(n) and not hasattr(self.module, n) for n in names)
        overlaps = any(f"{path}.".startswith(f"{one}.") for one in self.children)
        overlaps |= any(one.startswith(f"{path}.") for one in self.children)
        is_inside = stage["path"].startswith(prefix) and self.inside.issuperset(inside)
        return is_inside and is_free and not overlaps and names[0] not in Stage.__annotations__

    def keep(self, node: fx.Node, copy: fx.Node) -> fx.Node:
        self.copies[node] = copy
        for axis, size in enumerate(node.meta["val"].shape if is_tensor(node) else ()):
            self.sizes[str(size)] = copy, axis
        return copy

    def copy(self, node: fx.Node) -> fx.Node:
        def value(given: fx.Node) -> fx.Node:
            if lends_its_device(node, given) and self.takes:
                return self.copies[self.takes[0]]
            return self.value(given)

        target, args, kwargs = node.target, node.args, node.kwargs
        if target in operators.FOR_COMPILERS:
            target, args, kwargs = operators.FOR_COMPILERS[target], arguments_of(node).values(), {}
        args, kwargs = fx.map_arg((tuple(args), kwargs), value)
        return self.keep(node, self.graph.call_function(target, args, dict(kwargs)))

    def value(self, node: fx.Node) -> fx.Node:
        if node in self.copies:
            return self.copies[node]
        if node.op == "get_attr" and (node.target != THRESHOLD_NAME or self.parent is None):
            return self.keep(node, self.graph.get_attr(self._hold(node.target)))
        if (size := self._read_off(node)) is not None:
            return self.keep(node, size)
        if _is_size(node):
            return self.copy(node)
        maker = next((one for one in self.children.values() if node in one.inside), None)
        return self._take(node) if maker is None else maker.give(node, self)

    def _read_off(self, node: fx.Node) -> fx.Node | None:
        """A size from a tensor that has it, or a multiple of it, as an axis."""
        if is_tensor(node) or "val" not in node.meta:
            return None
        if (axis := self.sizes.get(str(node.meta["val"]))) is not None:
            return self.graph.call_function(aten.sym_size.int, axis)
        for user in node.users if self.parent else ():
            factors = [one for one in user.args if type(one) is int and one > 0]
            is_multiple = user.target is operator.mul and factors
            if is_multiple and (axis := self.sizes.get(str(user.meta.get("val")))) is not None:
                size = self.graph.call_function(aten.sym_size.int, axis)
                return self.graph.call_function(operator.floordiv, (size, factors[0]))
        return None

    def _hold(self, flat_name: str) -> str:
        """Takes a weight or a function into this module."""
        name, value = flat_name, getattr(self.flat, flat_name)
        for step in self.stage["path"].split("."):
            name = name.removeprefix(f"{step}_")
        while hasattr(self.module, name):
            name += "_"
        if not isinstance(value, Tensor):
            self.module.add_module(name, _nested(value, (), "Body"))
        elif value.is_floating_point() and name.endswith(("weight", "bias")):
            if not isinstance(value, nn.Parameter):  # stages that share it share one
                setattr(self.flat, flat_name, value := nn.Parameter(value, requires_grad=False))
            self.module.register_parameter(name, value)
        else:
            self.module.register_buffer(name, value)
        return name

    def _take(self, node: fx.Node) -> fx.Node:
        with self.graph.inserting_before():
            self.inputs[node] = self.graph.placeholder(node.name)
        return self.keep(node, self.inputs[node])

    def give(self, node: fx.Node, parent: "_Builder") -> fx.Node:
        self.value(node)
        with parent.graph.inserting_after(self.call):
            self.results[node] = parent.graph.call_function(operator.getitem, (self.call, None))
        return parent.keep(node, self.results[node])

    def close(self, parent: "_Builder") -> "_Builder":
        path = self.stage["path"].removeprefix(f"{parent.stage['path']}.")
        arguments = self._arrange_inputs({node.name: parent.value(node) for node in self.inputs})
        parent.children[path], holder = self, parent.module
        for name in path.split(".")[:-1]:
            if not hasattr(holder, name):
                holder.add_module(name, Inlined().eval())
            holder = getattr(holder, name)
        holder.add_module(path.rpartition(".")[2], self.module)
        self.call = parent.graph.call_module(path, tuple(arguments))
        for node in self.gives:
            self.give(node, parent)
        return parent

    def _arrange_inputs(self, outer: dict[str, fx.Node]) -> list[Any]:
        """As the model's module takes them, and then whatever else the graph needs there."""
        inner = {node.name: placeholder for node, placeholder in self.inputs.items()}
        trees = (self.stage["takes"] or {}).get("dict", {})
        trees = trees if all(map(_is_name, trees)) else {}
        start = next(node for node in self.graph.nodes if node.op != "placeholder")
        arguments, named = [], []
        with self.graph.inserting_before(start):
            for name, tree in trees.items():
                arguments.append(_filled(tree, outer))
                named.append(whole := self.graph.placeholder(name))
                for leaf, keys in _leaves(tree):
                    if (old := inner.pop(leaf or "", None)) is not None:
                        old.replace_all_uses_with(_indexed(whole, keys))
                        self.graph.erase_node(old)
        for placeholder in [*named, *inner.values()][::-1]:
            if placeholder is not (first := next(iter(self.graph.nodes))):
                first.prepend(placeholder)
        return [*arguments, *(outer[name] for name in inner)]

    def finish(self) -> Stage:
        if self.parent is not None:
            self._arrange_results()
        for child in self.children.values():
            child.finish()
        self.module.graph = self.graph
        return self.module

    def _arrange_results(self) -> None:
        """As the model's module gives them if they are all it gives, or else as a tuple."""
        values = {node.name: self.copies[node] for node in self.results}
        tree = self.stage["gives"]
        if not values or not values.keys() <= dict(_leaves(tree)).keys():
            tree = {"tuple": list(values)}
        self.graph.output(_filled(tree, values))
        places = dict(_leaves(tree))
        for node, reader in self.results.items():
            with reader.graph.inserting_before(reader):
                reader.replace_all_uses_with(_indexed(self.call, places[node.name]))
            reader.graph.erase_node(reader)
