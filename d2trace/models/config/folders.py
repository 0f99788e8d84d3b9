"""`--import PROJECT_FOLDER`: finds in its text how it sets up a config, and what it registers."""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    SOURCE_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    SourceFileLoader,
)
from pathlib import Path
from typing import Any

from d2trace.errors import InputError
from d2trace.models.config.sources import files_reached, names_in, patches_in, root_of, tree_of
from d2trace.shell import typed

MARKS_OF_A_PROJECT = (".git", "setup.py", "pyproject.toml", "requirements.txt")
CONFIG_FUNCTION = re.compile(r"add_(\w+_)?(configs?|cfg)")
USED_METHODS = ("build_model", "build_test_loader")  # of a trainer
_NO_SOURCES = {"__pycache__", "build", "node_modules", "site-packages"}
_NO_SCRIPTS = {"detectron2", "tests", "third_party"}
_read_only: set[Path] = set()


def is_project(folder: Path) -> bool:
    """And not one package, which is imported as it is."""
    has_marks = any((folder / mark).exists() for mark in MARKS_OF_A_PROJECT)
    return folder.is_dir() and (has_marks or not (folder / "__init__.py").is_file())


def has_fork(folder: Path) -> bool:
    return (folder / "detectron2" / "__init__.py").is_file()


def subprojects(folder: Path) -> list[Path]:
    """Checkouts inside it, such as its submodules, which its guide has users install."""
    setups = (file for depth in ("*", "*/*") for file in folder.glob(f"{depth}/setup.py"))
    inner = (file.parent for file in setups if file.relative_to(folder).parts[0][0] != ".")
    return sorted(one for one in inner if not (one / "__init__.py").is_file())


def fork_of(folder: Path) -> Path | None:
    """The folder that holds the project's own `detectron2`."""
    forks = [folder] if has_fork(folder) else [*filter(has_fork, subprojects(folder))]
    return forks[0] if len(forks) == 1 else None


def is_in_a_fork(file: Path) -> bool:
    """Of a project whose folder `--import` has named."""
    forks = (fork_of(folder) for folder in _read_only if file.is_relative_to(folder))
    return any(fork and file.is_relative_to(fork / "detectron2") for fork in forks)


def named_folders() -> list[Path]:
    return sorted(_read_only)


def keep_bytecode_out(folder: Path) -> None:
    """For good, as the project may import more of itself while its model runs."""
    _read_only.add(folder)
    if _finder_for not in sys.path_hooks:
        sys.path_hooks.insert(0, _finder_for)


class _ReadingLoader(SourceFileLoader):
    def set_data(self, *_args: Any, **_options: Any) -> None:
        """Python calls this to store a module's bytecode."""


def _finder_for(path: str) -> FileFinder:
    if not os.path.isdir(path) or not any(map(Path(path).resolve().is_relative_to, _read_only)):
        raise ImportError("not in a project's folder")
    loaders = (ExtensionFileLoader, EXTENSION_SUFFIXES), (_ReadingLoader, SOURCE_SUFFIXES)
    return FileFinder(path, *loaders)


@dataclass(frozen=True)
class Setup:
    """The `steps` by which a script makes `variable`, before it merges a config file into it."""

    file: Path
    variable: str
    steps: tuple[ast.stmt, ...]

    @property
    def functions(self) -> list[str]:
        calls = (n for step in self.steps for n in ast.walk(step) if isinstance(n, ast.Call))
        return [ast.unparse(call.func).rpartition(".")[2] for call in calls]


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def texts(self) -> dict[Path, str]:
        found = {}
        for top, folders, files in os.walk(self.path):
            skipped = (n for n in folders if n[0] == "." or n in _NO_SOURCES)
            folders[:] = [] if "pyvenv.cfg" in files else sorted({*folders} - {*skipped})
            for file in (Path(top, name) for name in sorted(files) if name.endswith(".py")):
                found[file] = file.read_text("utf-8", "replace") if file.is_file() else ""
        return found

    def setups(self) -> list[Setup]:
        """The likeliest to be the training script comes first."""
        files = [file for file, text in self.texts.items() if ".merge_from_file(" in text]
        files = [f for f in files if _NO_SCRIPTS.isdisjoint(f.relative_to(self.path).parts)]
        return sorted((one for file in files for one in _setup_in(file)), key=_rank)

    def setup_for(self, keys: Collection[str], config: Path) -> Setup | None:
        """That of the script which adds most of the `keys`, and lies nearest to the config.

        Its name decides only among those that would build the same model.
        """

        def rank(setup: Setup) -> tuple[Any, ...]:
            lacking = len(keys) - len(self.keys_added(setup, keys))
            kind, *rest = _rank(setup)
            return lacking, kind, -len(_shared(setup.file.parent, config)), *rest

        if not (ranks := sorted(((rank(one), one) for one in self.setups()), key=lambda p: p[0])):
            return None
        best, *others = (one for own, one in ranks if own[:3] == ranks[0][0][:3])
        # One that adds keys which the config does not use is for another kind of model.
        others = [one for one in others if not {*one.functions} > {*best.functions}]
        decisive = others and _what_decides(best)
        if rivals := [one for one in others if _what_decides(one) != decisive]:
            options = " or ".join(f"--import {typed(s.file)}" for s in (best, *rivals))
            raise InputError(
                f"--import {self.path}: several of its scripts could have set up this config\n"
                f"  Name the one that you trained with: {options}"
            )
        return best

    def keys_added(self, setup: Setup, keys: Collection[str]) -> set[str]:
        homes = {file for name in setup.functions for file in self.defining(name)}
        # A project's own `get_cfg` copies defaults that lie beside it.
        beside = {file.parent for file in self.defining("get_cfg") if file in homes}
        texts = [text for f, text in self.texts.items() if f in homes or f.parent in beside]
        return _assigned("\n".join([*texts, *map(ast.unparse, setup.steps)]), keys)

    def defining(self, function: str) -> list[Path]:
        return [file for file, text in self.texts.items() if f"\ndef {function}(" in f"\n{text}"]

    def config_files(self, keys: Collection[str]) -> list[Path]:
        """Those with an `add_*_config` that sets one of the `keys`."""
        defines = re.compile(rf"^def {CONFIG_FUNCTION.pattern}\(", re.MULTILINE)
        return [
            f for f, text in self.texts.items() if defines.search(text) and _assigned(text, keys)
        ]

    def registering(self, name: str, near: Path) -> list[Path]:
        """The files that put `name` in a registry; of several, those nearest to `near`."""
        files = [f for f, text in self.texts.items() if name in text and _registers(f, name)]
        most = max((len(_shared(file, near)) for file in files), default=0)
        return [file for file in files if len(_shared(file, near)) == most]


