"""`--import`: loads the user's modules, so that they register their classes and config keys."""

import importlib
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from d2trace.errors import InputError
from d2trace.models.config.placeholders import advice_for, missing_module

_IMPORT_MACHINERY = r"importlib|^<|detectron2.config.lazy\.py"
_MARKS_OF_A_PROJECT = (".git", "setup.py", "pyproject.toml", "requirements.txt")


def listed(names: Any) -> list[str]:
    """One name or path, or several."""
    names = [names] if isinstance(names, str | os.PathLike) else names
    return [os.fspath(name) for name in names]


def _is_path(name: str) -> bool:
    return name.endswith(".py") or "/" in name or os.sep in name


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
    top = next((f for f in folders if any((f / m).exists() for m in _MARKS_OF_A_PROJECT)), None)
    # A checkout of detectron2 that holds the project must not hide the installed one.
    if top is not None and not (top / "detectron2" / "__init__.py").is_file():
        put_on_path(top)


def make_findable(name: str) -> None:
    """Do this before detectron2 is imported, and a copy of it beside the code is the one used."""
    path = Path(name).expanduser().resolve()
    if _is_path(name) and path.exists():
        root = _root_and_name(path)[0]
        put_project_on_path(root / path.name)
        put_on_path(root)
    elif not _is_path(name) and _lives_in(Path.cwd(), name):
        put_on_path(Path.cwd())


def import_user_code(name: str) -> ModuleType:
    """Import a module name, a .py file or a package folder."""
    path = Path(name).expanduser().resolve() if _is_path(name) else None
    dotted = name if path is None else _root_and_name(path)[1]
    make_findable(name)
    from d2trace.models.config.side_effects import Stopped, without_side_effects

    try:
        with without_side_effects(may_add=True):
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


def next_step(error: BaseException, otherwise: str) -> str:
    """What to do about an exception from other people's code."""
    missing = missing_module(error)
    return advice_for(missing) if missing else otherwise


def describe_failure(error: BaseException) -> str:
    """An exception from other people's code on one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if not re.search(_IMPORT_MACHINERY, frame.filename)]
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
