"""The lists, dicts and objects that a side of a branch changes, so that the other starts afresh."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from d2trace.tracing.source import is_library

Changes = dict[int, Any]  # by a container's id: what it held when the side ended


def has_own_attributes(value: Any) -> bool:
    """Whether `value` is an object of the model's, which consists of its `vars`."""
    if isinstance(value, (type, ModuleType, FunctionType, Tensor)):
        return False
    is_ours = isinstance(value, (nn.Module, SimpleNamespace))
    return (is_ours or not is_library(type(value).__module__)) and hasattr(value, "__dict__")


class Heap:
    """Every container that can be reached from `roots`, with what it holds now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.saved: dict[int, tuple[Any, Any]] = {}
        self.watched: list[tuple[Any, Any]] = []
        seen, pending = set(), list(roots)
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, (list, dict, set)):
                self.saved[id(value)] = value, _copy(value)
            if isinstance(value, (list, tuple, dict)):
                pending += dict.values(value) if isinstance(value, dict) else value
            elif has_own_attributes(value):
                pending.append(vars(value))
            elif (state := _state(value)) is not None:
                self.watched.append((value, state))
            pending += _carried(value)

    def changed_for_good(self) -> Any:
        """Something that a side has changed and `undo` cannot put back, or None."""
        return next((value for value, state in self.watched if _state(value) != state), None)

    def undo(self) -> Changes:
        changes = {}
        for key, (container, before) in self.saved.items():
            if len(container) != len(before) or not _same(container, before):
                changes[key] = _copy(container)
                refill(container, before)
        return changes


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _carried(value: Any) -> list[Any]:
    """What calling `value` can reach."""
    if type(value) is FunctionType and not is_library(value.__module__ or ""):
        return list(value.__closure__ or ())
    if type(value) is CellType:
        with suppress(ValueError):  # not set yet
            return [value.cell_contents]
    if type(value) is partial:
        return [value.func, value.args, value.keywords]
    return [value.__self__] if type(value) in (MethodType, BuiltinMethodType) else []


def _state(value: Any) -> Any:
    if type(value) is CellType:
        return list(map(id, _carried(value)))
    if isinstance(value, deque):
        return list(map(id, value))
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if type(value) is GeneratorType:
        frame: Any = value.gi_frame
        return [frame and (frame.f_lasti, *map(id, frame.f_locals.values()))]
    return operator.length_hint(value) if isinstance(value, Iterator) else None


def _copy(container: Any) -> Any:
    return next(kind for kind in (list, dict, set) if isinstance(container, kind))(container)


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        return list(now) == list(before) and _same(list(now.values()), before.values())
    return now == before if isinstance(now, set) else all(map(operator.is_, now, before))
