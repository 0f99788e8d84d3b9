"""What a project has changed in its own copy of detectron2 is its own code."""

import ast
from functools import cache
from pathlib import Path
from types import FunctionType

from d2trace.models.config.folders import is_in_a_fork
from d2trace.models.config.upstream import PACKAGES, changed_in


def is_changed_module(name: str, file: str | None) -> bool:
    return bool(_changed_lines(name, file))


def is_changed(function: FunctionType) -> bool:
    space, line = function.__globals__, function.__code__.co_firstlineno
    return any(line in one for one in _changed_lines(space["__name__"], space.get("__file__")))


@cache
def _changed_lines(name: str, file: str | None) -> list[range]:
    is_for_models = f"{name}.".startswith(tuple(f"detectron2.{one}." for one in PACKAGES))
    if not (is_for_models and file and is_in_a_fork(Path(file))):
        return []
    changed = changed_in(Path(file))
    return [range(_first_line(node), (node.end_lineno or 0) + 1) for node in changed]


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(one.lineno for one in function.decorator_list)])
