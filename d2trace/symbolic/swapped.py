"""A module that has become a GraphModule where it stands. Pickles name this file.

It is the same object, with the same layers, and its class is a subclass of its own. So whatever
held for the module holds for the part. A graph that nobody edited only repeats the module's own
forward, and so that forward takes over when the module is no longer what was traced.
"""

import copy
import functools
from dataclasses import dataclass, replace
from typing import Any

from torch import fx, nn

from d2trace.errors import InputError, TraceError
from d2trace.symbolic.part import refuse_mode
from d2trace.symbolic.trace import Traced, code_of
from d2trace.symbolic.watch import Reads, Watch, has_global_hooks, own_class
from d2trace.tracing.graphs import empty_module, from_rows, to_rows
from d2trace.tracing.nodes import OtherArguments, find_proxy
from d2trace.tracing.probes import is_compiling
from d2trace.tracing.state import CONSTANT_PREFIX
from d2trace.tracing.tracer import StrictTracer

_OF_GRAPHS = frozenset(vars(empty_module())) - frozenset(vars(nn.Module()))


@dataclass
class _Swap:
    graphs: dict[bool, Any]
    as_traced: dict[bool, Any]  # For each mode whose graph began unedited: its `_content`.
    modes: dict[bool, dict[str, bool]]
    reads: Reads
    faster: Any = None  # An `Optimized`, if asked for.
    watch: Any = None
    # In a copy: how the module that it was made of differed from what was traced.
    was_same: bool = True
    had_missed: str | None = None


