"""Finds what else in a model stands for its score threshold, and would not follow a new one.

With a config, the model is built at two thresholds, and whatever differs is such a copy. Without
one, it is whatever equals the threshold, and whatever a constructor computes from it.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn
from yacs.config import CfgNode

from d2trace.capture.own_code.branches.heap import Heap, names_in
from d2trace.capture.own_code.discovery import own_functions
from d2trace.capture.threshold.constant import ATTRIBUTE, final_holders, threshold_holders
from d2trace.models.config.recipe import Recipe
from d2trace.tracing.source import shown, syntax_of

_CONSTRUCTORS = ("__init__", "from_config")
_STOCK_NAMES = {ATTRIBUTE, "SCORE_THRESH_TEST"}
_ANOTHER_SETTING = re.compile(r"nms|iou|overlap|loss|dropout|momentum", re.IGNORECASE)
_LARGEST_TABLE = 4096  # of a threshold for each class; larger tensors are weights
_KEEPS_IT = "also keeps its score threshold, or a value from it, in"
State = Counter[tuple[str, Any]]  # how often each name leads to each value


class Builds:
    """The models of one config. Building leaves whatever `model` can reach as it was."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self.recipe, self._live = recipe, Heap([model])
        # An object of its own for each number shows in the model where it came from.
        floats = {key: one for key, one in recipe.values().items() if type(one) is float}
        self.numbers = {key: float(repr(number)) for key, number in floats.items()}
        self.model, self.state = self._build({})

    def keys_of(self, attribute: str) -> list[str]:
        """Those that the last step has its `attribute` from: one for each stage of a cascade."""
        holders = final_holders(self.model)
        held = {id(getattr(h, attribute, None)) for h in holders if type(h) is type(holders[-1])}
        return [key for key, number in self.numbers.items() if id(number) in held]

    def changed_by(self, keys: list[str]) -> tuple[set[str], nn.Module]:
        """The names of all but the score threshold that these keys change, and the other model."""
        other = {key: self.numbers[key] * 0.75 + 0.0123456 for key in keys}
        model, state = self._build(other)
        if names := _differing(self.state, state):  # some differ in any two builds
            names -= _differing(self.state, self._build({})[1]) - {""}
        return names, model

    def has_effect(self, key: str) -> bool:
        names, other = self.changed_by([key])
        return bool(names or _moved(self.model, other))

    def _build(self, changes: Mapping[str, float]) -> tuple[nn.Module, State]:
        try:
            model = self.recipe.build({**self.numbers, **changes})
            return model, _state_of(model)
        finally:
            self._live.undo()


def copy_by_config(model: nn.Module, builds: Builds, keys: list[str]) -> str | None:
    """What the model does with its threshold, for "the model ...", with a line if there is one."""
    names, other = builds.changed_by(keys)
    moved = _moved(builds.model, other)
    if moved != final_holders(other) or len(moved) != len(final_holders(builds.model)):
        names.add(ATTRIBUTE)
    names |= _equal_to_threshold(model) - {name for name, _ in builds.state}  # added since
    return _described(model, names)


def copy_by_reading(model: nn.Module) -> str | None:
    """As `copy_by_config`, where there is no config."""
    return _use_in_constructor(model) or _described(model, _equal_to_threshold(model))


def _use_in_constructor(model: nn.Module) -> str | None:
    for function in filter(_is_constructor, own_functions(model)):
        if (line := _other_use(function)) is not None:
            place = shown(function.__code__.co_filename, line)
            return f"puts its score threshold to a second use as it is built\n{place}"
    return None


def _moved(model: nn.Module, other: nn.Module) -> list[nn.Module]:
    pairs = zip(threshold_holders(model), threshold_holders(other))
    return [two for one, two in pairs if one.test_score_thresh != two.test_score_thresh]


def _state_of(model: nn.Module) -> State:
    heap = Heap([model])
    read = _read_at_inference(heap.functions)
    state: State = Counter(("", repr(opaque)) for _, opaque in heap.watched)
    for holder, key, value in _entries(heap):
        # Many models keep their whole config, and never look at it again.
        if not isinstance(holder, CfgNode) or key in read:
            state[key or heap.names.get(id(holder), ""), repr(value)] += 1
    return state


