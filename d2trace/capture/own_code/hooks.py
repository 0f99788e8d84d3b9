"""What converted code calls wherever Python would not ask a symbol: `is`, `in`, `type`, `except`.

Outside a trace each does what the original code did.
"""

import builtins
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.own_code import numbers
from d2trace.capture.own_code.branches.unread import notice_reads
from d2trace.capture.own_code.findings import Findings, TraceAgain, findings_now
from d2trace.capture.own_code.loops import calls
from d2trace.capture.own_code.loops.containers import OpenDict, OpenList
from d2trace.capture.own_code.symbols import SYMBOLS, as_int, holds_symbols
from d2trace.tracing.stand_ins import switched

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}


def callee(function: Any) -> Any:
    """What to call in place of `function`. The call itself stays in the model's frame."""
    if (findings := findings_now()) is None:
        return function
    findings.on_call(function)
    if function is contextlib.suppress:
        return _Suppressing
    if function is map:
        return lambda inner, *items: map(callee(inner), *items)
    if function is operator.is_ or function is operator.is_not:
        return functools.partial(compare, kind="Is" if function is operator.is_ else "IsNot")
    if function is builtins.hasattr or function is builtins.getattr or _is_has(function):
        return functools.partial(_asking_for_field, findings, function)
    return calls.around(function, numbers.stand_in_for(function) or switched(function))


def born(container: Any, place: Any) -> Any:
    """A new list or dict. It is one that a loop can fill, if an earlier trace has seen that."""
    if (findings := findings_now()) is None or type(container) not in (list, dict):
        return container
    if place in findings.plan.growing:
        return (OpenList if type(container) is list else OpenDict)(container)
    findings.born[id(container)] = container, place
    return container


def index(key: Any) -> Any:
    """What to index with in place of `key`."""
    return calls.index_for(key) if isinstance(key, OpenList) else key


def table(container: Any) -> Any:
    """What to index in place of `container`."""
    return calls.table_for(container) if findings_now() else container


def _is_has(function: Any) -> bool:
    return type(function) is MethodType and function.__name__ == "has"


def _asking_for_field(findings: Findings, function: Any, *args: Any) -> Any:
    asked = {arg for arg in args if type(arg) is str} & findings.made_up
    if asked - findings.plan.fields_asked_for and (function is not getattr or len(args) > 2):
        findings.plan.fields_asked_for.update(asked)
        raise TraceAgain
    return (numbers.stand_in_for(function) or function)(*args)


def compare(one: Any, other: Any, kind: str) -> Any:
    if (findings := findings_now()) is not None:
        if kind in ("Is", "IsNot"):
            result = _is(findings, one, other)
        else:
            result = (numbers.equal if "Eq" in kind else calls.among)(one, other)
        if result is not NotImplemented:
            return as_bool(negate(result) if "Not" in kind else result)
    return _COMPARISONS[kind](one, other)


def _is(findings: Findings, one: Any, other: Any) -> Any:
    notice_reads(one, other)
    findings.aliases.check_identity(one, other)
    if one is other or not any(isinstance(value, SYMBOLS) for value in (one, other)):
        return NotImplemented
    if not all(isinstance(value, (int, float, *SYMBOLS)) for value in (one, other)):
        return False
    kinds = {numbers.plain_type(value) for value in (one, other)}
    if kinds == {bool}:
        if bool in (type(one), type(other)):
            flag, wanted = (other, one) if type(one) is bool else (one, other)
            return flag if wanted else negate(flag)
        return as_int(one) == as_int(other)
    if len(kinds) == 1:  # Python keeps one object for a small number, and several for a large one
        findings.add("symbol", "`is`")
    return False


def negate(value: Any) -> Any:
    test = numbers.truth(value) if findings_now() else bool(value)
    if isinstance(test, bool):
        return not test
    return test.logical_not() if isinstance(test, Tensor) else torch.sym_not(test)


def as_bool(test: Any) -> Any:
    return numbers.as_bool(test) if findings_now() else test


def class_of(value: Any) -> Any:
    is_traced = findings_now() and numbers.is_traced(value)
    return numbers.plain_type(value) if is_traced else value.__class__


def plain(value: Any) -> Any:
    """For `match` and the like, which would look at the symbol and not at its value."""
    notice_reads(value)
    if (findings := findings_now()) is not None and holds_symbols(value):
        findings.add("symbol", "`match` or `is`")
    return value


@contextlib.contextmanager
def catching(kinds: Callable[[], Any]) -> Iterator[None]:
    """Encloses the body of a `try`, whose handlers end the errors that `kinds` gives."""
    handlers = findings.handlers if (findings := findings_now()) else []
    handlers.append(kinds)
    try:
        yield
    except Exception as error:
        if findings:
            findings.on_error(error)
        raise
    finally:
        handlers.remove(kinds)


class _Suppressing(contextlib.suppress):
    def __init__(self, *kinds: type[BaseException]) -> None:
        super().__init__(*kinds)
        self.scope = catching(lambda: kinds)

    def __enter__(self) -> None:
        self.scope.__enter__()

    def __exit__(self, *error: Any) -> Any:
        self.scope.__exit__(*error)
        return super().__exit__(*error)
