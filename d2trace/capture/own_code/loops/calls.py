"""Python's and torch's functions, for lengths and keys that have no value yet."""

from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.own_code import numbers
from d2trace.capture.own_code.branches.heap import contents_of, is_same
from d2trace.capture.own_code.findings import Findings, findings_now
from d2trace.capture.own_code.loops import containers, rounds
from d2trace.capture.own_code.loops.containers import OpenDict, OpenList, View, refuse, rows_in
from d2trace.capture.own_code.loops.outlines import Unfit, put_together
from d2trace.capture.own_code.loops.rows import Column, Layout, Rows
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.torch_private import FakeTensor

_METHODS = (MethodType, BuiltinMethodType)
_VIEWS: Any = (type({}.keys()), type({}.values()))
_TABLES = (list, tuple, dict, OpenList, OpenDict)
_MOST_TESTS = 8  # of `in`, before one operator is better than one for each item


def around(function: Any, usual: Any) -> Any:
    """What to call for `function`. `usual` serves for arguments of a known length."""
    if function is range:
        return _or_refused(rounds.of_range, lambda *_: range(1))
    if type(function) is BuiltinMethodType and type(owner := function.__self__) in (list, dict):
        _note_growth(function.__name__, owner)
    if _is_method(function, "tolist"):
        shape = function.__self__.shape
        if shape and rounds.is_open(shape[0]) and all(type(n) is int and n for n in shape[1:]):
            return partial(containers.listed, function.__self__)
    if function is torch.split or _is_method(function, "split"):
        return partial(_split, function)
    if (form := _form_of(function)) is None:
        return usual

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(map(rounds.has_open_length, args if function is zip else args[:1])):
            result = _or_refused(form, lambda *_, **__: NotImplemented)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        elif isinstance(form, _Lookup) and args and _is_open_key(args[0]):
            return _or_refused(form, usual)(*args, **kwargs)
        return usual(*args, **kwargs)

    return call


def _is_method(function: Any, name: str) -> bool:
    is_bound = type(function) in _METHODS and isinstance(function.__self__, FakeTensor)
    return is_bound and getattr(function, "__name__", "") == name


def _split(function: Any, *args: Any, **kwargs: Any) -> Any:
    given = args if function is torch.split else (function.__self__, *args)
    pieces = rounds.of_split(*given, **kwargs) if len(given) > 1 else None
    return function(*args, **kwargs) if pieces is None else pieces


