"""From a module to a trainable GraphModule."""

import copy
import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.fx
from torch import nn
from torch.fx.node import map_arg

from d2trace.errors import InputError, TraceError
from d2trace.symbolic.part import TracedPart, refuse_mode
from d2trace.symbolic.tracer import Tracer, components
from d2trace.tracing import nodes
from d2trace.tracing.patcher import Patcher
from d2trace.tracing.state import CONSTANT_PREFIX, modes_restored
from d2trace.tracing.tracer import StrictTracer

Function = Callable[..., Any]


def symbolic_trace(
    module: nn.Module | Function,
    concrete_args: Mapping[str, Any] | None = None,
    *,
    leaf_modules: Iterable[type | str] = (),
    wrapped_functions: Iterable[Function] = (),
) -> torch.fx.GraphModule:
    """Trace a backbone, head or other module into a GraphModule that can take its place.

    The result shares the module's parameters and its mode, and has the same state dict.
    A module's method, such as `mask_head.layers`, is traced as if it were its forward.

    Args:
        concrete_args: arguments fixed by name. A list or dict of `torch.fx.PH` fixes only the
            length or the keys. The graph checks each of these when it is called.
        leaf_modules: classes, or paths of modules, that each become one node.
        wrapped_functions: module-level functions that each become one node.
    """
    root: Any = module
    if inspect.ismethod(module) and isinstance(module.__self__, nn.Module):
        root = copy.copy(module.__self__)
        vars(root)["forward"] = getattr(root, module.__name__)
    return _trace(root, _PartTracer(leaf_modules, wrapped_functions), concrete_args, None)


def feature_extractor(
    module: nn.Module,
    names: Iterable[str],
    concrete_args: Mapping[str, Any] | None = None,
    *,
    leaf_modules: Iterable[type | str] = (),
    wrapped_functions: Iterable[Function] = (),
) -> torch.fx.GraphModule:
    """Like `symbolic_trace`, but the result returns a dict of the named inner values.

    A name is a module's path (`path@1` for its second call), or the name of a graph node.
    """
    wanted = [names] if isinstance(names, str) else list(names)
    if not wanted:
        raise InputError("feature_extractor needs at least one name")
    return _trace(module, _PartTracer(leaf_modules, wrapped_functions), concrete_args, wanted)


class _PartTracer(Tracer):
    """Gives detectron2's convolution, norm and activation a node each, and takes notes."""

    def __init__(self, leaves: Iterable[type | str], wrapped: Iterable[Function]) -> None:
        super().__init__(leaves, wrapped)
        self.leaves: set[int] = set()
        self.convs: set[int] = set()
        self.settings: set[str] = set()

    def install(self, patcher: Patcher, root: nn.Module) -> None:
        super().install(patcher, root)
        self.results: dict[str, Any] = {}
        self.modes: dict[str, bool] = {}

        def note_read(module: nn.Module, name: str) -> Any:
            if module is root:
                self.settings.add(name)
            return object.__getattribute__(module, name)

        patcher.patch(type(root), "__getattribute__", note_read)  # patches.READS

    def record_module(
        self, module: nn.Module, path: str, forward: Function, args: Any, kwargs: Any
    ) -> Any:
        result = super().record_module(module, path, forward, args, kwargs)
        if StrictTracer.is_leaf_module(self, module, path):
            self.leaves.add(id(module))
        elif self.is_leaf_module(module, path):
            self.convs.add(id(module))
            result = components().after_conv(module, result)
        else:
            self.modes[path] = module.training
        calls = sum(name.partition("@")[0] == path for name in self.results)
        self.results[f"{path}@{calls}" if calls else path] = torch.fx.node.map_aggregate(
            result, lambda value: value.node if isinstance(value, torch.fx.Proxy) else value
        )
        return result


def _trace(
    module: nn.Module, tracer: _PartTracer, fixed: Mapping[str, Any] | None, names: list[str] | None
) -> TracedPart:
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, got {type(module).__name__}")
    if isinstance(module, TracedPart):
        raise InputError("this module is already traced; d2trace.restore_parts(model) undoes that")

    def finish(graph: torch.fx.Graph) -> None:
        if names is not None:
            _return_features(graph, tracer.results, names)

    graphs, constants, modes = trace_modes(module, tracer, fixed, finish)
    _check_leaves(module, tracer)
    return TracedPart.build(
        module, graphs, constants, tracer.leaves, tracer.convs, tracer.settings, modes
    )


class Traced(NamedTuple):
    """A graph for each mode, and the mode of each inner module that it depends on."""

    graphs: dict[bool, torch.fx.Graph]
    constants: dict[str, torch.Tensor]
    modes: dict[bool, dict[str, bool]]


def trace_modes(
    module: nn.Module,
    tracer: Any,
    fixed: Mapping[str, Any] | None,
    finish: Callable[[torch.fx.Graph], None] = lambda graph: None,
) -> Traced:
    """After each trace, the `modes` of `tracer` must hold those of the modules that it entered."""
    before = set(vars(module))
    graphs = {}
    modes: dict[bool, Any] = {}
    try:
        for mode in (module.training, not module.training):
            with modes_restored(module):
                module.train(mode)
                try:
                    graphs[mode] = trace_mode(module, tracer, dict(fixed or {}))
                except TraceError as error:
                    if not graphs or not _fails_in_eager_too(error):
                        raise
                    graphs[mode], modes[mode] = _refusing(graphs[not mode], mode, error), {}
                    continue
            modes[mode] = tracer.modes
            finish(graphs[mode])
        constants = _constants(module, graphs.values())
    except TraceError as error:
        if not _is_detector(module):
            raise
        raise TraceError(
            f"{type(module).__name__} is a whole detector, and symbolic tracing takes only its "
            "parts\n  d2trace.trace(model) gives one GraphModule of it, for inference.\n"
            "  d2trace.swap_parts(model) traces each of its parts, for training."
        ) from error
    finally:
        for name in set(vars(module)) - before:
            if name.startswith(CONSTANT_PREFIX):
                delattr(module, name)
    if code_of(graphs[True]) == code_of(graphs[False]):
        graphs[True] = graphs[False]
        # Only a module that was seen in both modes is known not to care.
        both = {path for path, flag in modes[True].items() if flag != modes[False].get(path)}
        modes = {m: {p: flag for p, flag in modes[m].items() if p not in both} for m in modes}
    return Traced(graphs, constants, modes)


