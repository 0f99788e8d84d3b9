"""`int`, `float`, `ceil` and truth tests, for numbers that have no value yet."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from d2trace.torch_export.counts import as_count
from d2trace.torch_export.known_values import known_number
from d2trace.tracing.patcher import Patcher, unpatched

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_ROUNDINGS = {
    math.ceil: math.ceil,
    np.ceil: math.ceil,
    math.floor: math.floor,
    np.floor: math.floor,
}
_ON_TENSORS = {
    getattr(library, name): getattr(torch, name)
    for library in (math, np)
    for name in ("log", "log2", "log10", "exp", "sin", "cos")
}
_CONSTRUCTORS = {
    torch.Tensor: torch.float32,
    torch.FloatTensor: torch.float32,
    torch.LongTensor: torch.int64,
    torch.IntTensor: torch.int32,
}
# Converted code sends calls by these names to `call`: most cannot be patched.
CALLS = {"int", "float", "bool", "isinstance", "ceil", "floor", "sqrt", "len", "min", "max"}
CALLS |= {"any", "all", *(function.__name__ for function in _ON_TENSORS)}
CALLS |= {constructor.__name__ for constructor in _CONSTRUCTORS}


def _length(value: Any) -> Any:
    # The built-in insists on a plain int, which would fix the number of boxes.
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    return (
        value.__len__()
        if hasattr(type(value), "__len__") and not isinstance(value, type)
        else len(value)
    )


def _choice(plain: Any, of_sizes: Any, of_tensors: Any) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        args = (list(args[0]),) if len(args) == 1 and isinstance(args[0], Iterator) else args
        values = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
        if kwargs or (values is args and len(args) == 1):
            return plain(*args, **kwargs)
        if any(isinstance(value, FakeTensor) for value in values):
            return functools.reduce(of_tensors, map(torch.as_tensor, values))
        if any(isinstance(value, (torch.SymInt, torch.SymFloat)) for value in values):
            return functools.reduce(of_sizes, values)
        return plain(*args)

    return choose


BUILTINS: dict[Any, Callable[..., Any]] = {
    len: _length,
    min: _choice(min, torch.sym_min, torch.minimum),
    max: _choice(max, torch.sym_max, torch.maximum),
}


def truth(value: Any) -> Any:
    """A bool where that is known; otherwise a symbolic bool, or a 0-D bool tensor."""
    if isinstance(value, FakeTensor):
        if (known := known_number(value)) is None and (known := as_count(value)) is None:
            value = value.reshape(()) if value.ndim else value
            return value if value.dtype == torch.bool else value != 0
        value = known
    if not isinstance(value, SYMBOLS):
        length = getattr(type(value), "__len__", None)
        if length is None or hasattr(type(value), "__bool__"):
            return bool(value)
        return truth(length(value) != 0)
    test = value if isinstance(value, torch.SymBool) else value != 0
    if statically_known_true(test):
        return True
    return False if statically_known_true(torch.sym_not(test)) else test


def equal(one: Any, other: Any) -> Any:
    """`one == other`, where these may be shapes."""
    kinds = next((k for k in ((tuple, torch.Size), (list,)) if type(one) in k), ())
    if type(other) not in kinds or not any(isinstance(v, SYMBOLS) for v in (*one, *other)):
        return NotImplemented
    return len(one) == len(other) and _any_is(False, map(operator.eq, one, other))


def _any_is(wanted: bool, values: Iterable[Any]) -> Any:
    """`any` if `wanted` is true, and `all` if not."""
    open_tests = []
    for test in map(truth, values):
        if test is wanted:
            return wanted
        if not isinstance(test, bool):
            open_tests.append(test)
    if any(isinstance(test, Tensor) for test in open_tests):
        open_tests = [torch.as_tensor(test) for test in open_tests]
    join = operator.or_ if wanted else operator.and_
    return functools.reduce(join, open_tests) if open_tests else not wanted


def call(function: Callable[..., Any], *args: Any) -> Any:
    value = args[0]
    if function is isinstance:
        plain = _PLAIN.get(type(value))
        return isinstance(*args) or (plain is not None and isinstance(plain(), args[1]))
    for plain, stand_in in BUILTINS.items():
        if function is plain or function is getattr(
            builtins, plain.__name__
        ):  # as torch has it now
            return stand_in(*args)
    if len(args) > 1:
        return function(*args)
    if function is any or function is all:
        return _any_is(function is any, value)
    if function is bool:
        return truth(value)
    if type(value) in (list, tuple) and function in _CONSTRUCTORS:
        return torch.tensor(value, dtype=_CONSTRUCTORS[function])
    takes_number = function in (int, float, math.sqrt, math.ceil, math.floor)
    if takes_number and isinstance(value, Tensor):
        value = (value.long() if value.dtype == torch.bool else value).item()
    if not isinstance(value, SYMBOLS):
        return function(value)
    if isinstance(value, torch.SymBool):
        value = torch.full((), value, dtype=torch.int64).item()
    if function is int:
        return value if isinstance(value, torch.SymInt) else math.trunc(value)
    if function is float:
        return torch.sym_float(value)
    if function in (math.sqrt, np.sqrt):
        return torch.sym_float(value) ** 0.5
    if function in _ON_TENSORS:
        return _ON_TENSORS[function](torch.full((), value, dtype=torch.float64)).item()
    if function in _ROUNDINGS:
        return value if isinstance(value, torch.SymInt) else _ROUNDINGS[function](value)
    return function(value)


def keep_ratios_exact(patcher: Patcher) -> None:
    """`ceil(height / 32)` in integers: no runtime rounds it, and the tracer can simplify it."""
    divide = unpatched(torch.SymInt.__truediv__)

    def ratio(top: Any, bottom: Any) -> Any:
        result = divide(top, bottom)
        bottom = int(bottom) if isinstance(bottom, float) and bottom.is_integer() else bottom
        is_whole = isinstance(bottom, (int, torch.SymInt)) and isinstance(result, torch.SymFloat)
        if is_whole and statically_known_true(top >= 0) and statically_known_true(bottom >= 0):
            result.d2trace_ratio = top, bottom
        return result

    def rounding(name: str) -> Callable[[Any], Any]:
        stock = unpatched(getattr(torch.SymFloat, name))

        def rounded(value: Any) -> Any:
            if not hasattr(value, "d2trace_ratio"):
                return stock(value)
            top, bottom = value.d2trace_ratio
            return (top + bottom - 1 if name == "__ceil__" else top) // bottom

        return rounded

    patcher.patch(torch.SymInt, "__truediv__", ratio)
    for name in ("__ceil__", "__floor__", "__trunc__"):
        patcher.patch(torch.SymFloat, name, rounding(name))
    for kind in SYMBOLS:
        patcher.patch(kind, "__deepcopy__", lambda value, _memo: value, default=lambda v, _: v)
