"""Small integer tensors that are made of sizes remember them, so that they can be sizes again.

Nothing is guessed: each operator is recorded as usual, and repeated here on the symbols.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from d2trace.capture.graph.shapes import version_of
from d2trace.tracing.torch_private import pytree

_MOST = 256
_WHOLE = (int, torch.SymInt, torch.SymBool)
_EXACT = (torch.int64, torch.int32, torch.bool)


def known(tensor: Any) -> np.ndarray | None:
    """The elements, as an array of Python and symbolic integers."""
    values, version = getattr(tensor, "d2trace_values", (None, None))
    return values if values is not None and version == version_of(tensor) else None


def known_number(tensor: Tensor) -> Any:
    values = known(tensor)
    return values.item() if values is not None and values.size == 1 else None


def _array(values: Any) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, (list, tuple)):
        return np.stack([_array(value) for value in values])
    array = np.empty((), object)
    array[()] = values
    return array


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda one, other: np.frompyfunc(function, 2, 1)(_array(one), _array(other))


def _reduced(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: np.frompyfunc(function, 2, 1).reduce(x, dim)


def _same(x: Any, *_args: Any, **_options: Any) -> Any:
    return x


def _quotient(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    return _each(operator.floordiv)(x, y) if rounding_mode == "floor" else None


_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "pow", "eq", "ne", "lt", "le", "gt", "ge")
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("tensor", "as_tensor", "to", "long", "int", "cpu", "clone", "detach"), _same),
    **dict.fromkeys(("contiguous", "view", "reshape", "flatten", "squeeze", "unsqueeze"), _same),
    **{name: _each(getattr(operator, name)) for name in _ARITHMETIC},
    "rsub": _each(lambda x, y: y - x),
    "floor_divide": _each(operator.floordiv),
    "div": _quotient,
    "getitem": operator.getitem,
    "unbind": lambda x, dim=0: list(np.moveaxis(x, dim, 0)),
    "flip": lambda x, dims: np.flip(x, dims),
    "cat": lambda parts, dim=0: np.concatenate(parts, dim),
    "stack": lambda parts, dim=0: np.stack(parts, dim),
    "cumsum": lambda x, dim: np.cumsum(x, dim),
    "sum": _reduced(operator.add),
    "prod": _reduced(operator.mul),
    "max": lambda x: functools.reduce(torch.sym_max, x.flat),
    "min": lambda x: functools.reduce(torch.sym_min, x.flat),
}
_RULES |= {"radd": _RULES["add"], "rmul": _RULES["mul"]}


def follow(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Note what `result` holds, if that follows from the arguments of the torch function `name`."""
    results = result if isinstance(result, tuple) else (result,)
    if not results or not all(map(_is_small, results)):
        return
    if name in ("zeros", "new_zeros", "ones", "new_ones"):
        values = np.full(result.shape, int(name.endswith("ones")), object)
    elif name in ("full", "new_full", "scalar_tensor") and args and isinstance(args[-1], _WHOLE):
        if result.dtype == torch.bool and not isinstance(args[-1], (bool, torch.SymBool)):
            return
        values = np.broadcast_to(_array(args[-1]), result.shape)
    elif (values := _repeat(name, args, kwargs, results[0].dtype)) is None:
        return
    for tensor, own in zip(results, values if isinstance(result, tuple) else [values]):
        tensor.d2trace_values = _array(own).reshape(tensor.shape), version_of(tensor)


def _repeat(name: str, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    # An in-place operator has a trailing underscore, and no rule.
    rule = _RULES.get(name.removeprefix("__").removesuffix("__"))
    leaves = pytree.tree_leaves((args, kwargs))
    if rule is None or not args or any(isinstance(v, (float, torch.SymFloat)) for v in leaves):
        return None
    if any(isinstance(leaf, Tensor) and known(leaf) is None for leaf in leaves):
        return None
    if any(isinstance(leaf, Tensor) and leaf.dtype == torch.bool for leaf in leaves):
        return None
    if dtype == torch.bool and name.strip("_") not in _ARITHMETIC:
        return None
    args, kwargs = pytree.tree_map_only(Tensor, known, (args, kwargs))
    if name == "__getitem__" and not all(map(_is_plain_index, pytree.tree_leaves(args[1]))):
        return None
    try:
        values = rule(*args, **kwargs)
        whole = values is not None and all(isinstance(v, _WHOLE) for v in _array(values).flat)
    except (TypeError, ValueError):  # a form of the call that the rule does not have
        return None
    return values if whole else None


def _is_plain_index(index: Any) -> bool:
    parts = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
    return all(part is None or part is Ellipsis or type(part) is int for part in parts)


def _is_small(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in _EXACT:
        return False
    return all(isinstance(size, int) for size in value.shape) and 0 < value.numel() <= _MOST
