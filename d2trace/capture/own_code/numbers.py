"""`int`, `ceil`, `type`, truth tests and the like, for numbers that have no value yet."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from d2trace.capture.own_code.branches.unread import notice_reads
from d2trace.capture.own_code.counts import as_count
from d2trace.capture.own_code.findings import findings_now
from d2trace.capture.own_code.known_values import known_number
from d2trace.capture.own_code.symbols import SYMBOLS, as_double, as_int, holds_symbols, may_be_nan
from d2trace.tracing.patcher import unpatched
from d2trace.tracing.torch_private import FakeTensor
from d2trace.tracing.torch_private.shape_env import is_known

_BUILTINS = dict(vars(builtins))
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
_OF_VALUES = {
    getattr(library, name): getattr(torch, name)
    for library in (math, np)
    for name in ("isnan", "isinf", "isfinite")
}
CONSTRUCTORS = {
    torch.Tensor: torch.float32,
    torch.FloatTensor: torch.float32,
    torch.LongTensor: torch.int64,
    torch.IntTensor: torch.int32,
}
# These ask what kind of thing their first argument is.
_ABOUT_TYPES = (isinstance, hasattr, callable, np.isscalar, np.ndim)
_OF_NUMBERS = (int, float, math.sqrt, math.ceil, math.floor, np.sqrt, *_ROUNDINGS, *_ON_TENSORS)
_OF_NUMBERS += tuple(_OF_VALUES)
_OF_TRUTHS = (any, all, bool, operator.truth)
_KNOWN = {id(one) for one in (type, id, *_ABOUT_TYPES, *_OF_NUMBERS, *_OF_TRUTHS, *CONSTRUCTORS)}


def _length(value: Any) -> Any:
    # The built-in insists on a plain int, which would fix the number of boxes.
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    return (
        value.__len__()
        if hasattr(type(value), "__len__") and not isinstance(value, type)
        else len(value)
    )


def _choice(plain: Any, of_sizes: Any, is_better: Any) -> Callable[..., Any]:
    def of_tensors(one: Tensor, other: Tensor) -> Tensor:
        return torch.where(is_better(other, one), other, one)  # beside NaN, Python keeps the first

    def choose(*args: Any, **kwargs: Any) -> Any:
        args = (list(args[0]),) if len(args) == 1 and isinstance(args[0], Iterator) else args
        values = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
        if kwargs or (values is args and len(args) == 1):
            return plain(*args, **kwargs)
        if any(isinstance(value, FakeTensor) for value in values):
            return functools.reduce(of_tensors, map(torch.as_tensor, values))
        if may_be_nan(*values):
            return functools.reduce(of_tensors, map(as_double, map(as_int, values))).item()
        if any(isinstance(value, (torch.SymInt, torch.SymFloat)) for value in values):
            chosen = functools.reduce(of_sizes, values)
            kinds = {_PLAIN.get(type(value), type(value)) for value in values}
            if len(kinds) > 1 or any(hasattr(value, "d2trace_type_varies") for value in values):
                chosen.d2trace_type_varies = True  # `max(x, 1)` is at times the int
            return chosen
        return plain(*args)

    return choose


BUILTINS: dict[Any, Callable[..., Any]] = {
    len: _length,
    min: _choice(min, torch.sym_min, operator.lt),
    max: _choice(max, torch.sym_max, operator.gt),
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
    if isinstance(test, bool):
        return test
    sizes, fact = test.node.shape_env, test.node.expr
    if is_known(sizes, fact):
        return True
    return False if is_known(sizes, sympy.Not(fact)) else test


def as_bool(test: Any) -> Any:
    """What `truth` gave, as the model may hold it: a tensor would not add or compare as a bool."""
    if not isinstance(test, Tensor):
        return test
    return torch.ops.aten.item.default(test.long()) != 0


def equal(one: Any, other: Any) -> Any:
    """`one == other`, where these may be shapes."""
    kinds = next((k for k in ((tuple, torch.Size), (list,)) if type(one) in k), ())
    if type(other) not in kinds or not any(isinstance(v, SYMBOLS) for v in (*one, *other)):
        return NotImplemented
    return len(one) == len(other) and _any_is(False, map(operator.eq, one, other))


def among(item: Any, items: Any) -> Any:
    """`item in items`, where either may hold symbols."""
    if isinstance(items, FakeTensor):
        return truth((items == item).any())
    if isinstance(item, torch.SymInt) and isinstance(items, range) and items.step == 1:
        return _any_is(False, [item >= items.start, item < items.stop])
    is_listed = type(items) in (tuple, torch.Size, list, set, frozenset, dict, range)
    if not is_listed or not (holds_symbols(item) or holds_symbols(list(items))):
        return NotImplemented
    tests = ((equal(item, one), one) for one in items)
    return _any_is(True, (item == one if same is NotImplemented else same for same, one in tests))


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


def is_traced(value: Any) -> bool:
    return isinstance(value, (FakeTensor, *SYMBOLS))


def plain_type(value: Any) -> type:
    """The type that `value` has when the model runs on a real image."""
    if isinstance(value, FakeTensor):
        return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else Tensor
    if type(value) in _PLAIN and hasattr(value, "d2trace_type_varies"):
        _refuse("asking for the type of")
    return _PLAIN.get(type(value), type(value))


def _refuse(what: str) -> None:
    if (findings := findings_now()) is not None:
        findings.add("symbol", what)


def is_builtin(function: Any, name: str) -> bool:
    # The second is as torch has it during a trace.
    return unpatched(function) is _BUILTINS[name] or function is getattr(builtins, name)


def stand_in_for(function: Any) -> Callable[..., Any] | None:
    """For a function that cannot be patched, and would not take a symbol for a number."""
    for plain, stand_in in BUILTINS.items():
        if is_builtin(function, plain.__name__):
            return stand_in
    return functools.partial(_call, function) if id(function) in _KNOWN else None


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or not args:
        return function(*args, **kwargs)
    notice_reads(value := args[0])
    if function in _ABOUT_TYPES and isinstance(value, SYMBOLS):
        asks_for_symbols = function is isinstance and isinstance(*args)
        return asks_for_symbols or function(plain_type(value)(), *args[1:])
    if len(args) > 1 or function in _ABOUT_TYPES:
        return function(*args)
    if function is type:
        return plain_type(value)
    if function is id and isinstance(value, SYMBOLS):
        _refuse("`id` of")
    if function in _OF_TRUTHS:
        return as_bool(_any_is(function is any, value) if function in (any, all) else truth(value))
    if type(value) in (list, tuple) and function in CONSTRUCTORS:
        return torch.tensor(value, dtype=CONSTRUCTORS[function])
    takes_number = function in (int, float, math.sqrt, math.ceil, math.floor, math.isnan)
    if takes_number and isinstance(value, Tensor):
        value = (value.long() if value.dtype == torch.bool else value).item()
    if not isinstance(value, SYMBOLS) or function not in _OF_NUMBERS:
        return function(value)
    value = as_int(value)
    if function is int:
        return math.trunc(value)
    if function is float:
        return torch.sym_float(value)
    if function in (math.sqrt, np.sqrt):
        return torch.sym_float(value) ** 0.5
    if function in _OF_VALUES:
        return as_bool(_OF_VALUES[function](as_double(value).float()))
    if function in _ON_TENSORS:
        return _ON_TENSORS[function](as_double(value)).item()
    return _ROUNDINGS[function](value)
