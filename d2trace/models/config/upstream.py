"""Tells what a project has changed in its own copy of detectron2.

`upstream.txt` has a fingerprint of each function that detectron2's models have ever had.
`tools/write_fingerprints.py` writes it.
"""

import ast
import hashlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from d2trace.models.config.sources import tree_of

PACKAGES = ("layers", "modeling", "structures")
_FOR_TRAINING = ("PolygonMasks", "Matcher", "subsample_labels", "add_ground_truth_to_proposals")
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


def changed_in(file: Path) -> list[ast.FunctionDef]:
    return [node for node, mark in fingerprints(tree_of(file)) if mark not in _known()]


def changed_files(fork: Path) -> list[Path]:
    """Those whose changes could reach inference."""
    files = (file for package in PACKAGES for file in sorted((fork / package).rglob("*.py")))
    return [file for file in files if {*changed_in(file)} - _for_training(file)]


def _for_training(file: Path) -> set[ast.AST]:
    outer = (one for one in tree_of(file).body if getattr(one, "name", "") in _FOR_TRAINING)
    return {node for one in outer for node in ast.walk(one)}


@cache
def _known() -> set[str]:
    return set(UPSTREAM.read_text().split())