def _or_refused(form: Callable[..., Any], guess: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return form(*args, **kwargs)
        except Unfit as reason:
            refuse(str(reason))
            return guess(*args, **kwargs)

    return call


def _note_growth(method: str, container: Any) -> None:
    findings = findings_now()
    if findings and findings.loops and method in ("append", "extend", "insert", "setdefault"):
        findings.loops[-1].let_grow([container])


def _form_of(function: Any) -> Any:
    name, owner = getattr(function, "__name__", None), getattr(function, "__self__", None)
    for builtin, form in _OF_BUILTINS.items():
        if numbers.is_builtin(function, builtin):
            return form
    if type(name) is not str:
        return None
    if name in ("get", "index") and type(owner) in _TABLES and rows_in(owner) is None:
        return _Lookup(owner, name)
    if name == "cat" and str(getattr(function, "__module__", "")).startswith("detectron2."):
        return _OF_DETECTRON2.get(function.__qualname__)
    dtype = numbers.CONSTRUCTORS.get(function) if isinstance(function, type) else None
    return dtype and (lambda items: _tensor(items, dtype) if rows_in(items) else NotImplemented)


class _Lookup:
    """Indexing, `get` or `index` of a table of a known length."""

    def __init__(self, table: Any, method: str = "") -> None:
        self.table, self.method = table, method

    def __call__(self, key: Any, *more: Any) -> Any:
        if self.method == "get" and not self.table:
            return more[0] if more else None
        rows = Rows.of(containers.items_of(self.table) or [None])
        if self.method == "index" and more:
            raise Unfit("`index` with bounds")
        if self.method == "index":
            return containers.position_of(rows, key, ValueError)
        if not isinstance(self.table, dict):
            return containers.item_at(rows, key)
        return containers.value_for(rows, key, *(more or [None] if self.method else ()))

    def __getitem__(self, key: Any) -> Any:
        if not _is_open_key(key):
            return self.table[key]
        return _or_refused(self, self.table.__getitem__)(key)


def _is_open_key(key: Any) -> bool:
    if isinstance(key, FakeTensor):
        is_whole = not key.ndim and not key.is_floating_point() and key.constant is None
        return is_whole and not isinstance(numbers.known_number(key), int)
    return rounds.is_open(key)


def table_for(container: Any) -> Any:
    is_table = type(container) in _TABLES and rows_in(container) is None
    return _Lookup(container) if is_table else container


def index_for(key: OpenList) -> Any:
    return _or_refused(_tensor, lambda _: [])(key) if rows_in(key) else key


def among(item: Any, items: Any) -> Any:
    """`item in items`, or NotImplemented where Python can do it."""
    if rows_in(items) is not None:
        return items.__contains__(item)
    items = items.now() if isinstance(items, View) else items
    is_list = type(items) in (list, tuple, OpenList, type({}.values()))
    if isinstance(item, FakeTensor):  # a set or a dict would go by its identity
        is_search = is_list and all(isinstance(size, int) and size == 1 for size in item.shape)
    else:
        is_listed = is_list or type(items) in (dict, set, frozenset, OpenDict, *_VIEWS)
        is_search = is_listed and rounds.is_open(item) and len(items) > _MOST_TESTS
    if is_search and items and all(type(one) in (int, float) for one in items):
        return containers.contains(Rows.of(list(items)), item)
    return numbers.among(item, list(items) if type(items) in (*_VIEWS, *_TABLES[3:]) else items)


def torch_call(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of a torch function that was given a list of rows."""
    try:
        if name in _OF_TORCH and args and rows_in(args[0]):
            return _OF_TORCH[name](*args, **kwargs)
        raise Unfit(f"`{name.strip('_')}`")
    except Unfit as reason:
        refuse(str(reason))
        raise TypeError(f"{name} cannot take this list") from None


def refuse_changed_items(findings: Findings) -> None:
    for saved, place in findings.copied:
        if not all(is_same(contents_of(holder), before) for holder, before in saved.values()):
            findings.add("container", "a later change to an item from this line", place)


def _rows(items: Any) -> Rows:
    if (rows := rows_in(items)) is None:
        raise Unfit("this function of it")
    return rows.part(0) if isinstance(items, dict) else rows


def _one_column(items: Any) -> tuple[Column, Tensor, Any]:
    rows = _rows(items)
    if rows.layout.outline is not None or rows.layout.columns[0].is_number:
        raise Unfit("a join of items that are no tensors")
    assert_fx_safe(rows.count > 0, "expected a non-empty list of tensors")
    if findings := findings_now():
        findings.may_raise("joining no tensors", RuntimeError, ValueError)
    return next(rows.columns())


def _stack(tensors: Any, dim: int = 0) -> Tensor:
    column, data, _ = _one_column(tensors)
    if column.is_ragged:
        raise Unfit("`stack` of tensors whose lengths may differ")
    return data.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _cat(tensors: Any, dim: int = 0) -> Tensor:
    return _end_to_end(*_one_column(tensors)[:2], dim)


def _end_to_end(column: Column, data: Tensor, dim: int = 0) -> Tensor:
    if not column.sizes or column.is_ragged and dim % data.ndim:
        raise Unfit("`cat` along this axis")
    if not column.is_ragged:
        dim %= len(column.sizes)
        data = data.movedim(0, dim).flatten(dim, dim + 1)
    return data.clone(memory_format=torch.contiguous_format)


def _cat_objects(items: Any, may_be_empty: bool) -> Any:
    """`Boxes.cat` and `Instances.cat`: each tensor in them is joined."""
    rows = _rows(items)
    if rows.layout.outline is None or any(column.is_number for column in rows.layout.columns):
        raise Unfit("`cat` of fields that are no tensors")
    if not may_be_empty:
        assert_fx_safe(rows.count > 0, "expected a non-empty list of instances")
        if findings := findings_now():
            findings.may_raise("joining no instances", AssertionError)
    joined = (_end_to_end(column, data) for column, data, _ in rows.columns())
    return put_together(rows.layout.outline, joined)


def _tensor(data: Any, dtype: Any = None, *_placement: Any, **_options: Any) -> Tensor:
    rows = _rows(data)
    outline, columns = rows.layout.outline, rows.layout.columns
    is_flat = getattr(outline, "kind", None) in (list, tuple) and not any(outline.parts)
    if any(column.sizes for column in columns) or not (outline is None or is_flat):
        raise Unfit("a tensor made of these items")
    if dtype is None:
        dtype = torch.bool
        for one in columns:
            is_fraction = one.is_number and one.dtype == torch.float64
            dtype = torch.promote_types(dtype, torch.float32 if is_fraction else one.dtype)
    parts = [part.to(dtype, copy=True) for part in rows.tensors]
    return parts[0] if outline is None else torch.stack(parts, 1)


def _list(items: Any) -> Any:
    if isinstance(items, Tensor):
        column = Column(items.dtype, tuple(items.shape[1:]))
        return OpenList.holding(Rows(Layout(None, (column,)), [items]))
    if isinstance(items, rounds.Rounds):
        return NotImplemented
    return OpenList.holding(_rows(items))


def _scalars(items: Any) -> tuple[Column, Tensor]:
    rows = _rows(_list(items) if isinstance(items, Tensor) else items)
    return rows.layout.columns[0], rows.scalars()


def _sum(items: Any, start: Any = 0) -> Any:
    column, data = _scalars(items)
    total = data.sum(0) if data.is_floating_point() else data.long().sum(0)
    if not column.is_number:
        return start + (total if data.dtype == torch.bool else total.to(data.dtype))
    result = start + total.item()
    if data.is_floating_point():
        result.d2trace_type_varies = True  # the sum of nothing is the int 0
    return result


def _extreme(name: str, items: Any, *others: Any, **options: Any) -> Any:
    if others:
        return NotImplemented
    column, data = _scalars(items)
    if options:
        raise Unfit(f"`{name}` with `{next(iter(options))}`")
    assert_fx_safe(data.shape[0] > 0, f"{name}() of an empty list")
    if findings := findings_now():
        findings.may_raise(f"`{name}` of an empty list", ValueError)
    # Beside NaN, Python keeps the first.
    wide = data.long() if data.dtype == torch.bool else data
    first = wide.index_select(0, torch.zeros(1, dtype=torch.int64))
    best = getattr(torch.where(wide != wide, first, wide), f"a{name}")(0)
    return column.value(best.to(data.dtype))


def _truths(is_any: bool, items: Any) -> Any:
    _, data = _scalars(items)
    count = ((data != 0) if is_any else (data == 0)).long().sum(0)
    return numbers.as_bool(count > 0 if is_any else count == 0)


_OF_BUILTINS: dict[str, Any] = {
    "enumerate": rounds.of_enumerate,
    "reversed": rounds.of_reversed,
    "zip": rounds.of_zip,
    "list": _list,
    "sum": _sum,
    "min": partial(_extreme, "min"),
    "max": partial(_extreme, "max"),
    "any": partial(_truths, True),
    "all": partial(_truths, False),
}
_OF_TORCH: dict[str, Any] = {"stack": _stack, "tensor": _tensor, "as_tensor": _tensor}
_OF_TORCH |= dict.fromkeys(("cat", "concat"), _cat)
_OF_DETECTRON2: dict[str, Any] = {
    "cat": lambda items, dim=0: _cat(items, dim) if rows_in(items) else NotImplemented,
    "Boxes.cat": partial(_cat_objects, may_be_empty=True),
    "Instances.cat": partial(_cat_objects, may_be_empty=False),
}
