"""The modules that `load_module` and `trace` give. Pickles name them, so they must not move."""

import copy
from typing import Any, NoReturn

from torch import fx, nn

from d2trace.errors import InputError
from d2trace.manifest import Manifest
from d2trace.symbolic.pickling import SavedGraph

UNKNOWN_STAGES = "its stages are unknown, as an earlier d2trace exported it; export it again"


class Numbered(nn.Module):
    def __getitem__(self, index: int) -> nn.Module:
        """As in `res4[0]`."""
        if index < 0 or str(index) not in self._modules:
            raise IndexError(f"there is no stage {index}; there are: {', '.join(self._modules)}")
        return self._modules[str(index)]


class Inlined(Numbered):
    """Holds the stages inside a module whose own steps are in its caller's code."""

    def _refuse(self, *_args: Any, **_options: Any) -> NoReturn:
        raise InputError(
            "the graph never calls this module as a whole\n  Use a stage inside it or around it."
        )

    forward = register_forward_hook = register_forward_pre_hook = _refuse


class Stage(Numbered, fx.GraphModule):
    """A GraphModule whose copies and pickles keep its graph, hooks and attributes as they are.

    The outermost has the artifact's `manifest`, and in `record` its recorded results, if any.
    """

    manifest: Manifest
    record: bytes | None
    stages_unknown: bool

    def __reduce__(self) -> tuple[Any, ...]:
        blank = vars(fx.GraphModule(nn.Module(), fx.Graph())).keys() - vars(nn.Module()).keys()
        state = {name: value for name, value in vars(self).items() if name not in blank}
        return _with_graph, (SavedGraph(self.graph), type(self).__name__), state

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stage":
        make, arguments, state = self.__reduce__()
        twin = memo[id(self)] = make(*arguments)
        vars(twin).update(copy.deepcopy(state, memo))
        return twin

    def __copy__(self) -> "Stage":
        make, arguments, state = self.__reduce__()
        vars(twin := make(*arguments)).update(state)
        return twin

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if vars(self).get("stages_unknown") and not name.startswith("_"):
                raise AttributeError(f"the module has no {name!r}: {UNKNOWN_STAGES}") from None
            raise error from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "score_threshold" and isinstance(value, int | float):
            if name not in self._buffers or "score" not in self.manifest.thresholds:
                raise InputError(
                    "this module has no score threshold that can be set\n  Filter `scores` instead."
                )
            value = self._buffers[name].new_tensor(value)
        elif (
            isinstance(value, nn.Module) and "manifest" in vars(self) and name not in self._modules
        ):
            cause = UNKNOWN_STAGES if vars(self).get("stages_unknown") else "print it to see them"
            raise InputError(f"the module has no stage {name!r} to replace: {cause}")
        super().__setattr__(name, value)


def empty_stage(name: str) -> Stage:
    return Stage(nn.Module(), fx.Graph(), name).eval()


def _with_graph(saved: SavedGraph, name: str) -> Stage:
    (stage := empty_stage(name)).graph = saved.restore()
    return stage
