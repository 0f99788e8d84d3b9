"""Questions about the source code that is being traced."""

import ast
import functools
import linecache
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from d2trace.installed import is_installed as is_installed

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_NOT_THE_MODEL = {"torch", "torchvision", "d2trace", "numpy", "sympy", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Place:
    """A line of the model's code. As text, it is two indented lines for an error message."""

    frame: FrameType
    line: int

    @property
    def file(self) -> str:
        return self.frame.f_code.co_filename

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line, self.frame.f_globals).strip()

    def __str__(self) -> str:
        return shown(self.file, self.line, self.frame.f_globals)


def shown(file: str, line: int, namespace: dict[str, Any] | None = None) -> str:
    """As every error shows a line of the model."""
    code = linecache.getline(file, line, namespace).strip()
    return f"  {file}:{line}" + (f"\n    {code}" if code else "")


def syntax_of(file: str) -> ast.Module:
    """Shared between callers, so not to be changed."""
    return _parsed("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)


def is_model_code(filename: str) -> bool:
    """False for torch, d2trace and generated code."""
    return not filename.startswith("<") and not any(map(Path(filename).is_relative_to, _LIBRARIES))


def is_library(module_name: str) -> bool:
    """Whether a module is one that models are written with, and not part of any."""
    return module_name.partition(".")[0] in _NOT_THE_MODEL


def model_places(error: BaseException | None = None) -> list[Place]:
    """The model's frames in `error`'s traceback, or else on the live stack; innermost last."""
    if error is None:
        frames = list(traceback.walk_stack(sys._getframe()))[::-1]
    else:
        frames = list(traceback.walk_tb(error.__traceback__))
    return [
        Place(frame, line)
        for frame, line in frames
        if is_model_code(frame.f_code.co_filename)
        and not is_library(frame.f_globals.get("__name__", "torch"))
    ]


def own_place(error: BaseException | None = None) -> Place | None:
    """The innermost of `model_places`. Users can only change their own code, so that comes before
    detectron2's."""
    places = model_places(error)
    if error is None:  # leave out whoever called d2trace
        callers = [f for f, _ in traceback.walk_stack(sys._getframe())]
        while callers and callers[-1].f_globals.get("__name__", "").partition(".")[0] != "d2trace":
            callers.pop()
        places = [place for place in places if place.frame in callers] or places
    own = [p for p in places if p.frame.f_globals["__name__"].partition(".")[0] != "detectron2"]
    return (own or places)[-1] if places else None


def blame(error: BaseException) -> str:
    """The file, line and text of the model's statement that raised `error`, or nothing."""
    return "".join(f"\n  {at.file}:{at.line}: {at.code}" for at in model_places(error)[-1:])


def is_asserting(frame: FrameType) -> bool:
    """Is `frame` in an `assert` that holds only if every truth test in it gives True?"""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return frame.f_lineno in _assertion_lines(source)


@functools.lru_cache(maxsize=64)
def _assertion_lines(source: str) -> frozenset[int]:
    try:
        statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:
        return frozenset()
    asserts = [node for node in statements if isinstance(node, ast.Assert)]
    lines = {
        line
        for node in asserts
        if not any(map(_may_need_false, ast.walk(node.test)))
        for line in range(node.lineno, (node.test.end_lineno or node.lineno) + 1)
    }
    # In `if x: assert y`, the line does not tell which of the two is being tested.
    return frozenset(lines - {s.lineno for s in statements if not isinstance(s, ast.Assert)})


def _may_need_false(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id != "len"
    return isinstance(node, (ast.Or, ast.Not, ast.IfExp, ast.In, ast.NotIn, ast.comprehension))
