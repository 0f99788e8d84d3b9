"""The one mechanism behind `register_rewrite`, `symbolic_override` and d2trace's own rewrites."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ClassMethodDescriptorType, MethodType, ModuleType
from typing import Any

from d2trace.tracing.patcher import Patcher, unpatched

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class StandIn:
    """`function` takes the place of `original`, under every name that it is found by."""

    name: str
    original: Function
    function: Function
    home: tuple[type, str] | None = None  # for a method: this class and attribute, and no other
    may_call_original: bool = False  # otherwise such a call comes back to the stand-in


class _Thread(threading.local):
    scopes: tuple[dict[StandIn, list[StandIn]], ...] = ()  # each stand-in: its scope's log
    running: tuple[StandIn, ...] = ()


_thread = _Thread()


def switch_for(stand_in: StandIn) -> Function:
    """Calls the stand-in where this thread has it applied, and the original elsewhere."""

    @functools.wraps(stand_in.original, updated=())
    def switch(*args: Any, **kwargs: Any) -> Any:
        logs = [scope[stand_in] for scope in _thread.scopes if stand_in in scope]
        if not logs or (stand_in.may_call_original and stand_in in _thread.running):
            return stand_in.original(*args, **kwargs)
        for log in logs:
            if stand_in not in log:
                log.append(stand_in)
        _thread.running += (stand_in,)
        try:
            return stand_in.function(*args, **kwargs)
        finally:
            _thread.running = _thread.running[:-1]

    return switch


def switched(function: Any) -> Any:
    """For an original that is held where no name could be patched, such as in a closure."""
    for scope in _thread.scopes[::-1] if inspect.isfunction(function) else ():
        for stand_in in list(scope)[::-1]:
            if stand_in.original is function:
                return switch_for(stand_in)
    return function


@contextmanager
def stand_ins_applied(stand_ins: Iterable[StandIn]) -> Iterator[list[StandIn]]:
    """Put these in place on this thread; the last for a function wins. Yields those called."""
    called: list[StandIn] = []
    scope = dict.fromkeys(stand_ins, called)
    with Patcher() as patcher:
        anywhere = {one.original: switch_for(one) for one in scope if one.home is None}
        for one in scope:
            if one.home is not None:
                _patch_method(patcher, *one.home, switch_for(one))
        if anywhere:
            _install(patcher, anywhere)
        _thread.scopes += (scope,)
        try:
            yield called
        finally:
            _thread.scopes = _thread.scopes[:-1]


def _patch_method(patcher: Patcher, owner: type, name: str, switch: Function) -> None:
    if isinstance(inspect.getattr_static(owner, name), classmethod):
        # Its stand-in takes the arguments that callers write, without the class.
        patcher.patch(owner, name, lambda _class, *args, **kwargs: switch(*args, **kwargs))
    else:
        patcher.patch(owner, name, switch)


def bound_class(function: Any) -> type | None:
    """The class that a class method is bound to."""
    owner = getattr(function, "__self__", None)
    return owner if inspect.isclass(owner) else None


def _install(patcher: Patcher, switches: dict[Function, Function]) -> None:
    bound = {original: switch for original, switch in switches.items() if bound_class(original)}
    plain = {original: switch for original, switch in switches.items() if original not in bound}
    # `function = SomeFunction.apply` makes a new object, so these are found by equality.
    methods = MethodType, type(len)
    for module in list(sys.modules.values()) if bound else ():
        if issubclass(type(module), ModuleType):
            for name, alias in object.__getattribute__(module, "__dict__").copy().items():
                if type(alias) in methods and bound_class(alias) and alias in bound:
                    patcher.patch(module, name, bound[alias])
    patcher.patch_everywhere(plain)
    names = {original.__name__ for original in plain if inspect.isfunction(original)}
    for cls in _classes():
        for name in names.intersection(vars(cls)):
            found = vars(cls)[name]
            found = found.__func__ if type(found) is staticmethod else found
            if inspect.isfunction(found) and unpatched(found) in plain:
                patcher.patch(cls, name, plain[unpatched(found)])
    for original, switch in bound.items():
        _patch_class_method(patcher, original, switch)


def _patch_class_method(patcher: Patcher, original: Any, switch: Function) -> None:
    owner, name = original.__self__, original.__name__
    found = inspect.getattr_static(owner, name)
    if isinstance(found, ClassMethodDescriptorType):
        # Function.apply is written in C before torch 2.0, and the patcher binds only Python's.
        inherited = found
        setattr(owner, name, classmethod(lambda *args: found(*args)))
        patcher.callback(delattr, owner, name)
    else:
        inherited = unpatched(found.__func__)

    def call(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A subclass computes something else, so it does not inherit the stand-in.
        return switch(*args, **kwargs) if cls is owner else inherited(cls, *args, **kwargs)

    patcher.patch(owner, name, call)


def _classes() -> list[type]:
    """Every class. A method does not know its own, which may be local to a function."""
    found: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        children: list[type] = type.__subclasses__(pending.pop())
        for cls in children:
            if id(cls) not in found:
                found[id(cls)] = cls
                pending.append(cls)
    return list(found.values())
