"""Everything that the model's code can reach and change, so that a change can be taken back."""

import io
import logging
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn

from d2trace.capture.own_code.ownership import is_own
from d2trace.tracing.source import is_installed, is_library

Changes = dict[int, Any]  # by a holder's id: what it held when the side ended
_CONTAINERS = (list, dict, set, deque)
_PARTS_OF_METHODS = ("__self__", "__func__", "fget", "fset")
_KEEP_STATE_IN_C = (io.StringIO, io.BytesIO, random.Random)  # although they have attributes too
_ATOMS = {type(None), bool, int, float, str, bytes, range, slice, type(...)}
# The tracer's own objects change all the time, and nothing reads a log back.
_TRACERS = {"torch", "sympy", "d2trace", "threading", "_thread", "weakref"}
_NO_STATE = (type, ModuleType, FunctionType, Tensor, logging.Logger, logging.LoggerAdapter)


def has_own_attributes(value: Any) -> bool:
    """Whether `value` is an object that consists of its `attributes_of`."""
    kind: Any = type(value)
    if issubclass(kind, _NO_STATE) or (_is_of_the_tracer(kind) and not issubclass(kind, nn.Module)):
        return False
    return bool(kind.__dictoffset__ or _slots(kind))


def attributes_of(value: Any) -> dict[str, Any]:
    kind: Any = type(value)
    found = {}
    with suppress(TypeError):  # a compiled class may have room for a dict, and not show it
        found = dict(vars(value)) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):  # not set yet
            found[name] = slot.__get__(value)
    return found


def contents_of(holder: Any) -> Any:
    """A copy of what a container, a cell, a class or an object holds: a list, a dict or a set."""
    kind = type(holder)
    if issubclass(kind, type) or (kind is dict and "__builtins__" in holder):
        names = holder if kind is dict else vars(holder)
        return {name: value for name, value in names.items() if not name.startswith("__")}
    if issubclass(kind, _CONTAINERS):
        return next((plain for plain in (dict, set) if issubclass(kind, plain)), list)(holder)
    if kind is CellType:
        with suppress(ValueError):  # not set yet
            return [holder.cell_contents]
        return []
    return attributes_of(holder)


def refill(holder: Any, contents: Any) -> None:
    if type(holder) is CellType:
        holder.cell_contents = contents[0] if contents else None
        if not contents:
            del holder.cell_contents
    elif isinstance(contents, dict):
        owner: Any = type if isinstance(holder, type) else object
        put, drop = owner.__setattr__, owner.__delattr__
        if isinstance(holder, dict):
            put, drop = operator.setitem, operator.delitem
        now = contents_of(holder)
        in_order = [key for key in now if key in contents] == list(contents)[: len(now)]
        for key in list(now):
            if key not in contents or not in_order and not isinstance(holder, type):
                drop(holder, key)
                del now[key]
        for key, value in contents.items():
            if key not in now or now[key] is not value:
                put(holder, key, value)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)


def changed_keys(before: Any, after: Any) -> list[Any]:
    """For two `contents_of` one holder. None stands for all of a list or a set."""
    if not isinstance(before, dict):
        return [None]
    gone = object()
    return [key for key in {**before, **after} if before.get(key, gone) is not after.get(key, gone)]


def is_same(now: Any, before: Any) -> bool:
    if len(now) != len(before):
        return False
    if isinstance(now, dict):
        return is_same(list(now), list(before)) and is_same(now.values(), before.values())
    return now == before if isinstance(now, set) else all(map(operator.is_, now, before))


