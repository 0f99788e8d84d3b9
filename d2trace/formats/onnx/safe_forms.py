"""Operators that the ONNX exporter lacks or gets wrong, mostly for no rows, written in others."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.editing import aten
from d2trace.tracing.torch_private import check, statically_known_true

Function = Callable[..., Any]
# For an operator: whether its arguments call for another form, and that form.
FORMS: dict[Any, tuple[Function, Function]] = {}


def form_of(*targets: Any, when: Function = lambda *_: True) -> Callable[[Function], Function]:
    def declare(form: Function) -> Function:
        FORMS.update(dict.fromkeys(targets, (when, form)))
        return form

    return declare


def _has_mask(_x: Tensor, indices: list[Any]) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


@form_of(aten.index.Tensor, when=_has_mask)
def _index(x: Tensor, indices: list[Any]) -> Tensor:
    places: list[Any] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            found = index.nonzero()
            places += [found.select(1, axis) for axis in range(index.ndim)]
        else:
            places.append(index)
    return aten.index.Tensor(x, places)


@form_of(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return _index(x, [mask.expand(x.shape)])


def _count(flags: Tensor, dim: Any, keepdim: bool) -> Tensor:
    numbers = aten._to_copy.default(flags, dtype=torch.int64)
    return numbers.sum(list(range(flags.ndim)) if dim is None else dim, keepdim)


@form_of(aten.any.default, aten.any.dim, aten.any.dims, when=lambda x, *_: x.ndim)
def _any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The exporter's form is true for no elements."""
    return _count(x if x.dtype == torch.bool else x != 0, dim, keepdim) > 0


@form_of(aten.all.default, aten.all.dim, aten.all.dims, when=lambda x, *_: x.ndim)
def _all(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _count(x.logical_not(), dim, keepdim) == 0


def _may_be_empty(x: Tensor, *_rest: Any) -> bool:
    return not all(statically_known_true(size > 0) for size in x.shape)


@form_of(aten.mean.default, aten.mean.dim, when=_may_be_empty)
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """ONNX Runtime gives 0 for no elements, and torch gives NaN, which fails every comparison."""
    axes = dim or list(range(x.ndim))
    total = x.sum(axes, keepdim, dtype=dtype)
    return total / torch.full((), math.prod(x.shape[axis] for axis in axes), dtype=total.dtype)


def _has_no_axes(x: Tensor, axes: Any = (), *_rest: Any) -> bool:
    return bool(x.ndim) and not axes


@form_of(aten.amax.default, when=_has_no_axes)
def _largest(x: Tensor, _axes: Any = (), keepdim: bool = False) -> Tensor:
    return x.amax(list(range(x.ndim)), keepdim)


@form_of(aten.amin.default, when=_has_no_axes)
def _smallest(x: Tensor, _axes: Any = (), keepdim: bool = False) -> Tensor:
    return x.amin(list(range(x.ndim)), keepdim)


def _of_truths(target: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    """ONNX finds the largest and the smallest only among numbers."""
    result = target(aten._to_copy.default(x, dtype=torch.float32), *args, **options)
    return (result[0] > 0, result[1]) if isinstance(result, tuple) else result > 0


for _target in (aten.max.dim, aten.min.dim, aten.max.default, aten.min.default):
    FORMS[_target] = lambda x, *_: x.dtype == torch.bool, partial(_of_truths, _target)


@form_of(aten.sym_numel.default)
def _elements(x: Tensor) -> Any:
    return math.prod(x.shape)


@form_of(aten.type_as.default)
def _as_type_of(x: Tensor, other: Tensor) -> Tensor:
    """For the same type, the exporter would rename a buffer."""
    return aten._to_copy.default(x, dtype=other.dtype)


@form_of(aten.squeeze.dim, when=lambda x, dim: x.ndim and statically_known_true(x.shape[dim] != 1))
def _nothing_to_squeeze(x: Tensor, _dim: int) -> Tensor:
    """torch leaves such an axis, and ONNX refuses it."""
    return aten.alias.default(x)


@form_of(aten.chunk.default, when=lambda _x, count, *_: count == 1)
def _one_chunk(x: Tensor, *_args: Any, **_options: Any) -> list[Tensor]:
    return [aten.alias.default(x)]


@form_of(aten.isin.Tensor_Tensor)
def _among(x: Tensor, others: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = _any(x.unsqueeze(-1) == others.reshape(math.prod(others.shape)), x.ndim)
    return found.logical_not() if invert else found


@form_of(aten._unique2.default, when=lambda x, *flags: _may_be_empty(x) and not any(flags[1:]))
def _unique(x: Tensor, *_flags: Any) -> list[Tensor]:
    """OpenVINO passes over its own for no elements, and leaves the result with no shape."""
    places = torch.arange(count := math.prod(x.shape))
    ordered = x.reshape(count).sort()[0]
    is_first = (ordered != ordered.index_select(0, (places - 1).clamp(min=0))) | (places == 0)
    return [_index(ordered, [is_first]), places.new_zeros(0), places.new_zeros(0)]


@form_of(aten.median.default)
def _median(x: Tensor) -> Tensor:
    count = math.prod(x.shape)
    middle = torch.full((1,), (count - 1) // 2, dtype=torch.int64)
    return x.reshape(count).sort()[0].index_select(0, middle).reshape(())


@form_of(aten.repeat_interleave.self_Tensor, when=lambda _x, repeats, *_: repeats.ndim)
def _repeated(x: Tensor, repeats: Tensor, dim: int | None = None, **_options: Any) -> Tensor:
    x = x.reshape(math.prod(x.shape)) if dim is None else x
    repeats = repeats.expand(x.shape[dim or 0])
    total = repeats.sum(0).item()
    check(total >= 0)
    sources = _count(torch.arange(total).unsqueeze(1) >= repeats.cumsum(0), 1, False)
    return x.index_select(dim or 0, sources)
