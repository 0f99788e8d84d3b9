"""Put a transformed graph back in a model."""

from typing import Any

from torch import fx, nn

from d2trace.errors import InputError, TraceError
from d2trace.symbolic.modes import ModeDifference
from d2trace.symbolic.part import TracedPart
from d2trace.symbolic.swap import check_replaceable, find_part, put_part, trace_part
from d2trace.symbolic.swapped import SwappedPart, check_edited, is_edited, restore, unswapped
from d2trace.symbolic.transformed import Interface, TransformedPart


def replace_part(model: nn.Module, path: str, graph: fx.GraphModule) -> fx.GraphModule:
    """Put `graph` at `path` in `model`, with the interface of the module that is there.

    `graph` comes from an FX tool, such as `fuse`, `prepare_qat_fx`, `convert_fx` or PT2E, or is an
    edited part. It gains that module's attributes and methods, takes its mode, and is returned.
    """
    if not isinstance(graph, fx.GraphModule):
        raise InputError(
            f"replace_part takes a torch.fx.GraphModule, not a {type(graph).__name__}\n"
            "  Of an ExportedProgram, pass `.module()`. Assign any other module directly."
        )
    old = find_part(model, path)
    check_replaceable(model, path)
    mode = old.training
    is_whole = isinstance(graph, TracedPart) and "forward" not in vars(graph._origin.module)
    if is_whole or isinstance(graph, SwappedPart):
        graph.recompile()
    else:
        if isinstance(graph, TracedPart):  # Of one method, such as a head's `layers`.
            graph = fx.GraphModule(graph, graph.graph)
        old = unswapped(old)
        interface, unused = _study(model, path, old)
        if graph is not old:
            _inherit(graph, source_of(old), unused)
        graph = TransformedPart.adopt(graph, interface)
    # Not `train` if the modes agree already: that would reset layers that were set apart.
    if graph.training != mode or vars(graph).get("_training_nodes"):
        graph.train(mode)
    put_part(model, path, graph)
    return graph


def settle_swapped(model: nn.Module) -> None:
    """For a private copy whose mode is final: plain modules, and plain graphs for edited ones."""
    for path, part in reversed(list(model.named_modules())):
        if not isinstance(part, SwappedPart):
            continue
        if not is_edited(part):
            restore(part)
        elif path:
            check_edited(part)
            graph = fx.GraphModule(part, part.graph)
            restore(part)
            replace_part(model, path, graph)


def source_of(part: nn.Module) -> Any:
    """The module that a part was traced from."""
    return unswapped(part._origin.module if isinstance(part, TracedPart) else part)


def _study(model: nn.Module, path: str, old: nn.Module) -> tuple[Interface, set[str]]:
    """The interface of `old`, and its tensors and layers that only its other methods use."""
    modes, graphs = ModeDifference(), None
    if isinstance(old, fx.GraphModule) and not isinstance(old, TracedPart):
        graphs = [old.graph]
    else:
        try:
            traced: Any = old if isinstance(old, TracedPart) else trace_part(model, path)
            both = {**traced._graphs, traced.training: traced.graph}
            graphs = list(both.values())
            if traced._graphs[True] is not traced._graphs[False]:
                modes = ModeDifference.between(both[True], both[False])
        except TraceError:  # torch.export takes modules that symbolic tracing does not.
            pass
    if graphs is None:
        unused = {name for name, child in old.named_children() if not child.state_dict()}
        unused |= set(old._buffers)
    else:
        nodes = [n for graph in graphs for n in graph.nodes if n.op in ("get_attr", "call_module")]
        unused = {*old._modules, *old._parameters, *old._buffers}
        unused -= {node.target.partition(".")[0] for node in nodes}
    if isinstance(old, TransformedPart):
        return old._interface, unused & old._lent
    source = source_of(old)
    cls = nn.Module if isinstance(source, fx.GraphModule) else type(source)
    return Interface(cls, modes, Interface.facts_of(source)), unused


def _inherit(graph: fx.GraphModule, old: nn.Module, unused: set[str]) -> None:
    for table in ("_modules", "_parameters", "_buffers"):
        lent = {name: value for name, value in vars(old)[table].items() if name in unused}
        vars(graph)[table].update({k: v for k, v in lent.items() if not hasattr(graph, k)})
    graph._non_persistent_buffers_set |= old._non_persistent_buffers_set & unused
    if isinstance(old, TransformedPart):
        names = old._lent
    else:
        names = {name for name, value in vars(old).items() if not _holds_layers(value)}
        names -= {*vars(nn.Module()), "forward", "train", "eval"}
    kept = {name for name in names & set(vars(old)) if not hasattr(graph, name)}
    vars(graph).update({name: vars(old)[name] for name in kept})
    vars(graph)["_lent"] = names | unused
    if "_in_spec" not in vars(graph):  # torch.export records hooks in its graph; FX does not.
        for name, hooks in vars(old).items():
            if name.startswith("_forward_") and "hooks" in name and not vars(graph).get(name):
                vars(graph)[name] = hooks.copy()


def _holds_layers(value: Any) -> bool:
    """Such as FPN's list of its convolutions, which would keep their old weights alive."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_layers, value))
    return isinstance(value, nn.Module)
