"""Questions about the source code that is being traced."""

import ast
import functools
import linecache
import traceback
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


def is_model_code(filename: str) -> bool:
    """False for torch, d2trace and generated code."""
    return not filename.startswith("<") and not any(map(Path(filename).is_relative_to, _LIBRARIES))


def blame(error: BaseException) -> str:
    """The file, line and text of the model's statement that raised `error`, or nothing."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_model_code(frame.filename) and Path(frame.filename).name != "contextlib.py":
            return f"\n  {frame.filename}:{frame.lineno}: {frame.line}"
    return ""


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
