"""Loads what a project's training script imports and defines, and runs none of its other lines."""

import __future__

import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from d2trace.errors import InputError
from d2trace.models.config.folders import USED_METHODS, Folder, Setup
from d2trace.models.config.imports import describe_failure, next_step, put_on_path
from d2trace.models.config.old_names import old_names_back
from d2trace.models.config.side_effects import Stopped, without_side_effects
from d2trace.models.config.sources import (
    IMPORTS,
    bound_by,
    files_of,
    files_reached,
    is_for_its_effect,
    is_patch,
    names_in,
    patches_in,
    tree_of,
)

MAKER = "d2trace_default_config"  # in the module: the function that gives its config's defaults
_PREPARING = re.compile(r"sys\.path\.\w+|setattr|(\w+\.)*\w*(register|patch)\w*")
_HARMLESS = re.compile(r"(logging|os\.path|pathlib)\.\w+|Path|str")
_PREPARES_OTHERS = re.compile(r"[rR]egister|^setattr\(", re.MULTILINE)


def definitions_of(folder: Folder, setup: Setup, config: Path) -> ModuleType:
    """Once for each text of the script, since it cannot register a name twice."""
    file, body = setup.file, tree_of(setup.file).body
    name = f"project_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__, needed = str(file), _needed(setup, body)
    put_on_path(file.parent)
    try:
        with reading(folder, f"{file} imports", [file]), _as_if_run(file, config):
            for statement in filter(_defines, body):
                try:
                    _run([statement], file, vars(module))
                except Exception:
                    if not _can_go(statement, file, needed):
                        raise
    except BaseException:
        del sys.modules[name]
        raise

    def default_config() -> Any:
        with reading(folder, f"{file} sets up its config with", [file]):
            _run(setup.steps, file, space := dict(vars(module)))
        return space[setup.variable]

    vars(module)[MAKER] = default_config
    return module


@contextmanager
def reading(folder: Folder, what: str, scripts: Iterable[Path] = ()) -> Iterator[None]:
    """Projects run from their own folder, and name places to import from relative to it."""
    paths, start = set(sys.path), os.getcwd()
    os.chdir(folder.path)
    try:
        with without_side_effects(may_add=True, but_in=folder.path), old_names_back():
            yield
    except Stopped as stop:
        raise InputError(
            f"--import {folder.path} was stopped: {stop}\n"
            '  Move that step under `if __name__ == "__main__"`.'
        ) from None
    except (Exception, SystemExit) as error:
        hint = next_step(error, "Correct that line, or pass its package to --import.", scripts)
        raise InputError(f"what {what} fails: {describe_failure(error)}\n  {hint}") from error
    finally:
        _settle_paths(paths)
        os.chdir(start)


@contextmanager
def _as_if_run(script: Path, config: Path) -> Iterator[None]:
    """A module may read the training command's options while it is imported."""
    own, sys.argv = sys.argv, [str(script), "--config-file", str(config)]
    try:
        yield
    finally:
        sys.argv = own


def _settle_paths(old: set[str]) -> None:
    sys.path[:] = [path if path in old else os.path.abspath(path) for path in sys.path]


def _run(statements: Iterable[ast.stmt], file: Path, space: dict[str, Any]) -> None:
    paths = set(sys.path)
    tree, flags = ast.Module([*statements], []), __future__.annotations.compiler_flag
    exec(compile(tree, file, "exec", flags, dont_inherit=True), space)
    _settle_paths(paths)


def _defines(statement: ast.stmt) -> bool:
    """Whether it imports, defines, or prepares the imports or detectron2."""
    if isinstance(statement, IMPORTS | ast.FunctionDef | ast.ClassDef | ast.Pass):
        return True
    if isinstance(statement, ast.Try):
        parts = [*statement.body, *statement.orelse, *statement.finalbody]
        return all(map(_defines, [*parts, *(s for one in statement.handlers for s in one.body)]))
    calls = [ast.unparse(one.func) for one in ast.walk(statement) if isinstance(one, ast.Call)]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return all(map(_HARMLESS.fullmatch, calls))
    return isinstance(statement, ast.Expr) and bool(calls and _PREPARING.fullmatch(calls[0]))


def _needed(setup: Setup, body: list[ast.stmt]) -> set[str]:
    """The names that making the config, the model and its test images may take."""
    nodes: list[ast.AST] = [*setup.steps]
    names = {"build_model"}
    for one in (statement for statement in body if isinstance(statement, ast.ClassDef)):
        nodes += [*one.bases, *(m for m in one.body if getattr(m, "name", "") in USED_METHODS)]
        names.add(one.name)
    return names.union(*(names_in(node, ast.Load) for node in nodes))


def _can_go(statement: ast.stmt, file: Path, needed: set[str]) -> bool:
    """Whether a statement that has failed served only training or evaluation."""
    if not isinstance(statement, IMPORTS):
        bound = {getattr(statement, "name", ""), *names_in(statement, ast.Store)}
        return not bound & needed and not is_patch(statement, names_in(statement, ast.Load))
    if is_for_its_effect(statement, file):
        return False
    bound = set(map(bound_by, statement.names))
    loaded = {getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]}
    own = [one for one in files_reached(files_of(statement, file)) if str(one) not in loaded]
    return not bound & needed and not any(map(_prepares_others, own))


def _prepares_others(file: Path) -> bool:
    """Whether importing it may register something, or change another module."""
    return bool(_PREPARES_OTHERS.search(file.read_text("utf-8", "replace")) or patches_in(file))
