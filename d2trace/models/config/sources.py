"""Reads a project's Python files without running them: what they import, and what is missing."""

import ast
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from d2trace.installed import is_installed

IMPORTS = ast.Import | ast.ImportFrom
_EXTENSIONS = ("_C", "_ext")  # as projects name their compiled module
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Missing(NamedTuple):
    place: str  # of an import
    is_called: bool  # while the project is imported, so that no placeholder will do


def tree_of(file: Path) -> ast.Module:
    """Empty for a file that is no Python 3. Shared between callers, so not to be changed."""
    try:
        return _parsed(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


@lru_cache(maxsize=512)
def _parsed(text: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def is_users(file: Path) -> bool:
    homes = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2]
    return not is_installed(file) and not any(file.is_relative_to(home) for home in homes)


def files_reached(files: Iterable[Path]) -> list[Path]:
    """These, and the user's own files that importing them would run."""
    reached = dict.fromkeys(files)
    for file in (pending := list(reached)):
        for statement in _imports_in(tree_of(file).body):
            new = [one for one in files_of(statement, file) if one not in reached]
            reached |= dict.fromkeys(new)
            pending += new
    return list(reached)


def files_of(statement: ast.Import | ast.ImportFrom, file: Path) -> list[Path]:
    """The user's own files that an import in `file` names, with their packages."""
    found = []
    for root, parts in _targets(statement, file):
        for end in range(1, len(parts) + 1) if root else ():
            stem = Path(root, *parts[:end])
            found += [f for f in (stem / "__init__.py", Path(f"{stem}.py")) if f.is_file()][:1]
    return found


def missing_in(files: Iterable[Path], scripts: Collection[Path] = ()) -> dict[str, Missing]:
    """By name, the modules that these files import and that are not there. Of `scripts`, only
    those that are imported for their effect count."""
    found: dict[str, Missing] = {}
    for file in files:
        body = tree_of(file).body
        for statement in _imports_in(body):
            if file in scripts and not is_for_its_effect(statement, file):
                continue
            for (root, parts), alias in zip(_targets(statement, file), statement.names):
                if (name := _absent(root, parts)) is not None:
                    bound = bound_by(alias)
                    old = found.get(name, Missing(f"{file}:{statement.lineno}", False))
                    found[name] = old._replace(is_called=old.is_called or bound in _called(body))
    return found


def _targets(statement: ast.Import | ast.ImportFrom, file: Path) -> Iterator[tuple[str, list[str]]]:
    """For each name: the user's folder that it is in, or "", and its dotted parts."""
    for alias in statement.names:
        parts = [*filter(None, (getattr(statement, "module", "") or "").split("."))]
        parts += alias.name.split(".")
        if level := getattr(statement, "level", 0):
            package = file.parents[min(level, len(file.parents)) - 1]
            while (package / "__init__.py").is_file() and str(package) not in sys.path:
                package, parts = package.parent, [package.name, *parts]
            yield str(package), parts
        else:
            yield _home_of(parts[0]), parts


def _home_of(name: str) -> str:
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return ""
    places = [*(spec.submodule_search_locations or [str(spec.origin)])] if spec else []
    if not places or not (place := Path(places[0])).is_absolute() or not is_users(place):
        return ""
    return str(place.parent)


def _absent(root: str, parts: list[str]) -> str | None:
    if root and parts[-1] in _EXTENSIONS and (package := Path(root, *parts[:-1])).is_dir():
        stems = (package / f"{parts[-1]}{end}" for end in (*EXTENSION_SUFFIXES, ".py", ""))
        names = (n for n in ast.walk(tree_of(package / "__init__.py")) if isinstance(n, ast.Name))
        is_there = any(map(Path.exists, stems)) or any(one.id == parts[-1] for one in names)
        return None if is_there or ".".join(parts) in sys.modules else ".".join(parts)
    if root:
        return None
    if parts[0] not in sys.modules and not find_spec(parts[0]):
        return parts[0]
    return _absent_from_library([part for part in parts if part != "*"])


def _absent_from_library(parts: list[str]) -> str | None:
    """A module or a name that the installed version lacks, or a module that this needs."""
    for end in range(2, len(parts) + 1):
        name = ".".join(parts[:end])
        try:
            if name not in sys.modules:
                owner = import_module(name.rpartition(".")[0])
                _ = hasattr(owner, parts[end - 1]) or import_module(name)
        except ModuleNotFoundError as error:
            return error.name
        except Exception:  # the project's own import will show it
            return None
    return None


def _imports_in(body: list[ast.stmt]) -> Iterator[ast.Import | ast.ImportFrom]:
    """Those that always run, and that the file cannot do without."""
    for statement in body:
        if isinstance(statement, IMPORTS):
            yield statement
        elif isinstance(statement, ast.Try):
            yield from _imports_in(statement.body if all(map(_fails, statement.handlers)) else [])


def _fails(handler: ast.ExceptHandler) -> bool:
    """At once, or later: as detectron2 does, it may leave dummies that raise when they are used."""
    return isinstance(handler.body[-1], ast.Raise) or "create_dummy_" in ast.unparse(handler)


def _called(nodes: Iterable[ast.AST]) -> set[str]:
    """The names at the start of the calls and decorators that run on import."""
    names: set[str | None] = set()
    for node in nodes:
        called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
        names.update(map(root_of, called))
        if not isinstance(node, _DEFINITIONS | ast.If):
            names |= _called(ast.iter_child_nodes(node))
    return {name for name in names if name}


def patches_in(file: Path) -> list[ast.stmt]:
    """The statements by which importing it may change another module."""
    body = tree_of(file).body
    imported = [alias for one in body if isinstance(one, IMPORTS) for alias in one.names]
    return [one for one in body if is_patch(one, {*map(bound_by, imported)})]


def is_patch(statement: ast.stmt, modules: set[str]) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return "patch" in ast.unparse(statement.value.func) or root_of(statement.value) == "setattr"
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return any(isinstance(one, ast.Attribute) and root_of(one) in modules for one in targets)


def is_for_its_effect(statement: ast.stmt, file: Path) -> bool:
    """An `import` whose name the file never uses, so that it may be there to patch or register."""
    used = names_in(tree_of(file), ast.Load)
    return isinstance(statement, ast.Import) and not used.issuperset(map(bound_by, statement.names))


def bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def root_of(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def names_in(tree: ast.AST, use: type) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}