class Heap:
    """Every holder that can be reached from `roots`, with what it holds now.

    A function leads to its closure, its defaults and the globals that it names.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.saved: dict[int, tuple[Any, Any]] = {}
        self.watched: list[tuple[Any, Any]] = []  # their state is not Python's to put back
        self.reached: dict[int, Any] = {}
        self.names: dict[int, str] = {}  # of a container: the attribute or global that leads to it
        self.functions: list[FunctionType] = []
        pending = [(root, "") for root in roots]
        while pending:
            value, name = pending.pop()
            if type(value) not in _ATOMS and id(value) not in self.reached:
                self.reached[id(value)] = value
                pending += self._enter(value, name)

    def _enter(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        kind = type(value)
        if kind is FunctionType:
            yield from self._enter_function(value)
        elif issubclass(kind, type):
            if _is_users(value):
                yield from ((item, key) for key, item in self._save(value).items())
                yield from ((base, "") for base in value.__bases__)
                methods = (one for one in vars(value).values() if type(one) is FunctionType)
                yield from ((method, "") for method in methods)
        elif issubclass(kind, (*_CONTAINERS, tuple, frozenset, CellType)):
            items = value if issubclass(kind, (tuple, frozenset)) else self._save(value, name)
            yield from ((item, name) for item in (items.values() if type(items) is dict else items))
            if issubclass(kind, _CONTAINERS) and getattr(value, "__dict__", None) is not None:
                yield vars(value), name
        elif kind is partial:
            yield from ((part, name) for part in (value.func, value.args, value.keywords))
        elif kind in (MethodType, BuiltinMethodType, classmethod, staticmethod, property):
            yield from ((getattr(value, part, None), name) for part in _PARTS_OF_METHODS)
        elif has_own_attributes(value):
            yield from ((item, key) for key, item in self._save(value).items())
            yield kind, ""
        elif not issubclass(kind, _NO_STATE) and not _is_of_the_tracer(kind):
            self.watched.append((value, _state(value)))
        if issubclass(kind, _KEEP_STATE_IN_C):
            self.watched.append((value, _state(value)))

    def _enter_function(self, function: FunctionType) -> Iterator[tuple[Any, str]]:
        yield vars(function).get("__wrapped__"), ""
        if not _is_users(function):
            return
        self.functions.append(function)
        yield from zip(function.__closure__ or (), function.__code__.co_freevars)
        for part in (function.__defaults__, function.__kwdefaults__, vars(function)):
            yield part, function.__name__
        names, spaces = names_in(function.__code__), [function.__globals__]
        for one in spaces:
            if id(one) not in self.saved:
                self._save(one)
            for name in names & one.keys():
                value = one[name]
                if not issubclass(type(value), ModuleType):
                    yield value, name
                elif _is_users(value) and all(vars(value) is not other for other in spaces):
                    spaces.append(vars(value))

    def _save(self, holder: Any, name: str = "") -> Any:
        contents = contents_of(holder)
        self.saved[id(holder)] = holder, contents
        if name:
            self.names[id(holder)] = name
        return contents

    def changed_for_good(self) -> Any:
        """Something that a side has changed and `undo` cannot put back, or None."""
        return next((value for value, state in self.watched if _state(value) != state), None)

    def undo(self) -> Changes:
        changes = {}
        for key, (holder, before) in self.saved.items():
            if not is_same(now := contents_of(holder), before):
                changes[key] = now
                refill(holder, before)
        return changes


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that a function, or one inside it, names."""
    inner = (names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_of_the_tracer(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _TRACERS


def _is_users(owner: Any) -> bool:
    """For a function, a class or a module. detectron2 keeps nothing of a call in its own."""
    if type(owner) is FunctionType:
        space = owner.__globals__
    else:
        module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
        space = vars(module) if module is not None else {"__name__": owner.__module__}
    name, file = str(space.get("__name__", "torch")), space.get("__file__")
    if is_library(name) or (name.partition(".")[0] == "detectron2" and not is_own(space)):
        return False
    # An installed package counts for its classes and functions, but is not searched through.
    return not (issubclass(type(owner), ModuleType) and is_installed(str(file)))


@lru_cache(maxsize=1024)
def _slots(kind: Any) -> dict[str, Any]:
    owners = (vars(owner) for owner in kind.__mro__ if "__slots__" in vars(owner))
    return {
        name: slot
        for names in owners
        for name, slot in names.items()
        if type(slot) is MemberDescriptorType
    }


def _state(value: Any) -> Any:
    if type(value) is GeneratorType:
        frame: Any = value.gi_frame
        return [frame and (frame.f_lasti, *map(id, frame.f_locals.values()))]
    with suppress(Exception):  # whatever cannot be pickled, such as a file, is not read back
        if isinstance(value, Iterator) and not isinstance(value, _KEEP_STATE_IN_C):
            return [str(value), operator.length_hint(value), _position(value)]
        return hash(pickle.dumps(value))
    return None


def _position(value: Any) -> Any:
    """Of an iterator, and of those inside it, without the items that they go through."""
    if isinstance(value, Iterator) and type(value) is not GeneratorType:
        with suppress(TypeError):
            return _position(value.__reduce__()[1:])
    if type(value) is tuple:
        return [_position(part) for part in value]
    return value if type(value) is int else _state(value) if type(value) is GeneratorType else None