def fixed_levels(module: nn.Module, levels: int) -> dict[str, Any]:
    """The `concrete_args` of a head that takes a list of so many feature maps."""
    first = next(iter(inspect.signature(module.forward).parameters), None)
    return {first: [torch.fx.PH] * levels} if levels and first else {}


def _fails_in_eager_too(error: TraceError) -> bool:
    """As far as one can tell: the error is neither the tracer's nor about a traced value."""
    cause = error.__cause__
    is_plain = isinstance(cause, AttributeError | LookupError | ValueError | AssertionError)
    is_tracers = isinstance(cause, torch.fx.proxy.TraceError) or "Proxy" in str(cause)
    return is_plain and not is_tracers


def _refusing(other: torch.fx.Graph, mode: bool, error: TraceError) -> torch.fx.Graph:
    """For a module that was written for one mode: a graph that fails in the other, as it does."""
    graph = torch.fx.Graph()
    for node in (node for node in other.nodes if node.op == "placeholder"):
        graph.node_copy(node)
    message = f"in {'training' if mode else 'evaluation'} mode, {error}"
    graph.output(graph.call_function(refuse_mode, (message,)))
    return graph


def _is_detector(module: nn.Module) -> bool:
    arguments = inspect.signature(module.forward).parameters
    return "batched_inputs" in arguments or {"backbone", "pixel_mean"} <= set(dir(module))


def code_of(graph: torch.fx.Graph) -> str:
    return graph.python_code("self").src


def trace_mode(module: nn.Module, tracer: Tracer, fixed: dict[str, Any]) -> torch.fx.Graph:
    """Trace once, and guard each optional argument whose absence would take another branch."""
    absent = {}
    for name, parameter in inspect.signature(module.forward).parameters.items():
        if parameter.default is None and name not in fixed:
            try:
                absent[name] = _steps(tracer.trace(module, {**fixed, name: None}))
            except TraceError:
                absent[name] = []
    graph = tracer.trace(module, fixed)
    steps = _steps(graph)
    inputs = {node.target: node for node in graph.nodes if node.op == "placeholder"}
    for name in absent:
        if absent[name] != steps:
            with graph.inserting_after(list(inputs.values())[-1]):
                graph.call_function(nodes.check_given, (inputs[name], name))
    return graph


def _steps(graph: torch.fx.Graph) -> list[str]:
    """What a graph does, in a form where an input fixed to None equals one left open."""
    steps = [node for node in graph.nodes if node.target is not nodes.check_equal]
    optional = {node for node in steps if node.op == "placeholder" and node.args == (None,)}
    index = {node: None if node in optional else f"%{i}" for i, node in enumerate(steps)}
    return [
        repr((node.op, node.target, map_arg((node.args, node.kwargs), index.get)))
        for node in steps
        if node.op != "get_attr" or not node.target.startswith(CONSTANT_PREFIX)
    ]


def _constants(module: nn.Module, graphs: Iterable[torch.fx.Graph]) -> dict[str, torch.Tensor]:
    """The tensors that graphs read and that are neither parameters nor buffers."""
    found = {}
    for node in (node for graph in graphs for node in graph.nodes if node.op == "get_attr"):
        owner, _, name = node.target.rpartition(".")
        attributes = vars(module.get_submodule(owner))
        if name in attributes:
            found[node.target] = attributes[name]
    return found


def _check_leaves(module: nn.Module, tracer: _PartTracer) -> None:
    """A leaf keeps its own children, so a convolution among them cannot also be taken apart."""
    for path, leaf in module.named_modules():
        if id(leaf) in tracer.leaves and tracer.convs & set(map(id, leaf.modules())):
            raise TraceError(
                f"{path} is a leaf, yet one of its convolutions is also called from outside it\n"
                "  Add that convolution to leaf_modules"
            )


def _return_features(graph: torch.fx.Graph, results: dict[str, Any], names: list[str]) -> None:
    *body, output = graph.nodes
    values = {**{node.name: node for node in body}, **results}
    for name in names:
        if name not in values:
            close = difflib.get_close_matches(name, values, n=8, cutoff=0)
            raise InputError(
                f"no module or node {name!r} runs in both training and evaluation\n"
                f"  Nearest names: {', '.join(close)}\n"
                "  print(d2trace.symbolic_trace(module).graph) lists every node"
            )

    def snapshot(node: torch.fx.Node) -> torch.fx.Node:
        # An in-place ReLU further on would otherwise change the value after it was picked.
        anchor = next((n for n in body[body.index(node) + 1 :] if n.op != "placeholder"), output)
        with graph.inserting_before(anchor):
            return graph.call_function(nodes.snapshot, (node,))

    output.args = ({name: map_arg(values[name], snapshot) for name in names},)
    picked = [node for node in graph.nodes if node.target is nodes.snapshot]
    # What follows the last feature, such as a loss, cannot affect any of them.
    last = picked[-1] if picked else output.prev
    while output.prev is not last:
        graph.erase_node(output.prev)
