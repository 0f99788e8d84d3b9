"""Symbolic sizes under torch.export. Every function here also works on plain integers."""

from typing import Any

import torch


def fresh_size(value: Any, low: int = 0, high: int | None = None) -> Any:
    """`value`, a size or a one-element tensor, as a new symbol with no example value.

    A new symbol keeps later shape expressions short. And as it has no example value, code that
    branches on it fails to trace, instead of having one branch baked in.
    """
    if isinstance(value, int):
        return value
    if not isinstance(value, torch.Tensor):
        value = torch.full((), value, dtype=torch.int64)
    size = torch.ops.aten.item.default(value)  # the method would give back a known size
    torch._check(size >= low)
    if high is not None:
        torch._check(size <= high)
    return size


def round_up(size: Any, multiple: int) -> Any:
    """The next multiple, in a form whose divisibility the tracer can see."""
    if multiple <= 1:
        return size
    count = (size + multiple - 1) // multiple
    rounded = multiple * fresh_size(count, 1, max(upper_bound(count) or 2**31, 2))
    require(rounded - size >= 0)
    return rounded


def require(condition: Any) -> None:
    """Tell the tracer a fact about sizes; the graph checks it when it runs."""
    torch._check(condition)


def upper_bound(size: Any) -> int | None:
    """The largest value a size can take, or None where the tracer knows of no limit."""
    if isinstance(size, int):
        return size
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound.is_Integer and bound < 2**31 else None


def size_tensor(size: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.full((), size, dtype=torch.int64).to(dtype)


def version_of(tensor: torch.Tensor) -> int:
    """A counter that goes up whenever the tensor is changed in place."""
    return tensor._version
