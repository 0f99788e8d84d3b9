"""Stand-ins that take a function's place while a model is traced."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from d2trace.errors import InputError
from d2trace.tracing.stand_ins import Function, StandIn, bound_class, stand_ins_applied, switch_for

_overrides: list[StandIn] = []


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
        owner = bound_class(original)
        name = f"{owner.__qualname__}.{original.__name__}" if owner else original.__qualname__
        _overrides.append(StandIn(name, original, stand_in, may_call_original=True))
        return switch_for(_overrides[-1])

    return register


def has_overrides() -> bool:
    return bool(_overrides)


@contextmanager
def overrides_applied() -> Iterator[list[StandIn]]:
    """Put the overrides in place on this thread. Yields those that get called."""
    with stand_ins_applied(_overrides) as called:
        yield called