def _equal_to_threshold(model: nn.Module) -> set[str]:
    """The names, among those that the model's own code reads, that lead to an equal number."""
    heap, threshold = Heap([model]), final_holders(model)[-1].test_score_thresh
    read, found = _read_at_inference(heap.functions), set()
    for holder, key, value in _entries(heap):
        numbers = value if isinstance(value, list) else [value]
        if threshold and numbers and all(_is_near(number, threshold) for number in numbers):
            name = key or heap.names.get(id(holder), "")
            if name in read and not _ANOTHER_SETTING.search(name):
                found.add(name)
    return found


def _is_near(value: Any, threshold: float) -> bool:
    return isinstance(value, float) and np.float32(value) == np.float32(threshold)


def _entries(heap: Heap) -> Iterator[tuple[Any, str, Any]]:
    """Each plain value in reach but the threshold itself, with its holder and its key or ""."""
    for holder in heap.reached.values():
        if type(holder) is tuple:  # of a function's defaults, or within a container
            yield from ((holder, "", one) for item in holder for one in _plain(item))
    for holder, contents in heap.saved.values():
        items = contents.items() if isinstance(contents, dict) else (("", one) for one in contents)
        for key, item in items:
            if key != ATTRIBUTE or not isinstance(holder, (nn.Module, type)):
                key = key if isinstance(key, str) else ""
                yield from ((holder, key, one) for one in _plain(item))


def _plain(value: Any) -> Iterator[Any]:
    if type(value) is tuple:
        yield from (one for item in value for one in _plain(item))
    elif isinstance(value, (Tensor, np.ndarray, np.generic)):
        is_dense = not isinstance(value, Tensor) or not (value.is_meta or value.is_quantized)
        if is_dense and not nn.parameter.is_lazy(value) and np.prod(value.shape) <= _LARGEST_TABLE:
            yield value.flatten().tolist()
    elif value is None or issubclass(type(value), (int, float, str)):
        yield value


def _differing(one: State, other: State) -> set[str]:
    return {name for name, _ in (one - other) + (other - one)}


def _is_constructor(function: FunctionType) -> bool:
    return function.__name__ in _CONSTRUCTORS


def _read_at_inference(functions: Iterable[FunctionType]) -> set[str]:
    """The attributes, variables and keys that these name, outside of constructors."""
    codes = [function.__code__ for function in functions if not _is_constructor(function)]
    return {name for code in codes for name in (*names_in(code), *code.co_freevars, *_texts(code))}


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts(constant)
        else:
            parts = constant if isinstance(constant, tuple) else [constant]
            yield from (part for part in parts if isinstance(part, str))


def _nodes(function: FunctionType) -> list[ast.AST]:
    """Of its body, in the order of the source."""
    code = function.__code__
    lines = {line for *_, line in code.co_lines()}
    nodes = ast.walk(syntax_of(code.co_filename))
    own = [node for node in nodes if getattr(node, "lineno", -1) in lines]
    return sorted(own, key=lambda node: node.lineno)  # type: ignore[attr-defined]


def _name_of(node: ast.AST) -> Any:
    return next(filter(None, (getattr(node, key, None) for key in ("attr", "id", "arg"))), None)


def _other_use(function: FunctionType) -> int | None:
    """The line at which a constructor does anything with the threshold but hand it on."""
    nodes, handed_on = _nodes(function), list[ast.AST]()
    for node in nodes:
        if isinstance(node, (ast.keyword, ast.Assign)):
            receivers = getattr(node, "targets", [node])
            handed_on += [node.value] * (set(map(_name_of, receivers)) == {ATTRIBUTE})
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values)
            handed_on += [one for key, one in pairs if getattr(key, "value", None) == ATTRIBUTE]
    names = _STOCK_NAMES | set(map(_name_of, handed_on)) - {None}
    for node in nodes:
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if is_read and _name_of(node) in names and node not in handed_on:
            return node.lineno  # type: ignore[attr-defined]
    return None


def _described(model: nn.Module, names: set[str]) -> str | None:
    if not names:
        return None
    functions = [*own_functions(model), *Heap([model]).functions]
    for function in sorted(functions, key=lambda one: not _is_constructor(one)):
        for node in _nodes(function):
            name = node.value if isinstance(node, ast.Constant) else _name_of(node)
            if name and name in names:
                place = shown(function.__code__.co_filename, node.lineno)  # type: ignore[attr-defined]
                return f"{_KEEPS_IT} `{name}`\n{place}"
    return _use_in_constructor(model) or f"{_KEEPS_IT} `{max(names) or 'a tuple'}`"
