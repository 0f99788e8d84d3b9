"""The items of a list whose length has no value yet, in one tensor for each of their leaves."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import fresh_size, require
from d2trace.capture.own_code.branches.heap import Heap
from d2trace.capture.own_code.branches.views import note_views
from d2trace.capture.own_code.findings import findings_now
from d2trace.capture.own_code.loops.outlines import (
    NUMBERS,
    Outline,
    Unfit,
    dtype_of_number,
    holding,
    inner_outlines,
    put_together,
    taken_apart,
)
from d2trace.capture.own_code.numbers import as_bool
from d2trace.tracing.source import own_place
from d2trace.tracing.torch_private.shape_env import expression

_UNLIKE = "items that are not all of one kind"
SEGMENT_KEYS = ("id", "isthing", "category_id")
# Things and stuff have other keys. In one list, each keeps only those that the graph returns.
_SEGMENT = Outline(Mapping, (*SEGMENT_KEYS, "instance_id"), (None,) * 4)
_NO_INSTANCE = -1


@dataclass(frozen=True, eq=False)
class Column:
    """One leaf of every item. A first size of None differs from item to item."""

    dtype: torch.dtype
    sizes: tuple[Any, ...] = ()
    is_number: bool = False
    type_varies: bool = False

    @classmethod
    def of(cls, leaf: Any) -> "Column":
        if isinstance(leaf, Tensor):
            return cls(leaf.dtype, tuple(leaf.shape))
        return cls(dtype_of_number(leaf), (), True, hasattr(leaf, "d2trace_type_varies"))

    @property
    def is_ragged(self) -> bool:
        return bool(self.sizes) and self.sizes[0] is None

    def with_(self, other: "Column") -> "Column":
        if self.is_number and other.is_number:
            varies = self.type_varies or other.type_varies or self.dtype != other.dtype
            dtype = max(self.dtype, other.dtype, key=list(NUMBERS).index)
            return Column(dtype, (), True, varies)
        if self.key()[:3] != other.key()[:3]:
            raise Unfit(_UNLIKE)
        return self._without([a != b for a, b in zip(self.key()[3], other.key()[3])])

    def within(self, known: Collection[Any]) -> "Column":
        """With only the sizes that can be said in the `known` symbols."""
        sizes = self.key()[3]
        return self._without([n is not None and not n.free_symbols <= {*known} for n in sizes])

    def _without(self, differs: list[bool]) -> "Column":
        if any(differs[1:]):
            raise Unfit("tensors whose sizes differ past their first axis")
        return replace(self, sizes=(None, *self.sizes[1:])) if any(differs) else self

    def key(self) -> tuple[Any, ...]:
        sizes = [None if size is None else expression(size) for size in self.sizes]
        return self.dtype, self.is_number, len(sizes), sizes, self.type_varies

    def value(self, tensor: Tensor) -> Any:
        """What the model gets for one row."""
        if not self.is_number:
            return tensor
        number = as_bool(tensor) if self.dtype == torch.bool else tensor.item()
        if self.type_varies:
            number.d2trace_type_varies = True
        return number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Column) and self.key() == other.key()


@dataclass(frozen=True)
class Layout:
    outline: Any
    columns: tuple[Column, ...]

    @classmethod
    def of(cls, items: "Items") -> "Layout":
        """One that holds all of `items`, of which there is at least one."""
        if isinstance(items, Rows):
            return items.layout
        parts = map(taken_apart, items)
        layouts = [cls(outline, tuple(map(Column.of, leaves))) for outline, leaves in parts]
        if not layouts[0].columns:
            raise Unfit("items that hold neither tensors nor numbers")
        return reduce(cls.with_, layouts)

    @classmethod
    def for_all(cls, *lists: "Items") -> "Layout":
        if not (layouts := [cls.of(one) for one in lists if one]):
            raise Unfit("a look-up among no items")
        return reduce(cls.with_, layouts)

    def with_(self, other: "Layout") -> "Layout":
        if self.outline != other.outline:
            self, other = self._of_segments(), other._of_segments()
        return Layout(self.outline, tuple(map(Column.with_, self.columns, other.columns)))

    def _of_segments(self) -> "Layout":
        named = self.by_key(self.columns)
        if not named.keys() >= {*SEGMENT_KEYS}:
            raise Unfit(_UNLIKE)
        return Layout(_SEGMENT, tuple(named.get(k, Column.of(_NO_INSTANCE)) for k in _SEGMENT.keys))

    def by_key(self, values: Sequence[Any]) -> dict[Any, Any]:
        """`values`, one for each column. Empty unless the items are dicts of single numbers."""
        is_dict = getattr(self.outline, "kind", None) in (dict, Mapping)
        if not is_dict or any(column.sizes for column in self.columns):
            return {}
        parts = zip(self.outline.keys, self.outline.parts)
        leaves = [key if one is part else None for key, part in parts for one in _leaves_of(part)]
        return {key: value for key, value in zip(leaves, values) if key is not None}

    def within(self, known: Collection[Any]) -> "Layout":
        for part in inner_outlines(self.outline):
            if any(
                not size.free_symbols <= {*known} for size in getattr(part, "sizes", None) or ()
            ):
                raise Unfit("instances of images of different sizes")
        return Layout(self.outline, tuple(column.within(known) for column in self.columns))

    @property
    def size(self) -> int:
        """How many tensors its rows have."""
        return sum(1 + column.is_ragged for column in self.columns)


class Rows:
    """Never changed. Each column has its leaves stacked; or joined, and then their lengths."""

    def __init__(self, layout: Layout, tensors: Sequence[Tensor]) -> None:
        self.layout, self.tensors = layout, list(tensors)

    @classmethod
    def __torch_function__(cls, *_args: Any, **_options: Any) -> Any:
        """With this, torch lets a list that holds rows get as far as `torch_calls`."""
        return NotImplemented

    @classmethod
    def of(cls, items: "Items", layout: Layout | None = None) -> "Rows":
        layout, tensors = layout or Layout.of(items), []
        if layout.outline is _SEGMENT:
            items = _as_segments(items)
        if isinstance(items, Rows):
            for column, (old, data, lengths) in zip(layout.columns, items.columns()):
                if column.is_ragged and not old.is_ragged:
                    lengths = torch.full((data.shape[0],), data.shape[1], dtype=torch.int64)
                    data = data.flatten(0, 1)
                tensors += [data if data.dtype == column.dtype else data.to(column.dtype)]
                tensors += [lengths] * column.is_ragged
            return cls(layout, tensors)
        keep_as_they_are(items)
        leaves = [taken_apart(item)[1] for item in items]
        for place, column in enumerate(layout.columns):
            tensors += _tensors_for(column, [own[place] for own in leaves])
        return cls(layout, tensors)

    def columns(self) -> Iterator[tuple[Column, Tensor, Any]]:
        tensors = iter(self.tensors)
        for column in self.layout.columns:
            yield column, next(tensors), next(tensors) if column.is_ragged else None

    @property
    def count(self) -> Any:
        return self.tensors[self.layout.columns[0].is_ragged].shape[0]

    def followed_by(self, more: "Items") -> "Rows":
        layout = Layout.for_all(self, more)
        parts = zip(Rows.of(self, layout).tensors, Rows.of(more, layout).tensors)
        return Rows(layout, [_joined(torch.cat, list(pair)) for pair in parts])

    def item(self, index: Any) -> Any:
        """`index` is known to be in range."""
        if self.layout.outline is _SEGMENT:
            raise Unfit("reading back segments whose keys differ")
        leaves = []
        for column, data, lengths in self.columns():
            if lengths is None:
                leaves.append(column.value(row_of(data, index)))
                continue
            before = (lengths * (torch.arange(lengths.shape[0]) < index)).sum(0)
            start, length = fresh_size(before), fresh_size(row_of(lengths, index))
            require(start <= data.shape[0])
            require(start + length <= data.shape[0])
            leaves.append(data.narrow(0, start, length))
        keep_as_they_are([item := put_together(self.layout.outline, iter(leaves))])
        return item

    def chosen(self, places: Tensor) -> "Rows":
        if any(column.is_ragged for column in self.layout.columns):
            raise Unfit("a part of a list of tensors of different lengths")
        tensors = [data.index_select(0, places) for data in self.tensors]
        note_views(tensors, self.tensors)
        return Rows(self.layout, tensors)

    def part(self, place: int) -> "Rows":
        """Of items that are pairs: their first or second members."""
        outlines = self.layout.outline.parts
        middle = len(_leaves_of(outlines[0]))
        first = Layout(outlines[0], self.layout.columns[:middle])
        if not place:
            return Rows(first, self.tensors[: first.size])
        return Rows(Layout(outlines[1], self.layout.columns[middle:]), self.tensors[first.size :])

    def scalars(self) -> Tensor:
        """The one column of items that are each a number, or a tensor with no axes."""
        if self.layout.outline is not None or self.layout.columns[0].sizes:
            raise Unfit("items that are no numbers")
        return self.tensors[0]


Items = Rows | Sequence[Any]


def _leaves_of(outline: Any) -> list[None]:
    return [one for one in inner_outlines(outline) if one is None]


def _as_segments(items: Items) -> Items:
    if not isinstance(items, Rows):
        keep_as_they_are(items)
        return [{key: item.get(key, _NO_INSTANCE) for key in _SEGMENT.keys} for item in items]
    named, none = items.layout.by_key(items.tensors), torch.full((items.count,), _NO_INSTANCE)
    return Rows(items.layout._of_segments(), [named.get(key, none) for key in _SEGMENT.keys])


def items_in(contents: Any) -> Items:
    """For `contents_of` a list or a dict, whose items are pairs."""
    if isinstance(first := next(iter(contents), None), Rows):
        return first
    return list(contents.items() if isinstance(contents, dict) else contents)


def contents_for(kind: type, rows: Rows) -> Any:
    return {rows: rows} if issubclass(kind, dict) else [rows]


def row_of(tensor: Tensor, index: Any) -> Tensor:
    require(index >= 0)
    require(index < tensor.shape[0])
    return tensor.select(0, index)


def keep_as_they_are(items: Sequence[Any]) -> None:
    """Rows hold copies, so the model must not go on to change an object among the items."""
    if (findings := findings_now()) and (saved := Heap(items).saved):
        findings.copied.append((saved, own_place()))


def _tensors_for(column: Column, leaves: list[Any]) -> list[Tensor]:
    if column.is_ragged:
        lengths = _tensors_for(Column(torch.int64, (), True), [leaf.shape[0] for leaf in leaves])
        nothing = 0, *column.sizes[1:]
        data = _joined(torch.cat, leaves) if leaves else torch.zeros(nothing, dtype=column.dtype)
        return [data, *lengths]
    if not leaves:
        return [torch.zeros((0, *column.sizes), dtype=column.dtype)]
    if not column.is_number:
        return [_joined(torch.stack, leaves)]
    if all(type(leaf) in (bool, int, float) for leaf in leaves):
        return [torch.tensor(leaves, dtype=column.dtype)]
    return [torch.stack([holding(leaf, column.dtype) for leaf in leaves])]


def _joined(join: Any, parts: list[Tensor]) -> Tensor:
    """A list holds the very tensors that were put in it."""
    whole = join(parts)
    note_views([whole] * len(parts), parts)
    return whole
