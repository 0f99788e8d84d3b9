"""`keep.any()` and `keep.sum() == 0` as tests on the number of rows that `x[keep]` has.

The tracer then knows on which side of a branch there are none.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import version_of

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def follow(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Note how `result` follows from a mask's count, if the torch function `name` says so."""
    if kwargs or not args or not isinstance(source := args[0], Tensor):
        return
    name = name.removeprefix("__").removesuffix("__")
    if name in ("sum", "any") and len(args) == 1 and source.dtype == torch.bool:
        if source.ndim == 1:  # listing the pixels of a mask would take long
            count = _unless_changed(source, lambda: source.nonzero().shape[0])
            _note(result, count if name == "sum" else _compared(count, operator.gt, 0))
    elif name in _COMPARISONS and hasattr(source, "d2trace_count") and type(args[1]) is int:
        _note(result, _compared(source.d2trace_count, getattr(operator, name), args[1]))


def as_count(tensor: Tensor) -> Any:
    """The tensor's value in terms of a count, or None. Asking puts the count into the graph."""
    return tensor.d2trace_count() if hasattr(tensor, "d2trace_count") else None


def _note(result: Tensor, value: Callable[[], Any]) -> None:
    result.d2trace_count = _unless_changed(result, value)


def _unless_changed(tensor: Tensor, value: Callable[[], Any]) -> Callable[[], Any]:
    version = version_of(tensor)
    return lambda: value() if version_of(tensor) == version else None


def _compared(value: Callable[[], Any], comparison: Any, other: int) -> Callable[[], Any]:
    return lambda: None if (count := value()) is None else comparison(count, other)
