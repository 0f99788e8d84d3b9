"""The lists, dicts and objects that a side of a branch changes, so that the other starts afresh."""

import operator
from collections.abc import Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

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


def _copy(container: Any) -> Any:
    return next(kind for kind in (list, dict, set) if isinstance(container, kind))(container)


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        return list(now) == list(before) and _same(list(now.values()), before.values())
    return now == before if isinstance(now, set) else all(map(operator.is_, now, before))
