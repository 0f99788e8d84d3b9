"""What keeps quantized and exported graphs from being pickled, and the way around each."""

import inspect
import pickle
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn

from d2trace.tracing.graphs import from_rows, to_rows
from d2trace.tracing.torch_private import (
    OpOverload,
    OpOverloadPacket,
    PyTreeCodeGen,
    PyTreeInfo,
    pytree,
)


class SavedGraph:
    """A graph as plain data. Its nodes' `meta` is left out: it holds fake tensors."""

    def __init__(self, graph: fx.Graph) -> None:
        self.rows = to_rows(graph)
        self.operators = {}
        for index, row in enumerate(self.rows):
            is_higher = getattr(row.target, "namespace", None) == "higher_order"
            if is_higher or isinstance(row.target, OpOverload | OpOverloadPacket):
                self.operators[index] = "higher_order." * is_higher + str(row.target)
                self.rows[index] = row._replace(target=None)
        self.trees = None
        if (info := getattr(graph._codegen, "pytree_info", None)) is not None:
            self.trees = info.orig_args, *map(pytree.treespec_dumps, (info.in_spec, info.out_spec))

    def restore(self) -> fx.Graph:
        rows = list(self.rows)
        for index, name in self.operators.items():
            if name.startswith("quantized_decomposed."):  # Importing this defines them.
                from d2trace.tracing.torch_private import decomposed_quantization  # noqa: F401
            if name.startswith("torchvision."):
                import torchvision  # noqa: F401
            rows[index] = rows[index]._replace(target=attrgetter(name)(torch.ops))
        graph = from_rows(rows)
        if self.trees is not None:
            names, *specs = self.trees
            info = PyTreeInfo(names, *map(pytree.treespec_loads, specs))
            graph.set_codegen(PyTreeCodeGen(info))
        return graph


class _ByValue:
    """A function that is pickled with its code."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __deepcopy__(self, memo: Any) -> "_ByValue":
        return self

    def __getstate__(self) -> bytes:
        import cloudpickle

        return cloudpickle.dumps(self.function)

    def __setstate__(self, state: bytes) -> None:
        self.function = pickle.loads(state)


def make_picklable(graph: fx.GraphModule) -> None:
    """Deal with the closures that torch's tools leave behind."""
    guards = graph._modules.get("_guards_fn")  # torch.export's check of the input's sizes.
    if guards is not None and inspect.isfunction(vars(guards).get("forward")):
        inside = inspect.getclosurevars(guards.forward).nonlocals  # of a wrapper for Dynamo
        vars(guards)["forward"] = _ByValue(inside.get("func", guards.forward))
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = vars(graph)[name]
        for key, hook in list(hooks.items()):
            is_closure = getattr(hook, "__name__", "") == "<lambda>"
            if is_closure and hook.__module__.startswith("torch.export"):  # For modules as inputs.
                del hooks[key]
    observed = graph.meta.get("_observed_graph_module_attrs")
    qconfigs: list[Any] = [vars(module).get("qconfig") for module in graph.modules()]
    qconfigs += getattr(observed, "node_name_to_qconfig", {}).values()
    qconfigs += getattr(observed, "equalization_node_name_to_qconfig", {}).values()
    for maker in (maker for qconfig in qconfigs for maker in qconfig or ()):
        # It only picks the device of new observers, and `prepare` has made those.
        getattr(maker, "callable_args", {}).pop("factory_kwargs", None)


def finish_quantized_layers(root: nn.Module) -> None:
    """Quantized convolutions come out of a pickle without the tables that every module has."""
    for child in root._modules.values():
        if child is not None:
            vars(child).update({**vars(nn.Module()), **vars(child)})
            finish_quantized_layers(child)
