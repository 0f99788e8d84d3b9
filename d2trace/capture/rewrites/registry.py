"""Which functions are replaced while a whole model is captured, and the scope that does it."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from d2trace.capture import rewrites
from d2trace.capture.graph.exporting import python_source
from d2trace.capture.own_code.numbers import BUILTINS
from d2trace.capture.own_code.symbols import holds_symbols
from d2trace.errors import InputError
from d2trace.models.structures import HAS_DETECTRON2
from d2trace.tracing.patcher import Patcher, unpatched
from d2trace.tracing.stand_ins import StandIn, stand_ins_applied

Function = TypeVar("Function", bound=Callable[..., Any])
_CACHED = type(cache(print))


@dataclass(frozen=True, eq=False)
class Rewrite:
    """`target` is "module:function" or "module:Class.method"."""

    target: str
    stand_in: Callable[..., Any]
    tuning: str | None = None  # set where the rewrite only saves time: the pass it belongs to

    @property
    def name(self) -> str:
        return self.target.partition(":")[2]

    def locate(self) -> tuple[Any, str] | None:
        """Owner and attribute, or None where this detectron2 or this model has no such thing."""
        owner: Any = sys.modules.get(self.target.partition(":")[0])
        *path, attribute = self.name.split(".")
        try:
            for part in path:
                owner = getattr(owner, part, None)
            return (owner, attribute) if owner is not None and hasattr(owner, attribute) else None
        except ImportError:  # from the dummy classes of a detectron2 that has no compiled `_C`
            return None

    def remove(self) -> None:
        """Take back a `register_rewrite` call."""
        _registered.remove(self)


_built_in: list[Rewrite] = []
_finders: list[Callable[[nn.Module], Iterator[Rewrite]]] = []
_registered: list[Rewrite] = []


def rewrite(*targets: str, tuning: str | None = None) -> Callable[[Function], Function]:
    """Declare one of d2trace's own stand-ins."""

    def declare(stand_in: Function) -> Function:
        _built_in.extend(Rewrite(target, stand_in, tuning) for target in targets)
        return stand_in

    return declare


def finds_rewrites(finder: Function) -> Function:
    """Declare a function that gives stand-ins for a model, where their targets have no one name."""
    _finders.append(finder)
    return finder


def register_rewrite(target: str | Callable[..., Any], stand_in: Callable[..., Any]) -> Rewrite:
    """Have `trace` and `export` record `stand_in` wherever the model calls `target`.

    `target` is a function, a method, or a name such as "my_package.heads:MyHead.decode". Nothing
    is patched until a capture starts. It takes precedence over d2trace's own rewrite, and
    verification still compares with the original. Call `.remove()` on the result to undo it.
    """
    if not isinstance(target, str):
        owner = getattr(target, "__self__", None)
        if isinstance(owner, type):  # such as the `apply` that an autograd.Function inherits
            target = f"{owner.__module__}:{owner.__qualname__}.{target.__name__}"
        else:
            target = f"{target.__module__}:{target.__qualname__}"
    entry = Rewrite(target, stand_in)
    try:
        import_module(target.partition(":")[0])
    except ImportError as error:
        raise InputError(f"cannot rewrite {target}: {error}") from error
    if not entry.name or entry.locate() is None:
        raise InputError(
            f"cannot rewrite {target}: there is no such function\n"
            '  Name it as "module:function" or "module:Class.method".'
        )
    _registered.append(entry)
    return entry


def registered_stand_ins() -> list[Any]:
    return [entry.stand_in for entry in _registered if inspect.isfunction(entry.stand_in)]


def original(owner: Any, name: str) -> Callable[..., Any]:
    """What a patched name holds outside the capture."""
    return unpatched(getattr(owner, name))


def built_in_rewrites() -> list[Rewrite]:
    for module in pkgutil.iter_modules(rewrites.__path__, f"{rewrites.__name__}."):
        with nullcontext() if HAS_DETECTRON2 else suppress(ImportError):  # nothing to stand in for
            import_module(module.name)
    return list(_built_in)


@contextmanager
def rewrites_applied(
    model: nn.Module,
    skip: Collection[str] = (),
    target_for: Callable[[Rewrite, Any], Any] = lambda _entry, found: found,
) -> Iterator[list[Rewrite]]:
    """Install every rewrite for this thread. On exit, the list holds those that were called.

    A method is replaced on the class that defines it, so a subclass's override stays as written.
    `target_for` chooses the function that a built-in stand-in replaces, or None.
    """
    entries = {}
    built_in = [*built_in_rewrites(), *(entry for find in _finders for entry in find(model))]
    for entry in [*built_in, *_registered]:
        if entry.tuning not in skip and (place := entry.locate()) is not None:
            found = original(*place)
            target = found if entry in _registered else target_for(entry, found)
            home = place if isinstance(place[0], type) and target is found else None
            if target is not None:
                entries[StandIn(entry.name, target, entry.stand_in, home)] = entry
    used: list[Rewrite] = []
    with Patcher() as patcher:
        compiled, modules = {}, _source_modules(model)
        for module in modules:
            for plain, stand_in in BUILTINS.items():
                if unpatched(vars(module).get(plain.__name__, plain)) is plain:
                    patcher.patch(module, plain.__name__, stand_in, default=plain)
            for value in list(vars(module).values()):
                # Compiled functions fix their sizes; their Python source does not.
                if type(value) is torch.jit.ScriptFunction and (source := python_source(value)):
                    compiled[value] = StandIn("", value, source)
        for module in [*modules, *filter(None, [sys.modules.get("einops.einops")])]:
            for value in [one for one in vars(module).values() if type(one) is _CACHED]:
                compiled[value] = StandIn("", value, partial(_past_the_cache, value))
        with stand_ins_applied([*compiled.values(), *entries]) as called:
            yield used
        used += [entries[one] for one in called if one in entries]


def _past_the_cache(cached: Any, *args: Any, **kwargs: Any) -> Any:
    """A size that has no value yet is no key. einops keeps its plans in such a cache."""
    return (cached.__wrapped__ if holds_symbols((args, kwargs)) else cached)(*args, **kwargs)


def _source_modules(model: nn.Module) -> list[ModuleType]:
    """The loaded modules of every package that defines a part of the model."""
    packages = {
        cls.__module__.partition(".")[0] for part in model.modules() for cls in type(part).__mro__
    } | {entry.stand_in.__module__.partition(".")[0] for entry in _registered}
    packages -= {"torch", "builtins", "abc", "typing", "d2trace"}
    return [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in packages and type(module) is ModuleType
    ]
