"""`--import`: loads the user's modules, so that they register their classes and config keys."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from d2trace.errors import InputError
from d2trace.models.config.folders import (
    MARKS_OF_A_PROJECT,
    Folder,
    has_fork,
    is_project,
    keep_bytecode_out,
    subprojects,
)
from d2trace.models.config.forks import USED_PACKAGES, fork_to_use, import_fork
from d2trace.models.config.old_names import old_names_back
from d2trace.models.config.placeholders import advice_for, do_without, missing_module
from d2trace.models.config.sources import Missing, files_reached, is_users, missing_in

_IMPORT_MACHINERY = r"importlib|^<|detectron2.config.lazy\.py"
_OURS = Path(__file__).parents[2]


def listed(names: Any) -> list[str]:
    """One name or path, or several."""
    names = [names] if isinstance(names, str | os.PathLike) else names
    return [os.fspath(name) for name in names]


def _is_path(name: str) -> bool:
    if name.endswith(".py") or "/" in name or os.sep in name:
        return True
    # A checkout is often named as the package in it, which may be installed.
    is_module = name.isidentifier() and getattr(find_spec(name), "origin", None)
    return bool(name) and is_project(Path(name)) and not is_module


def _project_in(name: str) -> Path | None:
    path = Path(name).expanduser().resolve()
    return path if _is_path(name) and is_project(path) else None


def portable_name(name: str) -> str:
    """`name` in a form that means the same from another working directory."""
    if _is_path(name):
        return str(Path(name).expanduser().resolve())
    file = getattr(sys.modules.get(name), "__file__", None)
    local = Path(*name.split(".")).resolve()
    if file and Path(file).resolve() in (local.with_suffix(".py"), local / "__init__.py"):
        return str(Path(file).resolve())
    return name


def put_on_path(folder: Path) -> None:
    """It stays there, because the user's code may import its neighbours later."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def put_project_on_path(inner: Path) -> None:
    """Projects are run from their top folder, and import from there."""
    folders = (folder for folder in inner.resolve().parents if folder != Path.home())
    top = next((f for f in folders if any((f / m).exists() for m in MARKS_OF_A_PROJECT)), None)
    # A checkout of detectron2 that holds the project must not hide the installed one.
    if top is not None and not has_fork(top):
        put_on_path(top)


def make_findable(name: str) -> None:
    """Do this before detectron2 is imported, and a copy of it beside the code is the one used."""
    path = Path(name).expanduser().resolve()
    if _project_in(name):
        keep_bytecode_out(path)
        put_project_on_path(path)
        put_on_path(path)
        # Last, so that what is installed comes first.
        inner = (str(one) for one in subprojects(path) if not has_fork(one))
        sys.path += [one for one in inner if one not in sys.path]
    elif _is_path(name) and path.exists():
        root = _root_and_name(path)[0]
        put_project_on_path(root / path.name)
        put_on_path(root)
    elif not _is_path(name) and _lives_in(Path.cwd(), name):
        put_on_path(Path.cwd())


def prepare_imports(imports: Any, without: Any) -> None:
    """Do this before detectron2 is imported: a project's folder may hold a fork of it."""
    folders = filter(None, map(_project_in, listed(imports)))
    forks = {folder: fork for folder in folders if (fork := fork_to_use(folder))}
    for name in listed(imports):
        make_findable(name)
    for missing in listed(without):
        do_without(missing)
    for folder, fork in forks.items():
        put_on_path(fork)
        try:
            import_fork(fork)
        except InputError:
            raise
        except Exception as error:
            files = [fork / "detectron2" / part / "__init__.py" for part in USED_PACKAGES]
            scripts = [setup.file for setup in Folder(folder).setups()[:1]]
            raise InputError(
                f"the detectron2 in {fork} cannot be imported: {describe_failure(error)}\n  "
                + next_step(error, "Correct that line.", scripts, files)
            ) from error


def import_user_code(name: str) -> Any:
    """Import a module name, a .py file or a package folder.

    For a project this gives its `Folder`. The config will tell what to import from there.
    """
    if folder := _project_in(name):
        make_findable(name)
        return Folder(folder)
    path = Path(name).expanduser().resolve() if _is_path(name) else None
    dotted = name if path is None else _root_and_name(path)[1]
    make_findable(name)
    from d2trace.models.config.side_effects import Stopped, without_side_effects

    try:
        with without_side_effects(may_add=True), old_names_back():
            module = importlib.import_module(dotted)
    except Stopped as stop:
        raise InputError(
            f"--import {name} was stopped: {stop}\n"
            '  Move that step under `if __name__ == "__main__"`.'
        ) from None
    except Exception as error:
        hint = "Give a module that Python can import, a .py file or a package folder."
        if not f"{dotted}.".startswith(f"{missing_module(error)}."):
            hint = next_step(error, hint)
        raise InputError(f"--import {name} failed: {describe_failure(error)}\n  {hint}") from error
    origin = (
        Path(getattr(module, "__file__", None) or next(iter(module.__path__))) if path else None
    )
    if path and origin and origin.resolve() not in (path, path / "__init__.py"):
        raise InputError(
            f"--import {name}: the module name {dotted} already belongs to {origin}\n"
            "  Rename your file."
        )
    return module


def next_step(
    error: BaseException, otherwise: str, scripts: Iterable[Path] = (), files: Iterable[Path] = ()
) -> str:
    """What to do about an exception from other people's code.

    If a module is missing, that names all which the files on the way to it, or `files`, would
    miss, or `scripts` in what they cannot do without.
    """
    if (first := missing_module(error)) is None:
        return otherwise
    frames = traceback.extract_tb(error.__traceback__)
    running = [Path(frame.filename) for frame in frames if frame.name == "<module>"]
    reached = files_reached([*filter(is_users, running), *files, *(scripts := [*scripts])])
    with old_names_back():
        missing = missing_in(reached, scripts)
    if not any(f"{first}.".startswith(f"{name}.") for name in missing):
        missing = {first: Missing("", False), **missing}
    return advice_for(missing)


def describe_failure(error: BaseException) -> str:
    """An exception from other people's code on one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if not re.search(_IMPORT_MACHINERY, frame.filename)]
    frames = [frame for frame in frames if not Path(frame.filename).is_relative_to(_OURS)] or frames
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"


def _lives_in(folder: Path, dotted: str) -> bool:
    top = dotted.partition(".")[0]
    return (folder / top).is_dir() or (folder / f"{top}.py").is_file()


def _root_and_name(path: Path) -> tuple[Path, str]:
    if not path.exists():
        raise InputError(f"--import {path}: no such file or folder")
    if path.name == "__init__.py":
        path = path.parent
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts)
