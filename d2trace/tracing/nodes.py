"""Functions that traced graphs call. Pickled graphs name them, so their names must not change."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch.fx

from d2trace.errors import InputError
from d2trace.tracing.torch_private import side_effectful_functions

Function = Callable[..., Any]


def find_proxy(value: Any) -> torch.fx.Proxy | None:
    """The first traced value in nested lists, tuples and dicts."""
    if isinstance(value, torch.fx.Proxy):
        return value
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            if (found := find_proxy(item)) is not None:
                return found
    return None


def keep_calls(function: Function) -> None:
    """Stop dead-code elimination from dropping calls whose result is not used."""
    side_effectful_functions.add(function)


def recorded(keep: bool = False) -> Callable[[Function], Function]:
    """Make a function one node under any torch.fx tracer, so that other tools can retrace it."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            proxy = find_proxy(args)
            if proxy is None:
                return function(*args)
            return proxy.tracer.create_proxy("call_function", call, args, {})

        if keep:
            keep_calls(call)
        return call

    return decorate


@recorded()
def length(value: Any) -> int:
    return len(value)


@recorded(keep=True)
def in_place(name: str, target: Any, *operands: Any) -> Any:
    """`target += ...` and its kin. FX's own code for these rebinds the variable of an int."""
    return getattr(operator, name)(target, *operands)


@recorded(keep=True)
def set_attribute(target: Any, name: str, value: Any) -> None:
    setattr(target, name, value)


class OtherArguments(InputError):
    """A graph was called with arguments of another form than it was traced for."""


def _refuse(name: str, traced: str, given: str, value: str) -> None:
    raise OtherArguments(
        f"this graph was traced with `{name}` {traced}, but got {given}\n"
        f"  Trace it again with concrete_args={{{name!r}: {value}}}"
    )


@recorded(keep=True)
def check_length(value: Any, expected: int, name: str) -> None:
    if len(value) != expected:
        _refuse(name, f"of length {expected}", str(len(value)), f"[torch.fx.PH] * {len(value)}")


@recorded(keep=True)
def check_keys(value: Any, expected: list[Any], name: str) -> None:
    if list(value) != list(expected):
        keys = list(value)
        _refuse(name, f"holding {list(expected)}", str(keys), f"dict.fromkeys({keys}, torch.fx.PH)")


@recorded(keep=True)
def check_equal(value: Any, expected: Any, name: str) -> None:
    if type(value) is not type(expected) or value != expected:
        _refuse(name, f"fixed to {expected!r}", "another value", "...")


@recorded(keep=True)
def check_given(value: Any, name: str) -> None:
    if value is None:
        _refuse(name, "given", "None", "None")


@recorded()
def snapshot(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
