"""`--import`: loads the user's modules, so that they register their classes and config keys."""

import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from d2trace.errors import InputError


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


def import_user_code(name: str) -> ModuleType:
    """Import a module name, a .py file or a package folder."""
    path = Path(name).expanduser().resolve() if _is_path(name) else None
    root, dotted = (Path.cwd(), name) if path is None else _root_and_name(path)
    # It stays on the path, because the user's code may import its neighbours later.
    if str(root) not in sys.path and (path is not None or _lives_in(root, dotted)):
        sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(dotted)
    except Exception as error:
        hint = "Give a module that Python can import, a .py file or a package folder."
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and not f"{dotted}.".startswith(f"{missing}."):
            package = "opencv-python-headless" if missing == "cv2" else missing
            hint = f"Install {package}, which it needs."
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


def config_adders(modules: Iterable[ModuleType]) -> list[Callable]:
    """The modules' `add_*_config(cfg)` functions, each once, in the order they appear."""
    found: list[Callable] = []
    for module in modules:
        adders = _adders_in(module)
        # Many projects keep the function in `package.config` and do not re-export it.
        if not adders and hasattr(module, "__path__") and find_spec(f"{module.__name__}.config"):
            adders = _adders_in(import_user_code(f"{module.__name__}.config"))
        found += [adder for adder in adders if adder not in found]
    return found


def describe_failure(error: BaseException) -> str:
    """An exception from other people's code on one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if not re.search("importlib|^<", frame.filename)]
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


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


def _adders_in(module: ModuleType) -> list[Callable]:
    return [
        value
        for name, value in vars(module).items()
        if re.fullmatch(r"add_(\w+_)?config", name)
        and inspect.isfunction(value)
        and not value.__module__.startswith("detectron2.export")
        and sum(p.default is p.empty for p in inspect.signature(value).parameters.values()) == 1
    ]
