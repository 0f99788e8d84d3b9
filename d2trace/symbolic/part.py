"""A GraphModule that can take the place of the module it was traced from."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.fx
from torch import nn

from d2trace.errors import InputError, TraceError
from d2trace.symbolic.mirror import mirror
from d2trace.tracing.graphs import empty_graph, empty_module, from_rows, to_rows


@dataclass
class Origin:
    """What a part knows of its source. Not a submodule, so it adds nothing to the state dict."""

    module: nn.Module
    pairs: list[tuple[nn.Module, nn.Module]]
    settings: Collection[str]  # The module's attributes that the trace read.
    # By mode of the part: the mode of each inner module whose forward is in that graph.
    inner_modes: dict[bool, list[tuple[str, nn.Module, bool]]]


class TracedPart(torch.fx.GraphModule):
    """Shares its tensors with the original, and asks it for whatever a graph does not have.

    If forward differs between training and evaluation, `graph` is the one for the present mode.
    """

    graph: torch.fx.Graph

    @classmethod
    def build(
        cls,
        original: nn.Module,
        graphs: dict[bool, torch.fx.Graph],
        constants: dict[str, torch.Tensor],
        leaves: Collection[int],
        convs: Collection[int],
        settings: Collection[str],
        modes: dict[bool, dict[str, bool]],
    ) -> "TracedPart":
        part = _blank(type(original).__name__)
        pairs = mirror(original, part, leaves, convs)
        for name, hooks in vars(original).items():
            if name.startswith(("_forward_", "_backward_", "_is_full_backward")):
                part.__dict__[name] = copy.copy(hooks)
        for path, tensor in constants.items():
            owner, _, name = path.rpartition(".")
            vars(part.get_submodule(owner))[name] = tensor
        inner = {
            mode: [(path, part.get_submodule(path), flag) for path, flag in flags.items()]
            for mode, flags in modes.items()
        }
        part.__dict__.update(_origin=Origin(original, pairs, settings, inner), _graphs=graphs)
        part.graph = graphs[part.training]
        return part

    def train(self, mode: bool = True) -> "TracedPart":
        super().train(mode)
        # The original may override `train`, to keep some layers in evaluation mode.
        self._origin.module.train(mode)
        for source, twin in self._origin.pairs:
            if "train" not in vars(twin):
                vars(twin)["training"] = source.training
        return self

    def _switch(self, previous: bool) -> None:
        graphs = self._graphs
        if graphs[True] is not graphs[False] and previous != self.training:
            graphs[previous] = self.graph  # The user may have assigned another.
            self.graph = graphs[self.training]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for path, module, flag in self._origin.inner_modes.get(self.training, ()):
            if module.training != flag:
                raise InputError(
                    f"{path} is in another mode than it was traced in, and this graph depends on "
                    f"modes\n  Trace with leaf_modules=[{path!r}] to set its mode apart"
                )
        return super().__call__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_origin" not in vars(self):
                raise
            return getattr(self._origin.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        origin = vars(self).get("_origin")
        if origin and name == "training":
            previous = self.training
            super().__setattr__(name, value)
            self._switch(previous)
        elif origin and not name.startswith("_") and name in vars(origin.module):
            if name in origin.settings:
                raise InputError(
                    f"`{name}` is a constant in this traced part's graph\n"
                    "  Call d2trace.restore_parts(model), set it, and swap again"
                )
            setattr(origin.module, name, value)  # Such as the threshold that `inference` reads.
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__name__,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        generated = set(vars(empty_module())) - set(vars(nn.Module()))
        state = {k: v for k, v in vars(self).items() if k not in generated or k == "meta"}
        same = self._graphs[True] is self._graphs[False]
        other = None if same else to_rows(self._graphs[not self.training])
        return {**state, "_graphs": (to_rows(self.graph), other)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        now, other = state["_graphs"]
        graph = from_rows(now)
        self._graphs = {self.training: graph, not self.training: graph}
        if other is not None:
            self._graphs[not self.training] = from_rows(other)
        self.graph = graph

    def __copy__(self) -> "TracedPart":
        part = _blank(type(self).__name__)
        part.__setstate__(self.__getstate__())
        return part

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedPart":
        part = memo[id(self)] = _blank(type(self).__name__)
        part.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return part


def refuse_mode(message: str) -> None:
    """All that a part's graph does in a mode in which its module fails."""
    raise TraceError(message)


def _blank(name: str) -> TracedPart:
    return TracedPart(nn.Module(), empty_graph(), name)
