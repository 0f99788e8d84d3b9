"""Symbolic sizes under torch.export. Every function here also works on plain integers."""

from typing import Any

import torch

from d2trace.tracing.torch_private import check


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
    check(size >= low)
    if high is not None:
        check(size <= high)
    if low >= 1 and isinstance(size, torch.SymInt):
        _noted(size.node.shape_env, "sides").update(size.node.expr.free_symbols)
    return size


def _noted(sizes: Any, kind: str) -> set[Any]:
    return vars(sizes).setdefault(f"d2trace_{kind}", set())


def content_symbols(value: Any) -> set[Any]:
    """The symbols in a number that depend on what an image shows, and not only on its size."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return set()
    symbols = value.node.expr.free_symbols - _noted(value.node.shape_env, "sides")
    return set(filter(value.node.shape_env.is_unbacked_symint, symbols)) | {
        symbol for symbol in symbols if not symbol.is_integer
    }


def note_rows(result: Any) -> None:
    """Remember which symbols count the rows of a tensor that a torch function has given."""
    for tensor in result if isinstance(result, (tuple, list)) else (result,):
        rows = tensor.shape[0] if isinstance(tensor, torch.Tensor) and tensor.ndim else 0
        if found := content_symbols(rows):
            row_symbols(tensor.fake_mode.shape_env).update(found)


def row_symbols(sizes: Any) -> set[Any]:
    return _noted(sizes, "rows")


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
    check(condition)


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


def convolved_shape(
    x: torch.Tensor,
    weight: torch.Tensor,
    _bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> list[Any]:
    def per_axis(values: Any) -> list[int]:
        return list(values) * (weight.ndim - 2) if len(values) == 1 else list(values)

    sides = []
    geometry = map(per_axis, (stride, padding, dilation, extra))
    for side, kernel, step, pad, gap, more in zip(x.shape[2:], weight.shape[2:], *geometry):
        reach = gap * (kernel - 1) + 1 - 2 * pad
        sides.append((side - 1) * step + reach + more if transposed else (side - reach) // step + 1)
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    return [x.shape[0], channels, *sides]
