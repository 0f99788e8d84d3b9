"""Lists and dicts that a loop can fill with a number of items that has no value yet.

Each is the plain one until then, and from then on holds nothing but its `Rows`. Every method then
either has Python's meaning for the items, or is refused with the model's line.
"""

import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import fresh_size, size_tensor
from d2trace.capture.own_code.findings import findings_now
from d2trace.capture.own_code.loops.outlines import Unfit, dtype_of_number, holding
from d2trace.capture.own_code.loops.rows import Items, Layout, Rows, contents_for
from d2trace.capture.own_code.numbers import as_bool
from d2trace.capture.own_code.symbols import note_text
from d2trace.tracing.probes import assert_fx_safe

# These go through whatever the model holds, and mean the container itself.
_LOOK_INSIDE = (".heap", ".carried", ".symbols", ".boundaries", ".state")
_UNCHANGED = {"__class_getitem__", "__getattribute__", "__init__", "__new__", "__sizeof__"}
_UNCHANGED |= {"__hash__", "__doc__", "fromkeys"}
_NO_DEFAULT = object()


def rows_in(value: Any) -> Rows | None:
    """None for all but a container whose length has no value yet."""
    if isinstance(value, View):
        return rows_in(value.now())
    if not isinstance(value, Open):
        return None
    first = next(value.plain.__iter__(value), None)
    return first if isinstance(first, Rows) else None


def items_of(container: Any) -> Items:
    if (rows := rows_in(container)) is not None:
        return rows
    return list(dict.items(container) if isinstance(container, dict) else container)


def refuse(what: str) -> None:
    findings = findings_now()
    assert findings is not None
    findings.add("container", what)


def place_in(keys: Rows, key: Any) -> tuple[Tensor, Tensor]:
    """Which of `keys` equal `key`, and the first that does; their count if none does."""
    known = keys.scalars()
    if not isinstance(key, Tensor):
        if (dtype := dtype_of_number(key)) is None:
            raise Unfit(f"a search for a {type(key).__name__}")
        key = holding(key, dtype)
        known = known.double() if known.dtype == torch.int64 and key.is_floating_point() else known
    elif keys.layout.columns[0].is_number and key.is_floating_point():
        known = known.to(key.dtype)  # as torch compares a tensor with a number
    matches = known == key.reshape(())
    return matches, (matches.long().cumsum(0) == 0).long().sum(0)


def contains(items: Rows, item: Any) -> Any:
    return as_bool(place_in(items, item)[1] < items.count)


def position_of(items: Rows, item: Any, error: type[Exception]) -> Any:
    place = fresh_size(place_in(items, item)[1])
    _check(place < items.count, error, "the number is not in the list or dict")
    return place


def item_at(items: Rows, index: Any) -> Any:
    index = index.item() if isinstance(index, Tensor) else index
    if not isinstance(index, (int, torch.SymInt)):
        raise Unfit(f"an index that is a {type(index).__name__}")
    for holds in (index < items.count, index >= -items.count):
        _check(holds, IndexError, "list index out of range")
    place = size_tensor(index, torch.int64)
    return items.item(fresh_size(torch.where(place < 0, place + items.count, place)))


def value_for(pairs: Rows, key: Any, default: Any = _NO_DEFAULT) -> Any:
    keys = pairs.part(0)
    if default is _NO_DEFAULT:
        return pairs.part(1).item(position_of(keys, _as_key(key), KeyError))
    place = fresh_size(place_in(keys, _as_key(key))[1])
    return pairs.part(1).followed_by([default]).item(place)


def _as_key(key: Any) -> Any:
    if dtype_of_number(key) != torch.int64:  # a tensor is found by its identity, and so is NaN
        raise Unfit("a key that is no whole number")
    return key


def _check(holds: Any, error: type[Exception], message: str) -> None:
    if holds is not True and (findings := findings_now()):
        findings.may_raise("this look-up", error)
        assert_fx_safe(torch.full((), False) if holds is False else holds, message)


class Open:
    """A subclass has, under the name of a method and with `_` before it, that method for rows."""

    plain: Any
    _STARTERS: tuple[str, ...]  # the methods that may turn plain items into rows

    def __init_subclass__(cls) -> None:
        for name, method in vars(cls.plain).items():
            if name not in (*_UNCHANGED, *vars(cls)) and callable(method):
                setattr(cls, name, cls._switching(name, method))

    @classmethod
    def _switching(cls, name: str, plain: Any) -> Callable[..., Any]:
        own = getattr(cls, f"_{name.strip('_')}", None)

        @wraps(plain)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            is_open = rows_in(self) is not None or any(map(rows_in, args))
            if not (is_open or name in cls._STARTERS and self._starts(*args)):
                return plain(self, *args, **kwargs)
            if _looks_inside(sys._getframe(1)):
                return plain(self, *args, **kwargs)
            try:
                if own is None or kwargs:
                    raise Unfit(f"`{name.strip('_')}`")
                return own(self, *args)
            except Unfit as reason:
                refuse(str(reason))
            return plain(cls.plain(), *args, **kwargs)  # to go on with, and look for more

        return method

    @classmethod
    def holding(cls, rows: Rows) -> Any:
        made = cls()
        made._become(rows)
        return made

    def _become(self, rows: Rows) -> None:
        self.plain.clear(self)
        self.plain.__init__(self, contents_for(self.plain, rows))

    def _starts(self, *_args: Any) -> bool:
        """Whether a loop is running that is younger than this."""
        findings = findings_now()
        return bool(findings and findings.loops and id(self) in findings.loops[-1].heap.saved)

    def _rows(self, *more: Items) -> Rows:
        items = rows_in(self) or items_of(self)
        return Rows.of(items, Layout.for_all(items, *more))

    def _repr(self) -> str:
        if findings := findings_now():
            note_text(findings, sys._getframe(2))
        return "?"

    def _len(self) -> Any:
        return self._rows().count

    def _copy(self) -> Any:
        return self.holding(self._rows())