class SwappedPart(fx.GraphModule):
    """If forward differs between training and evaluation, `graph` is the present mode's."""

    _swap: _Swap
    _run_graph: Any
    _is_edited: bool
    graph: fx.Graph

    @staticmethod
    def check_names(module: nn.Module) -> None:
        for name in (
            *_OF_GRAPHS,
            "graph",
            "code",
            "recompile",
            "_swap",
            "_run_graph",
            "_is_edited",
        ):
            if hasattr(module, name):
                raise TraceError(
                    f"{type(module).__name__} has an attribute `{name}`, and so has a GraphModule\n"
                    "  Rename it, or leave this part out of paths=[...]"
                )

    @staticmethod
    def become(module: Any, traced: Traced, reads: Reads) -> None:
        contents = {mode: _content(graph) for mode, graph in traced.graphs.items()}
        module.__class__ = _class_for(type(module))
        vars(module).update({k: v for k, v in traced.constants.items() if "." not in k})
        _start(module, _Swap(traced.graphs, contents, traced.modes, reads))

    def recompile(self) -> Any:
        code = super().recompile()
        cls: Any = type(self)
        cls._run_graph, cls.forward = cls.forward, cls._graph_or_own
        cls._is_edited = _content(self.graph) != self._swap.as_traced.get(self.training)
        del cls.__call__  # FX's own would cut tracebacks short.
        return code

    def __setattr__(self, name: str, value: Any) -> None:
        previous, graphs = self.training, self._swap.graphs
        super().__setattr__(name, value)
        if previous != self.training and graphs[True] is not graphs[False]:
            graphs[previous] = self.graph  # The user may have assigned another.
            self.graph = graphs[self.training]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (own_class(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        swap = self._swap
        is_one = swap.graphs[True] is swap.graphs[False]
        other = self.graph if is_one else swap.graphs[not self.training]
        graphs = {self.training: self.graph, not self.training: other}
        rows = {mode: to_rows(graphs[mode]) for mode in ([self.training] if is_one else graphs)}
        unedited = [m for m, graph in graphs.items() if _content(graph) == swap.as_traced.get(m)]
        saved = replace(swap, graphs=rows, as_traced=dict.fromkeys(unedited), watch=None)
        saved.was_same = swap.was_same and swap.watch.is_same()
        saved.had_missed = swap.had_missed or swap.watch.missed()
        left_out = _OF_GRAPHS - {"meta"} | {"_compiled_call_impl"}
        return {**{k: v for k, v in vars(self).items() if k not in left_out}, "_swap": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        graphs = {mode: from_rows(rows) for mode, rows in state["_swap"].graphs.items()}
        graphs.setdefault(not self.training, graphs[self.training])
        contents = {mode: _content(graphs[mode]) for mode in state["_swap"].as_traced}
        _start(self, replace(state["_swap"], graphs=graphs, as_traced=contents))

    def __copy__(self) -> "SwappedPart":
        part = _blank(own_class(self))
        part.__setstate__(self.__getstate__())
        return part

    def __deepcopy__(self, memo: dict[int, Any]) -> "SwappedPart":
        part = memo[id(self)] = _blank(own_class(self))
        part.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return part

    def _replicate_for_data_parallel(self) -> Any:
        if is_edited(self):
            raise InputError(
                "DataParallel cannot copy an edited graph\n  Use DistributedDataParallel"
            )
        return unswapped(self)._replicate_for_data_parallel()

    def __prepare_scriptable__(self) -> nn.Module:
        return fx.GraphModule(self, self.graph) if is_edited(self) else unswapped(self)


# No methods, since the module's own class may have some of these names.
def _start(part: SwappedPart, swap: _Swap) -> None:
    blank = vars(empty_module())
    part.__dict__.update({name: vars(part).get(name, blank[name]) for name in _OF_GRAPHS})
    part.__dict__["_swap"] = swap
    part.graph = swap.graphs[part.training]
    swap.watch = Watch(part, swap.reads)


def _forward(part: SwappedPart, *args: Any, **kwargs: Any) -> Any:
    swap, proxy = part._swap, find_proxy((args, kwargs))
    if proxy is not None and not isinstance(proxy.tracer, StrictTracer):
        raise TraceError(
            "a swapped part keeps detectron2's own layers, which FX tools do not know\n"
            "  Give the tool d2trace.symbolic_trace(part), and its result to replace_part"
        )
    if is_edited(part):
        if proxy is None:
            check_edited(part)
        return part._run_graph(*args, **kwargs)
    if proxy is None and not has_global_hooks():
        try:
            if swap.faster is not None and part.training:
                return swap.faster(part, args, kwargs)
            # In a mode that it was not written for, the module fails in its own way.
            fits = refuse_mode.__name__ not in part.code and _in_other_mode(part) is None
            if fits and swap.was_same and swap.watch.is_same():
                return part._run_graph(*args, **kwargs)
        except OtherArguments:  # These checks come before all else in a graph.
            pass
    return own_class(part).forward(part, *args, **kwargs)


def is_edited(part: SwappedPart) -> bool:
    return part._is_edited


def check_edited(part: SwappedPart) -> None:
    """The module's own forward cannot take over from a graph that does something else."""
    swap = part._swap
    if missed := swap.had_missed or swap.watch.missed() or _in_other_mode(part):
        raise InputError(
            f"the graph of this {type(part).__name__} was edited, and cannot follow a later "
            f"change: {missed}\n"
            "  Call d2trace.restore_parts(model), make the change, then swap and edit again"
        )


def restore(part: Any) -> None:
    """Makes it the plain module again."""
    ours = [n for n in vars(part) if n in _OF_GRAPHS or n.startswith(CONSTANT_PREFIX)]
    object.__setattr__(part, "__class__", own_class(part))
    for name in (*ours, "_swap"):
        del vars(part)[name]


def unswapped(part: nn.Module) -> Any:
    """The plain module, as another object with the same layers and tensors."""
    if not isinstance(part, SwappedPart):
        return part
    view = object.__new__(type(part))
    view.__dict__.update(vars(part))
    restore(view)
    return view


def _content(graph: fx.Graph) -> Any:
    """The code alone would not tell a function from another of the same name."""
    return code_of(graph), [node.target for node in graph.nodes]


def _in_other_mode(part: SwappedPart) -> str | None:
    for path, flag in part._swap.modes[part.training].items():
        if part.get_submodule(path).training != flag:
            return f"`{path}` is in another mode"
    return None


def _class_for(cls: Any) -> type[SwappedPart]:
    """A new one for each part, as a GraphModule keeps its forward on its class."""

    @functools.wraps(cls.forward)
    def forward(self: SwappedPart, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():  # A compiler cannot follow the checks, and makes its own graph.
            return (type(self)._run_graph if self._is_edited else cls.forward)(
                self, *args, **kwargs
            )
        return _forward(self, *args, **kwargs)

    own = {"_own_class": cls, "_graph_or_own": forward, "forward": forward, "__module__": __name__}
    own["__new__"] = lambda _, *args, **kwargs: cls(
        *args, **kwargs
    )  # Such as a Sequential's slice.
    return type(cls.__name__, (SwappedPart, cls), own)


def _blank(cls: type) -> SwappedPart:
    return object.__new__(_class_for(cls))
