"""Finds the user's own code in a model, and watches it run."""

import dis
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from torch import nn

from d2trace.capture.own_code.findings import findings_now
from d2trace.capture.own_code.ownership import is_own
from d2trace.capture.own_code.user_patches import patches_near_stand_ins
from d2trace.capture.own_code.uses import hides_a_handler
from d2trace.errors import TraceError, first_line
from d2trace.tracing.source import is_installed, shown


def own_functions(model: nn.Module) -> list[FunctionType]:
    """The user's methods and hooks in `model`, and what they have patched into detectron2."""
    modules = list(model.modules())
    classes = {cls for module in modules for cls in type(module).__mro__}
    spaces: list[Any] = [vars(owner) for owner in (*modules, *classes)]
    spaces += [
        _patches(m) for name, m in list(sys.modules.items()) if name.startswith("detectron2.")
    ]
    spaces.append(dict(enumerate(patches_near_stand_ins(model))))
    for module in modules:
        spaces += [module._forward_hooks, module._forward_pre_hooks]
        if graph := vars(module).get("_graph"):
            spaces.append({node.name: node.target for node in graph.nodes})
    found: dict[FunctionType, None] = {}
    for value in (value for space in spaces for value in list(space.values())):
        if isinstance(value, functools.partial):
            value = value.func
        if type(value) in (staticmethod, classmethod) or inspect.ismethod(value):
            value = value.__func__
        elif callable(value) and not isinstance(value, (type, FunctionType, nn.Module)):
            value = inspect.getattr_static(type(value), "__call__", None)
        if isinstance(value, FunctionType):
            found.update((f, None) for f in (value, inspect.unwrap(value)) if _is_own_function(f))
    return list(found)


def _patches(module: ModuleType) -> dict[str, Any]:
    """Its functions, but for those that it imports from installed libraries."""
    return {
        name: value
        for name, value in list(vars(module).items())
        if isinstance(value, FunctionType) and not _is_installed(inspect.unwrap(value))
    }


def _is_installed(owner: Any) -> bool:
    return is_installed(getattr(getattr(owner, "__code__", owner), "co_filename", ""))


def _is_own_function(function: Any) -> bool:
    return isinstance(function, FunctionType) and is_own(function.__globals__)


@dataclass
class Activity:
    """`functions` has the globals of each own function that ran. `varying` names the state that
    it left otherwise after another image of the same size."""

    functions: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    errors: list[BaseException] = field(default_factory=list)
    varying: set[str] = field(default_factory=set)

    def note(self, error: BaseException, trail: TracebackType | None = None) -> None:
        """A `raise` on a side of a branch is left out: eager gets there on some images."""
        if not _is_raised_on_a_side(trail or error.__traceback__):
            self.errors.append(error)

    def swallowed(self) -> dict[tuple[str, int, str], BaseException]:
        """By file, line and kind: the errors that a handler in the user's code has ended."""
        caught = {}
        for error in self.errors:
            top = error.__traceback__  # a traceback reaches up to the frame that caught it
            if top is not None and is_own(top.tb_frame.f_globals):
                kind = f"{type(error).__name__}: {error}"[:60]
                caught[top.tb_frame.f_code.co_filename, top.tb_lineno, kind] = error
        return caught


@contextmanager
def watching(
    known: list[FunctionType], on_entry: Callable[[FrameType], None] | None = None
) -> Iterator[Activity]:
    """Notes what the user's own code does on this thread. `on_entry` sees each function once.

    Installed packages count only if they hold one of the `known` functions.
    """
    activity, outer = Activity(), sys.gettrace()
    ours: dict[str, bool] = {}
    packages = {function.__globals__["__name__"].partition(".")[0] for function in known}

    def counts(frame: FrameType) -> bool:
        installed = _is_installed(frame.f_code)
        return is_own(frame.f_globals) and (
            not installed or frame.f_globals["__name__"].partition(".")[0] in packages
        )

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        theirs = outer and outer(frame, event, argument)  # a debugger, or coverage
        code = frame.f_code
        if (own := ours.get(code.co_filename)) is None:
            own = ours[code.co_filename] = counts(frame)
        if not own:
            return theirs
        if code not in activity.functions:
            activity.functions[code] = frame.f_globals
            if on_entry is not None:
                on_entry(frame)

        def on_event(frame: FrameType, event: Any, argument: Any) -> Any:
            nonlocal theirs
            theirs = theirs and theirs(frame, event, argument)
            if event == "exception" and not issubclass(argument[0], StopIteration | GeneratorExit):
                activity.note(*argument[1:])  # before Python 3.12 the error has no traceback yet
            return on_event

        return on_event

    sys.settrace(on_call)
    try:
        yield activity
    finally:
        sys.settrace(outer)


def _is_raised_on_a_side(last: Any) -> bool:
    while last.tb_next is not None:
        last = last.tb_next
    is_raise = last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    is_on_a_side = bool((findings := findings_now()) and findings.open_forks)
    return is_raise and is_on_a_side and is_own(last.tb_frame.f_globals)


@contextmanager
def nothing_swallowed(known: list[FunctionType], eager: Activity) -> Iterator[Activity]:
    """An error that only the trace meets sends the graph down a path that eager does not take.

    Recompiled code reports its errors to the activity that this yields.
    """
    # Watching makes a trace several times as slow.
    with watching(known) if _may_catch(known, eager) else nullcontext(Activity()) as traced:
        try:
            yield traced
        except TraceError:  # torch may not recover from the hidden error, and fail further on
            _refuse_swallowed(traced, eager)
            raise
    _refuse_swallowed(traced, eager)


def _may_catch(known: list[FunctionType], eager: Activity) -> bool:
    """Whether a handler hides in the functions that ran, or in those that they name."""
    near = [*known, *(v for space in eager.functions.values() for v in space.values())]
    by_name = defaultdict(list)
    for function in filter(_is_own_function, near):
        by_name[function.__name__].append(inspect.unwrap(function).__code__)
    pending, seen = [*eager.functions] or [f.__code__ for f in known], set()
    while pending:
        if (code := pending.pop()) not in seen:
            seen.add(code)
            pending += [found for name in code.co_names for found in by_name[name]]
    return any(map(hides_a_handler, seen))


def _refuse_swallowed(traced: Activity, eager: Activity) -> None:
    usual = eager.swallowed()
    for (file, line, kind), error in traced.swallowed().items():
        if (file, line, kind) not in usual:
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise TraceError(
                "cannot trace the model: its own try/except hides an error that only tracing "
                f"raises, so the graph would skip that code\n{shown(file, line)}\n  {reason}\n"
                "  Let the error through, or catch a narrower kind, to see what to change there."
            ) from error