class OpenList(Open, list):
    plain, _STARTERS = list, ("append", "extend", "insert", "__iadd__")

    def _append(self, item: Any) -> None:
        self._extend([item])

    def _extend(self, more: Any) -> None:
        if more := rows_in(more) or list(more):
            self._become(self._rows(more).followed_by(more))

    def _insert(self, index: Any, item: Any) -> None:
        if type(index) is not int or index:
            raise Unfit("`insert` at another place than 0")
        later = self._rows([item])
        self._become(Rows.of([item], later.layout).followed_by(later))

    def _iadd(self, more: Any) -> Any:
        self._extend(more)
        return self

    def _add(self, more: Any) -> Any:
        more = rows_in(more) or list.copy(more)
        return self.holding(self._rows(more).followed_by(more))

    def __radd__(self, first: Any) -> Any:
        return OpenList(first) + self if rows_in(self) and type(first) is list else NotImplemented

    def _getitem(self, index: Any) -> Any:
        rows = self._rows()
        if isinstance(index, slice):
            return self.holding(rows.chosen(torch.arange(rows.count)[index]))
        return item_at(rows, index)

    def _eq(self, other: Any) -> Any:
        if type(other) is not list or other:
            raise Unfit("a comparison with anything but `[]`")
        return as_bool(self._len() == 0)

    def _ne(self, other: Any) -> Any:
        equal = self._eq(other)
        return not equal if type(equal) is bool else as_bool(torch.sym_not(equal))

    def _contains(self, item: Any) -> Any:
        return contains(self._rows(), item)

    def _index(self, item: Any) -> Any:
        return position_of(self._rows(), item, ValueError)

    def _count(self, item: Any) -> Any:
        return fresh_size(place_in(self._rows(), item)[0].long().sum(0))


class OpenDict(Open, dict):
    plain, _STARTERS = dict, ("__setitem__", "__getitem__", "setdefault")

    def _starts(self, *args: Any) -> bool:
        is_new = type(args[0]) is int and not dict.__contains__(self, args[0])
        return isinstance(args[0], torch.SymInt) or (is_new and super()._starts())

    def _setitem(self, key: Any, value: Any, replaces: bool = True) -> None:
        rows = self._rows(pair := [(_as_key(key), value)])
        matches, place = place_in(rows.part(0), key)
        # A known key keeps its place, and takes the row that is now the last.
        places = torch.arange(rows.count)
        places = torch.where(matches, rows.count, places) if replaces else places
        places = torch.cat([places, size_tensor(rows.count, torch.int64)[None]])
        count = fresh_size((place == rows.count).long() + rows.count)
        self._become(rows.followed_by(pair).chosen(places.index_select(0, torch.arange(count))))

    def _setdefault(self, key: Any, value: Any = None) -> Any:
        self._setitem(key, value, replaces=False)
        return self._getitem(key)

    def _getitem(self, key: Any) -> Any:
        return value_for(self._rows(), key)

    def _get(self, key: Any, default: Any = None) -> Any:
        return value_for(self._rows(), key, default)

    def _contains(self, key: Any) -> Any:
        return contains(self._rows().part(0), _as_key(key))

    def keys(self) -> Any:
        return View(self, "keys")

    def values(self) -> Any:
        return View(self, "values")

    def items(self) -> Any:
        return View(self, "items")


class View:
    """A dict's keys, values or items. Python's own would show the rows as one item."""

    def __init__(self, owner: OpenDict, part: str) -> None:
        self.owner, self.part = owner, part

    def now(self) -> Any:
        if (rows := rows_in(self.owner)) is None or _looks_inside(sys._getframe(2)):
            return getattr(dict, self.part)(self.owner)
        return OpenList.holding(rows if self.part == "items" else rows.part(self.part == "values"))

    def __iter__(self) -> Any:
        return iter(self.now())

    def __len__(self) -> Any:
        return self.now().__len__()

    def __contains__(self, item: Any) -> Any:
        return self.now().__contains__(item)

    def __eq__(self, other: object) -> Any:
        return self.now() == other


def _looks_inside(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name.startswith("d2trace.") and name.endswith(_LOOK_INSIDE)


def listed(tensor: Tensor) -> Any:
    """`tensor.tolist()`, where only the number of rows has no value yet."""
    item: Any = False if tensor.dtype == torch.bool else 0.0 if tensor.is_floating_point() else 0
    data = tensor.to(dtype_of_number(item), copy=True)
    for size in tensor.shape[:0:-1]:
        item = [item] * size
    columns = data.flatten(1).unbind(1) if tensor.ndim > 1 else [data]
    return OpenList.holding(Rows(Layout.of([item]), columns))
