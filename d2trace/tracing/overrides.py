"""Stand-ins that take a function's place while a model is traced."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ClassMethodDescriptorType, MethodType, ModuleType
from typing import Any

from d2trace.errors import InputError
from d2trace.tracing.patcher import Patcher, unpatched

Function = Callable[..., Any]


class _Thread(threading.local):
    called: list[str] | None = None  # None outside `overrides_applied`
    running: tuple[Function, ...] = ()


_thread = _Thread()
_switches: dict[Function, Function] = {}  # original -> the function that chooses


def symbolic_override(stand_in: Function) -> Callable[[Function], Function]:
    """Record `stand_in` in place of a function when d2trace traces; run the function otherwise.

    Use it as a decorator, or call it on a function, method or `autograd.Function.apply` that you
    cannot edit: `symbolic_override(stand_in)(library.function)`. Both take the same arguments.
    """
    if not callable(stand_in):
        raise InputError(f"symbolic_override takes the stand-in function, not {stand_in!r}")

    def register(original: Function) -> Function:
        if not inspect.isroutine(original):
            raise InputError(
                f"symbolic_override cannot replace {original!r}, which is not a function\n"
                "  For a module or class, name the method: TheClass.forward or TheFunction.apply"
            )
        if inspect.ismethod(original) and not inspect.isclass(original.__self__):
            raise InputError(
                f"symbolic_override cannot replace {original.__name__} of a single object\n"
                f"  Name it on the class: {original.__qualname__}"
            )
        owner = _owner(original)
        name = f"{owner.__qualname__}.{original.__name__}" if owner else original.__qualname__

        @functools.wraps(original)
        def switch(*args: Any, **kwargs: Any) -> Any:
            called = _thread.called
            # A stand-in may call the function that it stands in for.
            if called is None or original in _thread.running:
                return original(*args, **kwargs)
            if name not in called:
                called.append(name)
            _thread.running += (original,)
            try:
                return stand_in(*args, **kwargs)
            finally:
                _thread.running = _thread.running[:-1]

        _switches[original] = switch
        return switch

    return register


@contextmanager
def overrides_applied() -> Iterator[list[str]]:
    """Put the stand-ins in place on this thread. Yields the names of those that get called."""
    outer, called = _thread.called, list[str]()
    with Patcher() as patcher:
        if _switches:
            _install(patcher, dict(_switches))
        _thread.called = called
        try:
            yield called
        finally:
            _thread.called = outer
            if outer is not None:
                outer.extend([name for name in called if name not in outer])


def _owner(function: Any) -> type | None:
    """The class that a class method is bound to."""
    owner = getattr(function, "__self__", None)
    return owner if inspect.isclass(owner) else None


def _install(patcher: Patcher, switches: dict[Function, Function]) -> None:
    bound = {original: switch for original, switch in switches.items() if _owner(original)}
    plain = {original: switch for original, switch in switches.items() if original not in bound}
    # `function = SomeFunction.apply` makes a new object, so these are found by equality.
    for module in list(sys.modules.values()) if bound else ():
        if issubclass(type(module), ModuleType):
            for name, alias in list(object.__getattribute__(module, "__dict__").items()):
                if type(alias) in (MethodType, type(len)) and _owner(alias) and alias in bound:
                    patcher.patch(module, name, bound[alias])
    patcher.patch_everywhere(plain)
    for cls in _classes():
        for original, switch in plain.items():
            found = vars(cls).get(original.__name__)
            found = found.__func__ if type(found) is staticmethod else found
            if inspect.isfunction(found) and unpatched(found) is original:
                patcher.patch(cls, original.__name__, switch)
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
