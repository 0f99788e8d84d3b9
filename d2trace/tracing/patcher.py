"""Scoped replacement of attributes, with an undo log.

A patched name holds a switch that gives the stand-in only to the thread that installed it. The
switch is shared and counted, so scopes may nest, and may overlap across threads in any order.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

_ABSENT = object()
_lock = threading.RLock()
_switches: dict[tuple[int, str], "_Switch"] = {}


class _Switch:
    def __init__(self, owner: Any, name: str, default: Callable[..., Any] | None) -> None:
        self.owner, self.name = owner, name
        self.saved = vars(owner).get(name, _ABSENT)
        self.stand_ins: dict[int, list[Callable[..., Any]]] = {}
        found = inspect.getattr_static(owner, name, default)
        if found is None:
            raise AttributeError(f"{owner!r} has no attribute {name!r} to patch")
        binder = type(found) if isinstance(found, (staticmethod, classmethod)) else None
        original = found.__func__ if binder else found

        @functools.wraps(original, updated=())
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            mine = self.stand_ins.get(threading.get_ident())
            return (mine[-1] if mine else original)(*args, **kwargs)

        dispatch.d2trace_original = original  # type: ignore[attr-defined]
        setattr(owner, name, binder(dispatch) if binder else dispatch)

    def release(self, thread: int) -> None:
        with _lock:
            self.stand_ins[thread].pop()
            if not self.stand_ins[thread]:
                del self.stand_ins[thread]
            if self.stand_ins:
                return
            del _switches[id(self.owner), self.name]
            if self.saved is _ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.saved)


def unpatched(function: Any) -> Any:
    """The function behind a patched name, or `function` itself."""
    return (
        function.__dict__.get("d2trace_original", function)
        if inspect.isfunction(function)
        else function
    )


class Patcher(ExitStack):
    """A context manager; leaving it undoes every patch, last first, after success or error."""

    def patch(
        self,
        owner: Any,
        name: str,
        stand_in: Callable[..., Any],
        default: Callable[..., Any] | None = None,
    ) -> None:
        """Replace a function of a module or class. `default` serves if it has none (builtins)."""
        thread = threading.get_ident()
        with _lock:
            key = id(owner), name
            if key not in _switches:
                _switches[key] = _Switch(owner, name, default)
            switch = _switches[key]
            switch.stand_ins.setdefault(thread, []).append(stand_in)
            self.callback(switch.release, thread)

    def patch_everywhere(self, stand_ins: Mapping[Any, Callable[..., Any]]) -> None:
        """Replace functions under every name that a loaded module has imported them by."""
        by_id = {id(unpatched(original)): new for original, new in stand_ins.items()}
        for module in list(sys.modules.values()):
            # issubclass(type(...)) asks nothing of lazy modules, which isinstance would load.
            if not issubclass(type(module), ModuleType):
                continue
            for name, value in object.__getattribute__(module, "__dict__").copy().items():
                if type(value) is FunctionType:  # `unpatched`, which is too slow for every name
                    value = getattr(value, "d2trace_original", value)
                if id(value) in by_id:
                    self.patch(module, name, by_id[id(value)])
