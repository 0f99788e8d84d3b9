"""What a project has changed in its own copy of detectron2 is its own code.

`upstream.txt` has a fingerprint of each function that detectron2's models have ever had.
`tools/write_fingerprints.py` writes it.
"""

import ast
import hashlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FunctionType

from d2trace.models.config.folders import is_in_a_fork
from d2trace.models.config.sources import tree_of

PACKAGES = ("layers", "modeling", "structures")
UPSTREAM = Path(__file__).with_name("upstream.txt")


def fingerprints(tree: ast.Module) -> Iterator[tuple[ast.FunctionDef, str]]:
    """Of each function and method. Comments, layout and Python's version do not change one."""
    for outer in tree.body:
        for node in outer.body if isinstance(outer, ast.ClassDef) else [outer]:
            if isinstance(node, ast.FunctionDef):
                steps = node.body[ast.get_docstring(node) is not None :]
                text = "".join(map(ast.unparse, [node.args, *steps]))
                text = re.sub(r"""[\s()'"\\]""", "", node.name + text)
                yield node, hashlib.sha256(text.encode()).hexdigest()[:8]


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
    known = set(UPSTREAM.read_text().split())
    changed = (node for node, mark in fingerprints(tree_of(Path(file))) if mark not in known)
    return [range(_first_line(node), (node.end_lineno or 0) + 1) for node in changed]


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(one.lineno for one in function.decorator_list)])
