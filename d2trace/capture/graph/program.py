"""Between torch.export's programs and plain GraphModules, without tracing again.

A second trace would double the time an export takes. The graphs here hold their weights as
buffers, return a dict, and keep each node's symbolic value in `meta["val"]`.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from d2trace.tracing.torch_private import (
    OpOverload,
    TrainingIRVerifier,
    enable_python_dispatcher,
    free_symbols,
    is_alias_of,
    pytree,
)

_KEPT_META = ("val", "unbacked_bindings")


def to_graph_module(program: ExportedProgram) -> fx.GraphModule:
    graph, stored = program.graph, {**program.state_dict, **program.constants}
    root = nn.Module()
    for name, child in program.graph_module.named_children():
        root.add_module(name, child)
    placeholders = graph.find_nodes(op="placeholder")
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node, spec in zip(list(placeholders), program.graph_signature.input_specs):
        if spec.kind == InputKind.USER_INPUT:
            continue
        if node.users:
            name = spec.target.removeprefix("model.").replace(".", "_")
            while hasattr(root, name):
                name += "_"
            root.register_buffer(name, stored[spec.target].detach())
            with graph.inserting_before(start):
                constant = graph.create_node("get_attr", name)
            constant.meta = node.meta
            if spec.kind == InputKind.PARAMETER:
                constant.meta["weight"] = spec.target.removeprefix("model.")
            node.replace_all_uses_with(constant)
        graph.erase_node(node)
    output = graph.output_node()
    output.args = (pytree.tree_unflatten(output.args[0], program.call_spec.out_spec),)
    graph._tracer_cls = None  # unpickling builds this class, and torch.export's needs arguments
    module = fx.GraphModule(root, graph, "Detector")
    module.meta.update(ranges=program.range_constraints, examples=program.example_inputs)
    return module


def to_program(module: fx.GraphModule, as_inputs: tuple[str, ...] = ()) -> ExportedProgram:
    """The buffers named in `as_inputs` become further inputs, after the graph's own."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    specs, state = [], {}
    buffers = dict(module.named_buffers(remove_duplicate=False))
    constants = [n for n in module.graph.find_nodes(op="get_attr") if n.target in buffers]
    lifted = [node for node in constants if node.target in as_inputs]
    inputs = [*module.graph.find_nodes(op="placeholder"), *lifted]
    for node in [*(node for node in constants if node not in lifted), *inputs]:
        is_input = node in inputs
        new = copies[node] = graph.placeholder(node.target if is_input else f"b_{node.name}")
        new.target = new.name
        new.meta["val"] = node.meta["val"]
        if is_input:
            specs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(new.name), None))
        else:
            specs.append(InputSpec(InputKind.BUFFER, TensorArgument(new.name), node.target, True))
            state[node.target] = buffers[node.target]
    for node in module.graph.nodes:
        if node not in copies and node.op != "output":
            new = copies[node] = graph.node_copy(node, copies.__getitem__)
            new.meta = portable_meta(node, node.meta)
    named = {name: copies[node] for name, node in module.graph.output_node().args[0].items()}
    results, out_spec = pytree.tree_flatten(named)
    graph.output(tuple(results)).meta["val"] = tuple(node.meta["val"] for node in results)

    # Expanded from one element, so that no blank image is stored in the file.
    blanks = (given.new_zeros(()).expand(given.shape) for given in module.meta["examples"][0])
    examples = (*blanks, *(buffers[node.target] for node in lifted))
    call = ModuleCallSignature([], [], pytree.tree_flatten((examples, {}))[1], out_spec)
    call.forward_arg_names = [copies[node].name for node in inputs]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in results]
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=ExportGraphSignature(specs, outputs),
        state_dict=state,
        range_constraints=copy.copy(module.meta["ranges"]),
        module_call_graph=[ModuleCallEntry("", call)],
        example_inputs=(examples, {}),
        constants={},
        verifiers=[TrainingIRVerifier],  # the dialect that keeps in-place operators
    )


def portable_meta(node: fx.Node, meta: dict[str, Any]) -> dict[str, Any]:
    """What `node` keeps of `meta`. Source lines would put this machine's paths into the file."""
    kept = {key: meta[key] for key in _KEPT_META if key in meta}
    if node.op == "call_function":
        kept.update(nn_module_stack={}, torch_fn=(node.name, "d2trace"))
    return kept


def fake_mode_of(module: fx.GraphModule) -> Any:
    return module.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode


def symbolic_result(module: fx.GraphModule, node: fx.Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda given: given.meta["val"])
    with fake_mode_of(module), enable_python_dispatcher():
        return node.target(*args, **kwargs)


def writes_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def returns_view(node: fx.Node) -> bool:
    """Whether the result may share memory with the first argument."""
    if not isinstance(node.target, OpOverload):
        return getattr(node.target, "__name__", "") == "getitem"
    return any(result.alias_info is not None for result in node.target._schema.returns)


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory `node` does share, by the strides that the tracer saw."""
    if "viewed" not in node.meta:  # kept, as copies of the node get other values
        source = node.args[0] if returns_view(node) else None
        values = [getattr(one, "meta", {}).get("val") for one in (node, source)]
        if all(isinstance(value, torch.Tensor) for value in values):
            node.meta["viewed"] = writes_in_place(node) or is_alias_of(*values)
        else:  # one of several results, or all of them
            is_part = isinstance(values[1], (list, tuple))
            node.meta["viewed"] = source is not None and (not is_part or bool(viewed(source)))
    return node.args[0] if node.meta["viewed"] else None


def owner_of(node: fx.Node) -> fx.Node:
    while (source := viewed(node)) is not None:
        node = source
    return node


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An operator call's arguments by name, defaults included."""
    given = dict(node.kwargs)
    for position, argument in enumerate(node.target._schema.arguments):
        if position < len(node.args):
            given[argument.name] = node.args[position]
        given.setdefault(argument.name, argument.default_value)
    return given


def symbols_in(nodes: Iterable[fx.Node]) -> set[Any]:
    values = [node.meta.get("val") for node in nodes]
    kinds = (torch.Tensor, torch.SymInt, torch.SymBool)
    return {symbol for one in values if isinstance(one, kinds) for symbol in free_symbols(one)}
