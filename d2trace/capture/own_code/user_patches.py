"""What the user has replaced in detectron2 is part of their model, and no stand-in may hide it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from d2trace.capture import rewrites
from d2trace.capture.own_code.branches.heap import names_in
from d2trace.capture.own_code.forks import is_changed
from d2trace.capture.own_code.ownership import is_own, is_own_class
from d2trace.capture.own_code.recompiling import functions_of
from d2trace.capture.rewrites.registry import Rewrite, built_in_rewrites, original
from d2trace.tracing.patcher import unpatched

_FOLLOWED = ("detectron2.", "torchvision.ops", f"{rewrites.__name__}.")
Reach = tuple[list[Any], set[str]]  # the patches that a function calls, and every name on the way


def hidden_by_patches(model: nn.Module) -> Callable[[Rewrite, Any], Any]:
    """Gives, for a built-in stand-in and what its target holds now, the function that it may take
    the place of. That is None where it would skip a patch."""
    methods = _patched_methods(model)

    def target_for(entry: Rewrite, found: Any) -> Any:
        if not entry.target.startswith(_FOLLOWED):
            return found
        if _is_patch(found) and (found := _stock(entry)) is None:  # the patch may still call it
            return None
        patches, names = _reach(found)
        skipped = names & methods.keys() - _reach(entry.stand_in)[1] - {found.__name__}
        return None if patches or skipped else found

    return target_for


def patches_near_stand_ins(model: nn.Module) -> Iterator[Any]:
    """Each function that the user has put where a stand-in would be called, or below."""
    yield from _patched_methods(model).values()
    for entry in built_in_rewrites():
        if entry.target.startswith(_FOLLOWED) and (place := entry.locate()) is not None:
            found = original(*place)
            yield from [found] if _is_patch(found) else _reach(found)[0]


def _is_patch(value: Any) -> bool:
    value = unpatched(getattr(value, "__func__", value))
    if isinstance(value, partial):
        return True
    if isinstance(value, FunctionType):
        return any(map(_is_own_function, (value, inspect.unwrap(value))))
    kind = value if isinstance(value, type) else type(value)
    return callable(value) and is_own_class(kind) and not _is_of_detectron2(kind.__module__)


def _is_own_function(function: Any) -> bool:
    if not is_own(space := getattr(function, "__globals__", {})):
        return False
    return is_changed(function) if _is_of_detectron2(space["__name__"]) else True


def _is_of_detectron2(module_name: str) -> bool:
    """A fork's module may be the user's own, and still have functions that are not."""
    return module_name.startswith("detectron2.")


def _patched_methods(model: nn.Module) -> dict[str, Any]:
    """By name: those put on detectron2's classes, and those that override a private step."""
    classes = {
        value
        for name, module in list(sys.modules.items())
        if name.startswith(("detectron2.structures.", "detectron2.modeling.", "detectron2.layers."))
        for value in list(vars(module).values())
        if isinstance(value, type) and value.__module__ == name
    }
    found = {name: one for cls in classes for name, one in vars(cls).items() if _is_patch(one)}
    for module in model.modules():
        stock = [vars(cls) for cls in type(module).__mro__ if cls in classes]
        own = [vars(module), *(vars(c) for c in type(module).__mro__ if is_own_class(c))]
        for name, value in (item for space in own for item in space.items()):
            is_step = name[0] == "_" != name[1:2] and any(name in space for space in stock)
            if is_step and _is_patch(value):
                found[name] = value
    return {name: value for name, value in found.items() if name != "forward"}


def _reach(function: Any) -> Reach:
    patches, names, pending, seen = list[Any](), set[str](), [function], set[int]()
    while pending:
        function = inspect.unwrap(unpatched(pending.pop()))
        if id(function) in seen or not isinstance(function, FunctionType):
            continue
        seen.add(id(function))
        if not function.__globals__.get("__name__", "").startswith(_FOLLOWED):
            continue
        own = names_in(function.__code__)
        if not function.__module__.startswith("torchvision"):  # which calls no method of detectron2
            names |= own
        values = [function.__globals__[name] for name in own & function.__globals__.keys()]
        for module in [value for value in values if isinstance(value, ModuleType)]:
            if module.__name__.startswith(_FOLLOWED):
                values += [vars(module)[name] for name in own & vars(module).keys()]
        for value in values:
            (patches if _is_patch(value) else pending).append(value)
    return patches, names


def _stock(entry: Rewrite) -> Any:
    """The function that the target's module defined under that name, if anything still holds it."""
    functions = functions_of(vars(sys.modules[entry.target.partition(":")[0]]))
    functions = [one for one in functions if not _is_patch(one)]
    return next((one for one in functions if one.__qualname__ == entry.name), None)
