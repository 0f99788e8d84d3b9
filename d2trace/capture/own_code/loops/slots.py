"""What a loop hands from round to round: each value as tensors, of a kind that fits every round."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import require
from d2trace.capture.own_code.loops.outlines import (
    Unfit,
    dtype_of_number,
    holding,
    kind_of,
    put_together,
    taken_apart,
)
from d2trace.capture.own_code.loops.rows import Column, Items, Layout, Rows
from d2trace.tracing.torch_private import statically_known_true
from d2trace.tracing.torch_private.shape_env import expression


@dataclass(frozen=True)
class _Leaf:
    column: Column  # with no sizes: the loop sees to those
    rank: int = 0
    is_count: bool = False  # a number that is never negative

    @classmethod
    def of(cls, leaf: Any) -> "_Leaf":
        if isinstance(leaf, Tensor):
            return cls(Column(leaf.dtype), leaf.ndim)
        is_whole = dtype_of_number(leaf) == torch.int64
        return cls(Column.of(leaf), 0, is_whole and statically_known_true(leaf >= 0))


class Slot:
    """A variable, an attribute or an entry. `first` is its value before the loop."""

    def __init__(self, first: Any) -> None:
        self.first = first
        self.outline, self.starts = taken_apart(first)
        self.leaves = list(map(_Leaf.of, self.starts))

    def widen(self, value: Any, _known: Collection[Any]) -> bool:
        """So that it can hold `value` too. Returns whether it could not before."""
        outline, ends = taken_apart(value)
        if outline != self.outline:
            raise Unfit(self._unlike(self.first, value))
        before, self.leaves = self.leaves, list(map(self._wider, self.leaves, self.starts, ends))
        return before != self.leaves

    def _wider(self, leaf: _Leaf, start: Any, end: Any) -> _Leaf:
        new = _Leaf.of(end)
        if leaf.column.is_number and new.column.is_number:
            return _Leaf(leaf.column.with_(new.column), 0, leaf.is_count and new.is_count)
        if leaf == new:
            return leaf
        # As in `total = 0`, and then `total += tensor`.
        number, tensor = (start, new) if leaf.column.is_number else (end, leaf)
        dtype = tensor.column.dtype
        fits = {bool: True, int: dtype != torch.bool, float: dtype.is_floating_point}
        if fits.get(type(number)) and not tensor.rank:
            return tensor
        raise Unfit(self._unlike(start, end))

    @staticmethod
    def _unlike(first: Any, later: Any) -> str:
        if kind_of(first) == kind_of(later):
            return f"{kind_of(first)} of another form after a round"
        return f"{kind_of(first)} before it, and {kind_of(later)} after a round"

    def tensors(self, value: Any) -> list[Tensor]:
        pairs = zip(self.leaves, taken_apart(value)[1])
        return [v if isinstance(v, Tensor) else holding(v, leaf.column.dtype) for leaf, v in pairs]

    def value(self, tensors: Iterator[Tensor]) -> Any:
        leaves = [leaf.column.value(next(tensors)) for leaf in self.leaves]
        for leaf, number in zip(self.leaves, leaves):
            if leaf.is_count:
                require(number >= 0)
        return put_together(self.outline, iter(leaves))


class RowsSlot:
    """All the items of a list or a dict."""

    def __init__(self, first: Items) -> None:
        self.first, self.layout = first, Layout.of(first) if first else None

    def widen(self, value: Items, known: Collection[Any]) -> bool:
        layouts = [Layout.of(value)] if value else []
        layouts += [self.layout] if self.layout else []
        before, self.layout = self.layout, layouts[-1].with_(layouts[0]).within(known)
        return before != self.layout

    def tensors(self, value: Items) -> list[Tensor]:
        return Rows.of(value, self.layout).tensors

    def value(self, tensors: Iterator[Tensor]) -> Rows:
        assert self.layout is not None
        return Rows(self.layout, [next(tensors) for _ in range(self.layout.size)])


def is_as_before(first: Any, later: Any) -> bool:
    if first is later:
        return True
    if type(first) in (tuple, torch.Size) and type(later) in (tuple, torch.Size):
        return len(first) == len(later) and all(map(is_as_before, first, later))
    if dtype_of_number(first) and dtype_of_number(first) == dtype_of_number(later):
        return expression(first) == expression(later)
    return type(first) is type(later) is str and first == later


def free_axes(
    known: dict[Any, int], places: Sequence[Any], *states: Sequence[Tensor]
) -> dict[Any, int]:
    """The axes whose size changes, each with a number that those share which stay equal.

    `states` are the tensors before the loop, at the start of a round, and at its end.
    """
    groups: dict[Any, int] = {}
    found = {}
    for place, *tensors in zip(places, *states):
        for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors))):
            first, _, last = map(expression, sizes)
            if (place, axis) in known or not statically_known_true(sizes[1] == sizes[2]):
                group = known.get((place, axis)), first, last
                found[place, axis] = groups.setdefault(group, len(groups))
    return found
