"""Refuses a model whose results depend on its earlier calls. A graph remembers nothing.

Caches and logs are fine. State that changes even when the same image comes again (a counter, a
history) may matter only much later, so its uses are read in the source. All other state has shown
its effect once the model has seen one image, then another, then the first again.
"""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from d2trace.capture.own_code.discovery import Activity, watching
from d2trace.capture.own_code.ownership import is_own_class
from d2trace.capture.own_code.uses import deciding_use, first_mention
from d2trace.errors import TraceError
from d2trace.models.further_inputs import MissingInput
from d2trace.tracing.source import shown
from d2trace.tracing.state import random_state_kept

_DEEPEST = 6
_BOOKKEEPING = ("_modules", "_buffers", "_parameters", "_graph", "_graphs", "_origin", "meta")
Space = Callable[[], Mapping[str, Any]]  # gives the present values of some names
State = dict[tuple[str, str], Any]  # by owner and name


def check_forgetful(
    model: nn.Module, functions: list[FunctionType], call: Callable[[int], Any]
) -> Activity:
    """`call(seed)` runs `model`, a private copy. Gives what its own code did.

    Seed 1 is for an input of another size than seed 0, and seed 2 for another of the same size.
    """
    spaces = dict(_namespaces(model, functions))
    start, weights = _snapshot(spaces), [(one, one.data) for one in model.parameters()]

    def add_globals(frame: FrameType) -> None:
        if (label := frame.f_globals["__name__"]) not in spaces:
            spaces[label] = frame.f_globals.copy
            start.update(_snapshot({label: spaces[label]}))

    def run(seed: int) -> tuple[Any, State]:
        for weight, first in weights:  # `settle_weights` judges a change to one, rounding aside
            weight.data = first.clone()
        with random_state_kept(), torch.no_grad():
            return _value(call(seed), into_all=True), _snapshot(spaces)

    with watching(functions, add_globals) as activity:
        try:
            first, once = run(0)
            if not _changed(start, once):
                return activity
            second, twice = run(0)
            other = run(1)[1]
            third, again = run(0)
            activity.varying = {name for _, name in _changed(again, run(2)[1])}
        except MissingInput:
            raise
        except Exception:  # verification reports a model that fails to run
            return activity

    growing = _changed(once, twice)
    names = {name for _, name in growing}
    for owner, name in growing:
        if use := deciding_use(name, names, activity.functions):
            refuse_state(f"{owner}.{name}", use)
    if first != second or first != third:
        suspects = [*_changed(start, once), *_changed(twice, other)]
        uses = {key: deciding_use(key[1], set(), activity.functions) for key in suspects}
        owner, name = next((key for key in suspects if uses[key]), suspects[0])
        where = uses[owner, name] or first_mention(name, activity.functions)
        refuse_state(f"{owner}.{name}", where)
    return activity


def refuse_state(name: str, where: tuple[str, int] | None) -> NoReturn:
    lines = [
        f"cannot trace the model: its forward changes `{name}` and later reads it, and a "
        "graph would keep today's value for good",
        *([shown(*where)] if where else []),
        "  Make inference independent of earlier calls, or keep that state in the calling code.",
    ]
    raise TraceError("\n".join(lines))


def _namespaces(model: nn.Module, functions: list[FunctionType]) -> Iterator[tuple[str, Space]]:
    for path, module in model.named_modules(prefix="model"):
        yield path, partial(_attributes, module)
        for cls in filter(is_own_class, type(module).__mro__):
            yield cls.__qualname__, partial(vars, cls)
    for function in functions:
        yield function.__qualname__, partial(_enclosed, function)


def _attributes(module: nn.Module) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return {**plain, **module._buffers, **module._parameters}


def _enclosed(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _snapshot(spaces: Mapping[str, Space]) -> State:
    return {
        (owner, name): _value(value)
        for owner, space in list(spaces.items())
        for name, value in list(space().items())
        if not name.startswith("__")
    }


def _changed(before: State, after: State) -> list[tuple[str, str]]:
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def _value(value: Any, depth: int = 0, into_all: bool = False) -> Any:
    """Something that is equal for equal content. Libraries' objects are not looked into."""

    def inner(item: Any) -> Any:
        return _value(item, depth + 1, into_all)

    if isinstance(value, nn.Parameter):
        return nn.Parameter
    if isinstance(value, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # a type that NumPy lacks
            value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray):
        return value.shape, hashlib.sha1(value.tobytes()).digest()
    if isinstance(value, (bool, int, float, str, bytes, np.generic, itertools.count, type(None))):
        return repr(value)
    if depth >= _DEEPEST or isinstance(value, (nn.Module, type, ModuleType, FunctionType)):
        return None
    if isinstance(value, dict):
        return [(inner(key), inner(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, deque, set)):
        return [inner(item) for item in value]
    if hasattr(value, "__dict__") and (into_all or _holds_state(type(value))):
        return inner(vars(value))
    return type(value)


def _holds_state(cls: type) -> bool:
    return is_own_class(cls) or cls.__module__.startswith(("detectron2.structures", "types"))
