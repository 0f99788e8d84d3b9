"""What a `for` goes through, where the number of its items has no value yet."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import fresh_size, require, upper_bound
from d2trace.capture.own_code.findings import findings_now
from d2trace.capture.own_code.known_values import known_number
from d2trace.capture.own_code.loops.containers import OpenList, View, rows_in
from d2trace.capture.own_code.loops.outlines import Unfit
from d2trace.capture.own_code.loops.rows import Rows, keep_as_they_are, row_of
from d2trace.tracing.torch_private import FakeTensor

_ITERATORS = (enumerate, zip, type(iter([0])), type(iter((0,))), type(iter(range(0))))


@dataclass(eq=False)
class Rounds:
    """Stands for a `range`, or for an iterator. Only `for` and the functions below can use it."""

    count: Any
    item: Callable[[Any], Any]
    sources: list[tuple[Any, Rows]] = field(default_factory=list)  # containers, as they were
    is_iterator: bool = False
    is_spent: bool = False
    is_skipped: bool = False  # by a twin, whose loop stays as it is and has no round

    def __iter__(self) -> Iterator[Any]:
        if findings := findings_now():
            findings.add("count")
        return iter([self.item(0)])

    def __len__(self) -> Any:
        if self.is_iterator:
            raise TypeError("an iterator has no len()")
        return self.count

    def __bool__(self) -> bool:
        return self.is_iterator or bool(self.count != 0)

    def __eq__(self, _other: object) -> bool:
        raise TypeError("a range whose length differs from image to image cannot be compared")


def is_open(size: Any) -> bool:
    """Whether it is a number that may have several values here."""
    if not isinstance(size, torch.SymInt):
        return False
    most, depth = upper_bound(size), upper_bound(-size)
    return most is None or depth is None or most != -depth


def has_open_length(items: Any) -> bool:
    if isinstance(tensor := _tensor_of(items), Tensor):
        return bool(tensor.ndim) and is_open(tensor.shape[0])
    return isinstance(items, Rounds) or rows_in(items) is not None


def _tensor_of(items: Any) -> Any:
    """detectron2's `Boxes` yield the rows of theirs."""
    method: Any = getattr(type(items), "__iter__", None)
    is_boxes = str(getattr(method, "__module__", "")).startswith("detectron2.structures")
    return items.tensor if is_boxes and method.__qualname__.endswith("Boxes.__iter__") else items


def _sequences_in(items: Any) -> list[Any]:
    """What a loop of a fixed length goes through. An empty one stands for what cannot be seen."""
    if type(items) in _ITERATORS:
        parts = (part for part in items.__reduce__()[1] if not isinstance(part, int))
        return [sequence for part in parts for sequence in _sequences_in(part)]
    is_plain = type(items) in (range, list, tuple) or isinstance(items, Tensor) and items.ndim
    return [items if is_plain else ()]


def fixed_length(items: Any) -> int:
    """0 unless `of_fixed` can take it."""
    lengths = (
        one.shape[0] if isinstance(one, Tensor) else len(one) for one in _sequences_in(items)
    )
    return min((length if type(length) is int else 0 for length in lengths), default=0)


def of_fixed(items: Any) -> Rounds:
    if isinstance(items, range):
        return Rounds(len(items), lambda index: items.start + index * items.step)
    keep_as_they_are([one for one in _sequences_in(items) if type(one) is list])
    return rounds_of(items if isinstance(items, Tensor) else list(items))


def rounds_of(items: Any) -> Rounds:
    """Uses up an iterator."""
    if isinstance(items, Rounds):
        if items.is_spent:
            raise Unfit("a second pass through an iterator")
        items.is_spent = items.is_iterator
        if (findings := findings_now()) and items.is_iterator:
            findings.spent.append(items)
        return items
    if isinstance(tensor := _tensor_of(items), Tensor):
        return Rounds(tensor.shape[0], functools.partial(row_of, tensor))
    if (rows := rows_in(items)) is not None:
        owner = items.owner if isinstance(items, View) else items
        sources: Any = [(owner, rows_in(owner))]
        return Rounds(rows.count, (rows.part(0) if isinstance(items, dict) else rows).item, sources)
    if type(items) not in (list, tuple, range, OpenList):
        raise Unfit(f"a {type(items).__name__} beside it")
    return Rounds(len(items), Rows.of(list(items)).item)


def of_range(*bounds: Any) -> Any:
    bounds = tuple(map(_as_number, bounds))
    if not any(map(is_open, bounds)):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not all(isinstance(one, (int, torch.SymInt)) for one in bounds):
        raise TypeError("range takes whole numbers")
    if isinstance(step, torch.SymInt) and (upper_bound(-step) or 0) >= 0:
        raise Unfit("a `range` whose step may be zero or negative")
    span, stride = (
        (start - stop, -step) if isinstance(step, int) and step < 0 else (stop - start, step)
    )
    count = span if isinstance(stride, int) and stride == 1 else (span + stride - 1) // stride
    depth = upper_bound(-count)
    count = count if depth is not None and depth <= 0 else torch.sym_max(count, 0)
    return Rounds(count, lambda index: start + index * step)


def _as_number(bound: Any) -> Any:
    if not isinstance(bound, FakeTensor) or bound.is_floating_point() or bound.constant is not None:
        return bound
    return bound.long().item() if (known := known_number(bound)) is None else known


def of_split(tensor: Any, size: Any, dim: int = 0) -> Rounds | None:
    """None where the number of pieces is known. No rows still make one."""
    if not isinstance(tensor, FakeTensor) or type(size) is not int or size < 1:
        return None
    length = tensor.shape[dim]
    if not is_open(count := torch.sym_max((length + size - 1) // size, 1)):
        return None

    def piece(index: Any) -> Tensor:
        start = fresh_size(index * size)
        rows = fresh_size(torch.sym_min(length - start, size), 0, max(size, 2))
        require(start <= length)
        require(start + rows <= length)
        return tensor.narrow(dim, start, rows)

    return Rounds(count, piece)


def of_enumerate(iterable: Any, start: Any = 0) -> Rounds:
    inner = rounds_of(iterable)
    return Rounds(inner.count, lambda n: (n + start, inner.item(n)), inner.sources, True)


def of_reversed(items: Any) -> Rounds:
    inner = rounds_of(items.flip(0) if isinstance(items, Tensor) else items)
    if isinstance(items, Tensor):  # torch gives a copy
        return Rounds(inner.count, inner.item, [], True)
    return Rounds(inner.count, lambda n: inner.item(inner.count - 1 - n), inner.sources, True)


def of_zip(*all_items: Any, strict: bool = False) -> Rounds:
    parts = list(map(rounds_of, all_items))
    counts = list({str(one.count): one.count for one in parts}.values())
    if strict and len(counts) > 1:
        raise Unfit("a strict `zip` of lengths that may differ")
    sources = [source for one in parts for source in one.sources]
    count = functools.reduce(torch.sym_min, counts)
    return Rounds(count, lambda n: tuple(one.item(n) for one in parts), sources, True)
