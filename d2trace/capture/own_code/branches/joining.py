"""Merges the Python values that the two sides of a branch leave into values that stand for both."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from types import CellType, SimpleNamespace
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from d2trace.capture import rewrites
from d2trace.capture.graph.markers import JOIN, SIDE, EitherSize, branches_of
from d2trace.capture.own_code.branches.heap import (
    Changes,
    Heap,
    contents_of,
    has_own_attributes,
    refill,
)
from d2trace.capture.own_code.branches.rows import side_without_rows
from d2trace.capture.own_code.loops.containers import Open, OpenDict, OpenList, rows_in
from d2trace.capture.own_code.loops.outlines import NUMBERS, Unfit, dtype_of_number, holding
from d2trace.capture.own_code.loops.rows import Layout, Rows, contents_for, items_in
from d2trace.capture.own_code.numbers import as_bool
from d2trace.tracing.torch_private import check
from d2trace.tracing.torch_private.shape_env import expression, is_known

Later = Callable[[], Any]  # gives the merged value, once `Joiner.finish` has run
UNSET = object()  # a variable that one side does not assign: eager could not read it there
_NO_ROWS = object()
_SIDES = (True, False)


class Unjoinable(Exception):
    """The sides leave values that no tensor could stand for."""


class Joiner:
    def __init__(self, sizes: Any, number: int, outer: set[Any], changes: list[Changes]) -> None:
        self.sizes, self.number, self.outer, self.changes = sizes, number, outer, changes
        self.branch = branches_of(sizes)[number]
        self.pairs: list[tuple[Any, Any]] = []
        self.results: list[Tensor] = []
        self.filled_in: bool | None = None  # the side without rows that lacked a field
        self.made_up: set[Any] = set()  # the fields that it lacked
        self.stood_in = False  # whether an empty list or dict stood for tensors with no rows
        self.copies: list[tuple[Any, Any, Later]] = []  # two objects, and the one made for both
        self.spoilt: dict[int, str] = {}  # by id: why a changed object has no joint contents
        self._inside = 0  # how many objects the value that is being merged belongs to
        self._merged: dict[tuple[int, int], tuple[Later, Any]] = {}

    def merge(self, one: Any, other: Any) -> Later:
        """`one` is from the side where the test holds."""
        if one is other:
            for spoilt in self.spoilt.keys() & Heap([one] if self.spoilt else ()).reached:
                raise Unjoinable(self.spoilt[spoilt])
            return lambda: one
        key = id(one), id(other)
        if key not in self._merged:  # what is one object on both sides stays one object
            later = cache(self._merge(one, other))
            self._merged[key] = later, (one, other)
            if not (self._inside and isinstance(one, (list, dict))):  # or its owner answers for it
                self.copies.append((one, other, later))
        return self._merged[key][0]

    def merge_contents(self, one: Any, other: Any) -> Later:
        """For two lists, dicts or objects, or for one that the sides have changed."""
        is_variable = type(one) is CellType
        one, other = map(_left_in, (one, other), self.changes)
        if is_variable:
            one, other = one or [UNSET], other or [UNSET]
        if any(isinstance(side, (list, dict)) and _are_rows(side) for side in (one, other)):
            return self._rows(one, other)
        if isinstance(one, set):
            raise Unjoinable("a set with other members")
        if isinstance(one, dict) or isinstance(other, dict):
            entries = {key: self.merge(*pair) for key, pair in self._entries(one, other).items()}
            return lambda: {key: later() for key, later in entries.items()}
        if _is_missing(one) or _is_missing(other):
            one, other = (
                ([one] * len(other), other) if _is_missing(one) else (one, [other] * len(one))
            )
        if len(one) != len(other):
            raise Unjoinable(f"a list of {len(one)} on one side, and of {len(other)} on the other")
        items = list(map(self.merge, one, other))
        return lambda: [later() for later in items]

    def _rows(self, one: Any, other: Any) -> Later:
        """For the contents of lists or dicts, of which a loop has filled at least one."""
        kind = type(other if _is_missing(one) else one)
        lists = [[] if _is_missing(side) else items_in(side) for side in (one, other)]
        try:
            layout = Layout.for_all(*lists).within(self.outer)
        except Unfit as reason:
            raise Unjoinable(str(reason)) from None
        sides = [cache(partial(Rows.of, side, layout)) for side in lists]
        tensors = [
            self._result(*(lambda rows=rows, n=n: rows().tensors[n] for rows in sides))
            for n in range(layout.size)
        ]
        return lambda: contents_for(kind, Rows(layout, [later() for later in tensors]))

    def _merge(self, one: Any, other: Any) -> Later:
        given = [value for value in (one, other) if not _is_missing(value)]
        sample = given[0]
        if any(isinstance(value, Tensor) for value in given):
            self.stood_in |= any(isinstance(value, list) for value in given)
            sides = zip((one, other), _SIDES)
            pair = [_NO_ROWS if self._is_empty_list(v, outcome) else v for v, outcome in sides]
            return self._tensors(*pair)
        if all(map(dtype_of_number, given)):
            return self._numbers(one, other, given)
        for kind in (OpenList, OpenDict) if any(isinstance(v, Open) for v in given) else ():
            if all(type(value) in (kind, kind.plain) for value in given):
                contents = self.merge_contents(one, other)
                return lambda: kind(contents())  # noqa: B023 (it returns)
        if len({_plain(type(value)) for value in given}) > 1:
            raise Unjoinable(f"{_kind(one)} on one side, and {_kind(other)} on the other")
        if isinstance(sample, (list, tuple, dict)):
            contents = self.merge_contents(one, other)
            return lambda: getattr(type(sample), "_make", _maker(sample))(contents())
        if has_own_attributes(sample) and not isinstance(sample, (nn.Module, Enum, partial)):
            self._inside += 1
            try:
                fields = self.merge_contents(one, other)
            finally:
                self._inside -= 1
            return lambda: _object(type(sample), fields())
        if len(given) == 1 or (isinstance(one, (str, torch.dtype, torch.device)) and one == other):
            return lambda: sample
        raise Unjoinable(f"{_kind(one)} that differs between the sides")

    def _entries(self, one: Any, other: Any) -> dict[Any, tuple[Any, Any]]:
        if _is_missing(one):
            return {key: (one, value) for key, value in other.items()}
        if _is_missing(other):
            return {key: (value, other) for key, value in one.items()}
        entries = {}
        for key, value in {**one, **other}.items():
            pair = one.get(key, _NO_ROWS), other.get(key, _NO_ROWS)
            if type(value).__module__.startswith(rewrites.__name__) and pair[0] is not pair[1]:
                continue  # a stand-in's note on tensors that are now replaced
            for outcome, fields in zip(_SIDES, (one, other)):
                if key not in fields:
                    if not self._is_empty_result(fields, outcome):
                        raise Unjoinable(f"`{key}` on one side only")
                    self.filled_in = outcome
                    self.made_up.add(key)
                    self.stood_in |= not fields and not self._inside
            entries[key] = pair
        return entries

    def _tensors(self, one: Any, other: Any) -> Later:
        if not all(isinstance(v, Tensor) or _is_missing(v) for v in (one, other)):
            raise Unjoinable(f"{_kind(one)} on one side, and {_kind(other)} on the other")
        # Code that returns early is seldom careful about the type and rank of its empty tensors.
        if getattr(one, "ndim", 0) and self._has_no_rows(other, False):
            other = _NO_ROWS
        elif getattr(other, "ndim", 0) and self._has_no_rows(one, True):
            one = _NO_ROWS
        elif one is not UNSET and other is not UNSET and _kind(one) != _kind(other):
            raise Unjoinable(f"{_kind(one)} on one side, and {_kind(other)} on the other")
        return self._result(one, other)

    def _numbers(self, one: Any, other: Any, given: list[Any]) -> Later:
        values = [expression(value) for value in given]
        dtypes = set(map(dtype_of_number, given))
        if len(dtypes) == 1 and values[0] == values[-1] and values[0].free_symbols <= self.outer:
            return lambda: given[0]
        dtype = max(dtypes, key=list(NUMBERS).index)
        type_varies = len(dtypes) > 1 or any(hasattr(v, "d2trace_type_varies") for v in given)
        later = self._result(*((0 if _is_missing(v) else v, dtype) for v in (one, other)))
        if dtype == torch.bool:
            return lambda: as_bool(later())
        whole = [v for v, own in zip(values, given) if dtype_of_number(own) == torch.int64]
        is_count = dtype == torch.int64 and all(is_known(self.sizes, v >= 0) for v in whole)

        def number() -> Any:
            value = later().item()
            if is_count:
                check(value >= 0)
            if type_varies:
                value.d2trace_type_varies = True
            return value

        return number

    def _result(self, one: Any, other: Any) -> Later:
        position = len(self.pairs)
        self.pairs.append((one, other))
        return lambda: self.results[position]

    def _is_empty_result(self, fields: dict[Any, Any], outcome: bool) -> bool:
        if not fields:
            self.branch.leave()
            return side_without_rows(self.sizes, self.branch.fact) is outcome
        return all(self._has_no_rows(getattr(v, "tensor", v), outcome) for v in fields.values())

    def _has_no_rows(self, value: Any, outcome: bool) -> bool:
        if not isinstance(value, Tensor) or not value.ndim:
            return value is _NO_ROWS
        return self._is_zero(value.shape[0], outcome)

    def _is_empty_list(self, value: Any, outcome: bool) -> bool:
        if not isinstance(value, list):
            return False
        return not value if (rows := rows_in(value)) is None else self._is_zero(rows.count, outcome)

    def _is_zero(self, count: Any, outcome: bool) -> bool:
        rows = expression(count)
        if rows.is_number or self.branch.fact is None:
            return rows == 0
        self.branch.enter(self.sizes, outcome)
        return is_known(self.sizes, sympy.Eq(rows, 0))

    def finish(self, previous: Tensor) -> None:
        """Record the end of the branch."""
        previous = SIDE(previous, [], self.number, True)
        first = [self._tensor_for(one, other) for one, other in self.pairs]
        previous = SIDE(previous, first, self.number, False)
        second = [self._tensor_for(other, one) for one, other in self.pairs]
        shapes = [
            list(zip(map(expression, one.shape), map(expression, other.shape)))
            for one, other in zip(first, second)
        ]
        planned = self._plan({pair for shape in shapes for pair in shape})
        self.branch.shapes = [[planned[pair] for pair in shape] for shape in shapes]
        self.results = JOIN(previous, second, self.number)

    def _tensor_for(self, value: Any, other: Any) -> Tensor:
        if callable(value):  # it is made on its own side
            return value()
        if isinstance(value, tuple):
            return holding(*value)
        if isinstance(value, Tensor):
            return value
        shape = [
            size if expression(size).free_symbols <= self.outer else None for size in other.shape
        ]
        if shape and (value is _NO_ROWS or shape[0] is None):
            shape[0] = 0
        return torch.zeros([1 if size is None else size for size in shape], dtype=other.dtype)

    def _plan(self, pairs: set[tuple[Any, Any]]) -> dict[tuple[Any, Any], Any]:
        """For the sizes that an axis has on the two sides: one that is right on both."""
        planned = {pair: pair[0] for pair in pairs if pair[0] == pair[1]}
        bounds: dict[Any, list[Any]] = {pair: [] for pair in pairs if pair not in planned}
        for side, outcome in enumerate(_SIDES):
            self.branch.enter(self.sizes, outcome)
            for pair, found in bounds.items():
                found.append(self.sizes.bound_sympy(pair[side]))
                other = pair[1 - side]
                if other.free_symbols <= self.outer and is_known(self.sizes, sympy.Eq(*pair)):
                    planned[pair] = other
        for pair, found in bounds.items():
            low, high = min(one.lower for one in found), max(one.upper for one in found)
            size = EitherSize(1 if low >= 1 else 0, int(high) if high < 2**31 else None)
            planned.setdefault(pair, size)
        return planned


def _left_in(held: Any, changes: Changes) -> Any:
    if _is_missing(held) or isinstance(held, tuple):
        return held
    return changes[id(held)] if id(held) in changes else contents_of(held)


def _are_rows(contents: Any) -> bool:
    return isinstance(next(iter(contents), None), Rows)


def _is_missing(value: Any) -> bool:
    return value is UNSET or value is _NO_ROWS


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.ndim}-D {str(value.dtype).removeprefix('torch.')} tensor"
    return (
        "None"
        if value is None
        else "nothing"
        if _is_missing(value)
        else f"a {type(value).__name__}"
    )


def _maker(sample: Any) -> Any:
    if isinstance(sample, defaultdict):
        return partial(defaultdict, sample.default_factory)
    return _plain(type(sample))


def _plain(kind: type) -> type:
    return tuple if kind is torch.Size else kind


def _object(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = kind() if kind is SimpleNamespace else object.__new__(kind)
    refill(made, attributes)
    return made