def _rank(setup: Setup) -> tuple[Any, ...]:
    name = setup.file.stem
    kind = 0 if "train" in name else 1 + setup.file.with_name("__init__.py").is_file()
    return kind, len(setup.file.parts), name != "train_net", name != "train"


def _what_decides(setup: Setup) -> tuple[list[str], list[str], set[Path]]:
    """All in a script that can change a model: its steps, own methods, patches, and imports."""
    tree = tree_of(setup.file)
    named = (one for one in ast.walk(tree) if isinstance(one, ast.FunctionDef | ast.ClassDef))
    own = [one for one in named if one.name in USED_METHODS or _registers(setup.file, one.name)]
    sys.path.insert(0, str(setup.file.parent))
    try:
        reached = files_reached([setup.file])
    finally:
        del sys.path[0]
    steps = [ast.dump(step) for step in setup.steps if setup.variable in names_in(step, ast.Load)]
    files = {file for file in reached[1:] if _shapes_a_model(file, setup.functions)}
    return steps, [*map(ast.dump, [*own, *patches_in(setup.file)])], files


def _shapes_a_model(file: Path, functions: list[str]) -> bool:
    text = file.read_text("utf-8", "replace")
    marks = ["_REGISTRY.register(", *(f"def {name}(" for name in functions)]
    return any(mark in text for mark in marks) or bool(patches_in(file))


def _shared(one: Path, other: Path) -> list[str]:
    return os.path.commonprefix([one.parts, other.parts])  # type: ignore[return-value]


def _assigned(text: str, keys: Collection[str]) -> set[str]:
    names = set(re.findall(r"\.(\w+)\s*=(?!=)", text))
    return {key for key in keys if key.rpartition(".")[2] in names}


def _registers(file: Path, name: str) -> bool:
    for node in tree_of(file).body:
        calls = node.decorator_list if getattr(node, "name", None) == name else []  # type: ignore[attr-defined]
        if isinstance(node, ast.Expr) and name in names_in(node, ast.Load):
            calls = [node.value]
        if any(".register(" in ast.unparse(call) for call in calls):
            return True
    return False


def _setup_in(file: Path) -> Iterator[Setup]:
    """At most one."""
    for scope in ast.walk(tree_of(file)):
        is_guard = isinstance(scope, ast.If) and "__name__" in names_in(scope.test, ast.Load)
        body = scope.body if is_guard or isinstance(scope, ast.Module | ast.FunctionDef) else []  # type: ignore[attr-defined]
        for position, statement in enumerate(body):
            if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
                for variable in _merged_into(statement):
                    if steps := _steps(body[:position], variable, scope):
                        yield Setup(file, variable, steps)
                        return


def _merged_into(statement: ast.stmt) -> list[str]:
    methods = (n for n in ast.walk(statement) if getattr(n, "attr", "") == "merge_from_file")
    return [root for root in map(root_of, methods) if root]


def _steps(body: list[ast.stmt], variable: str, scope: ast.AST) -> tuple[ast.stmt, ...]:
    """Those that need nothing but the config and what the script imports or defines."""
    own = {node.arg for node in ast.walk(scope) if isinstance(node, ast.arg)}
    own = own if isinstance(scope, ast.FunctionDef) else set()
    steps: list[ast.stmt] = []
    for statement in body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            steps += [] if isinstance(scope, ast.Module) else [statement]
        elif variable not in names_in(statement, ast.expr_context):
            own |= names_in(statement, ast.Store)
        elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr):
            steps += [] if (own - {variable}) & names_in(statement, ast.Load) else [statement]
    return (*steps,) if any(variable in names_in(one, ast.Store) for one in steps) else ()
