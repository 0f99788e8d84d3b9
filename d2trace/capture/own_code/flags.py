"""A truth value that has no value yet, as an option of a torch function: `antialias=width > 800`.

The call becomes a branch, with the option on in one side and off in the other.
"""

import ast
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.own_code.findings import findings_now

_TAKE_ANY_VALUE = ("tensor", "full", "where", "fill", "sym_", "check", "assert")
_NO_OPTIONS = ("dim", "dtype", "device", "size", "min", "max")


def may_be_flag(call: ast.Call) -> Iterator[tuple[int | str, ast.expr]]:
    """The arguments that look as if they could be one, by position or by name."""
    for position, value in enumerate(call.args):
        if isinstance(value, ast.Starred):
            break
        is_not = isinstance(value, ast.UnaryOp) and isinstance(value.op, ast.Not)
        if is_not or isinstance(value, (ast.Compare, ast.BoolOp)):
            yield position, value
    for one in call.keywords:
        is_other = isinstance(one.value, (ast.Constant, ast.Tuple, ast.List, ast.Lambda))
        if one.arg is not None and one.arg not in _NO_OPTIONS and not is_other:
            yield one.arg, one.value


class FlagSite:
    """What converted code calls for a call with such arguments. `sites` has a `Site` for each."""

    def __init__(self, sites: dict[int | str, Any]) -> None:
        self.sites = sites

    def around(self, function: Any) -> Any:
        if findings_now() is None or not _is_of_torch(function):
            return function
        return lambda *args, **kwargs: self._call(
            function, {**dict(enumerate(args)), **kwargs}, [*self.sites], sys._getframe(1)
        )

    def _call(self, function: Any, given: dict[Any, Any], keys: list[Any], frame: FrameType) -> Any:
        keys = [key for key in keys if isinstance(given[key], (bool, torch.SymBool))]
        if not keys:
            named = {key: value for key, value in given.items() if isinstance(key, str)}
            return function(*(value for key, value in given.items() if key not in named), **named)
        key, *rest = keys
        sides = (
            lambda flag=flag: self._call(function, {**given, key: flag}, rest, frame)
            for flag in (True, False)
        )
        return self.sites[key].choose(given[key], *sides, frame)


def _is_of_torch(function: Any) -> bool:
    if any(word in str(getattr(function, "__name__", "")) for word in _TAKE_ANY_VALUE):
        return False
    if isinstance(getattr(function, "__self__", None), Tensor):
        return True
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package in ("torch", "torchvision")
