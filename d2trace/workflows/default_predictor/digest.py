"""A digest of all that a model's objects and the user's code would bring into an export."""

import dis
import functools
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.jit import ScriptFunction

from d2trace.capture.own_code.ownership import is_own, is_own_class
from d2trace.models.weights.fingerprint import state_digest
from d2trace.tracing.source import is_installed

_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, np.generic, range, Enum)
_HOLDERS = ("__func__", "__self__", "fget", "func", "args", "keywords", "__wrapped__")


class Digest:
    """Follows values, and the user's code through every name that it mentions. The values of
    parameters are left out: they come from the checkpoint."""

    def __init__(self) -> None:
        self.hash, self.has_own_code = hashlib.sha256(), False
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each, so that no id comes twice

    def add(self, *values: Any) -> None:
        waiting = list(values)
        while waiting:
            if isinstance(value := waiting.pop(), _PLAIN):
                self.hash.update(ascii((type(value).__name__, value)).encode())
            elif id(value) in self._seen and not isinstance(value, tuple):
                waiting.append(self._seen[id(value)][0])
            else:
                self._seen.setdefault(id(value), (len(self._seen), value))
                members = list(self._members(value))
                waiting += [*members, len(members), type(value).__name__]

    def add_patches(self) -> None:
        """The user's functions in detectron2's modules and classes."""
        for name, module in sorted(sys.modules.items()):
            if name.partition(".")[0] == "detectron2" and module is not None:
                classes = [
                    one
                    for one in vars(module).values()
                    if type(one) is type or issubclass(type(one), type)
                ]
                for owner in (module, *(one for one in classes if one.__module__ == name)):
                    for key, function in _own_functions_in(owner):
                        if owner is not module or not is_installed(function.__code__.co_filename):
                            self.add(name, key, function)

    def _members(self, value: Any) -> Iterator[Any]:
        if isinstance(value, nn.Parameter):
            yield tuple(value.shape), str(value.dtype)
        elif isinstance(value, Tensor):
            yield state_digest({"": value})
        elif isinstance(value, np.ndarray):
            yield (
                value.shape,
                str(value.dtype),
                value.tolist() if value.dtype == object else value.tobytes(),
            )
        elif isinstance(value, Mapping):
            yield from list(value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_consts, value.co_names, value.co_varnames
        elif isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, type):
            yield value.__module__, value.__qualname__
            if is_own_class(value):
                self.has_own_code = True
                yield (
                    value.__bases__,
                    {k: v for k, v in vars(value).items() if k != "__firstlineno__"},
                )
            else:
                yield list(_own_functions_in(value)), value.__bases__
        elif isinstance(value, ScriptFunction):
            yield value.code, vars(value)
        elif isinstance(value, ModuleType):
            yield value.__name__, str(vars(value).get("__version__"))
        elif isinstance(
            value, MethodType | staticmethod | classmethod | property | functools.partial
        ):
            yield [getattr(value, name, None) for name in _HOLDERS]
        else:
            yield from self._of_object(value)

    def _of_object(self, value: Any) -> Iterator[Any]:
        yield (kind := type(value))
        home, state = kind.__module__.partition(".")[0], getattr(value, "__dict__", {})
        if (
            isinstance(value, nn.Module)
            or is_own_class(kind)
            or home in ("detectron2", "types", "argparse")
        ):
            yield state
        elif home in ("torch", "builtins") and " at 0x" not in repr(value):  # a dtype, an operator
            yield repr(value)
        yield state.get("__wrapped__")

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        yield function.__module__, function.__qualname__
        if not is_own(space := function.__globals__):
            yield vars(function).get("__wrapped__")
            return
        self.has_own_code, names = True, sorted(set(_names_in(function.__code__)))
        yield function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                yield cell.cell_contents
        spaces = [space]
        for one in spaces:  # as in `helpers.boxes.clip`
            yield (named := {name: one[name] for name in names if name in one})
            modules = [
                vars(m) for m in named.values() if isinstance(m, ModuleType) and is_own(vars(m))
            ]
            spaces += [inner for inner in modules if not any(inner is known for known in spaces)]
        yield [*_imported_by(function)]


def _names_in(code: CodeType) -> Iterator[str]:
    for inner in _codes_in(code):
        yield from inner.co_names


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _imported_by(function: FunctionType) -> Iterator[str]:
    """The source of each of the user's packages that it imports as it runs."""
    steps = (step for code in _codes_in(function.__code__) for step in dis.get_instructions(code))
    for name in sorted({step.argval for step in steps if step.opname == "IMPORT_NAME"}):
        for top in (name.partition(".")[0], function.__globals__.get("__package__") or ""):
            if not top or (spec := PathFinder.find_spec(top.partition(".")[0])) is None:
                continue
            for place in spec.submodule_search_locations or [str(spec.origin)]:
                if not is_installed(place) and is_own({"__name__": spec.name, "__file__": place}):
                    yield source_digest(Path(place))


def _own_functions_in(owner: Any) -> Iterator[tuple[str, FunctionType]]:
    for name, value in list(vars(owner).items()):
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value
        while type(function) is FunctionType and not is_own(function.__globals__):
            function = vars(function).get("__wrapped__")
        if type(function) is FunctionType:
            yield name, function


def source_digest(place: Path) -> str:
    """Of a Python file, or of all in a folder."""
    digest = hashlib.sha256()
    for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
