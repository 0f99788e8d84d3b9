"""A project's own copy of detectron2: whether it is used, and what the installed one adds to it."""

import runpy
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from d2trace.errors import InputError
from d2trace.models.config.folders import fork_of, has_fork, subprojects
from d2trace.models.config.old_names import old_names_back
from d2trace.models.config.placeholders import do_without
from d2trace.models.config.upstream import changed_files, changed_in
from d2trace.shell import typed

USED_PACKAGES = ("config", "layers", "modeling", "data", "engine")
_ROI_ALIGN = "detectron2.layers.roi_align"  # it called a kernel that detectron2 no longer has
_CATALOG = "detectron2.data.catalog"  # it was no dict yet
# What d2trace imports from a package that an old fork has, and the module that defines it.
_LATER_NAMES = {
    "LazyConfig": "config.lazy",
    "instantiate": "config.instantiate",
    "ASPP": "layers.aspp",
}


def fork_to_use(folder: Path) -> Path | None:
    """The installed one serves for an old or inner copy whose models the project has left alone."""
    if (fork := fork_of(folder)) is None:
        inner = [*filter(has_fork, subprojects(folder))]
        if any(changed_files(one / "detectron2") for one in inner):
            raise InputError(
                f"--import {folder} holds several copies of detectron2, and not all are stock: "
                f"{', '.join(map(str, inner))}\n  Pass the folder of the project that you use."
            )
        return None
    first, is_main = _first_found(), fork == folder and not _is_old(fork)
    if is_main or first in (None, fork) or changed_files(fork / "detectron2"):
        if _is_old(fork) and first and (first == fork or "detectron2" not in sys.modules):
            _complete(fork)
        return fork
    import_module("detectron2")  # before the folder is on the path
    return None


def import_fork(fork: Path) -> None:
    """It must be on the path."""
    if (first := _first_found()) != fork:
        raise InputError(
            f"--import {fork} has its own detectron2, and the one in {first} came first\n"
            f"  Start Python with PYTHONPATH={typed(fork)}"
        )
    later = _complete(fork) if _is_old(fork) else None
    compiled = (fork / "detectron2" / f"_C{end}" for end in (*EXTENSION_SUFFIXES, ".py"))
    if not later and not any(map(Path.exists, compiled)):
        do_without("detectron2._C")  # few models call it, and those get an error
    with old_names_back():
        if later:
            later.add_names()
        for part in USED_PACKAGES:
            import_module(f"detectron2.{part}")


def _is_old(fork: Path) -> bool:
    """From before 0.5."""
    return not (fork / "detectron2" / "config" / "lazy.py").is_file()


def _first_found() -> Path | None:
    return _holder(find_spec("detectron2"))


def _holder(spec: ModuleSpec | None) -> Path | None:
    return Path(spec.origin).parent.resolve().parent if spec and spec.origin else None


@dataclass(frozen=True)
class _LaterModules:
    """Finds in the installed detectron2 what an old fork lacks. Both are the package's folders."""

    fork: Path
    installed: Path

    def find_spec(self, name: str, _path: Any, _target: Any = None) -> ModuleSpec | None:
        top, *parts = name.split(".")
        if top != "detectron2" or not parts:
            return None
        own = PathFinder.find_spec(name, [str(self.fork.joinpath(*parts[:-1]))])
        is_stock_align = own and name == _ROI_ALIGN and not changed_in(Path(str(own.origin)))
        if own and name != _CATALOG and not is_stock_align:
            return None
        return PathFinder.find_spec(name, [str(self.installed.joinpath(*parts[:-1]))])

    def add_names(self) -> None:
        registry = vars(import_module("detectron2.utils.registry"))  # LazyConfig draws on it
        for name, value in runpy.run_path(str(self.installed / "utils" / "registry.py")).items():
            registry.setdefault(name, value)
        for name, home in _LATER_NAMES.items():
            package = import_module(f"detectron2.{home.partition('.')[0]}")
            if not callable(getattr(package, name, None)):
                setattr(package, name, getattr(import_module(f"detectron2.{home}"), name))


def _complete(fork: Path) -> _LaterModules:
    if known := [one for one in sys.meta_path if isinstance(one, _LaterModules)]:
        return known[0]
    others = [path for path in sys.path if Path(path).resolve() != fork]
    installed = _holder(PathFinder.find_spec("detectron2", others)) or _first_found()
    if installed is None or _is_old(installed):
        raise InputError(
            f"the detectron2 in {fork} is older than 0.5, and d2trace needs a newer one beside it\n"
            "  Install one, and run d2trace from another folder."
        )
    sys.meta_path.insert(0, later := _LaterModules(fork / "detectron2", installed / "detectron2"))
    return later
