"""`--without`: lets a project be imported although one of its modules is missing.

Projects import their CUDA extension even where they have a pure-torch path for the CPU, and for
their training they import names that only another version of a library has.
"""

import re
import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from d2trace.errors import InputError
from d2trace.models.config.sources import Missing, is_users
from d2trace.shell import typed


class LeftOut(InputError, RuntimeError):
    """A RuntimeError too, as a project may catch that to take its pure-torch path."""


class _Unusable(type):
    """A placeholder's members can be named and inherited from. Calling one fails."""

    def __getattr__(cls, name: str) -> "_Unusable":
        return unusable(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_call(cls.__name__)


def _refuse_call(name: str) -> NoReturn:
    raise LeftOut(
        f"{name} is needed after all, and --without left it out\n"
        "  Install it in a form that runs on a CPU, and drop that option."
    )


def unusable(owner: str, name: str) -> _Unusable:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unusable(f"{owner}.{name}", (), {})


def _deformable_attention(name: str, value: Any, shapes: Any, _starts: Any, *rest: Any) -> Any:
    from d2trace.models.config.attention_kernel import pure_form  # it needs torch

    if (own := pure_form()) is None:
        _refuse_call(name)
    return own(value, shapes, *rest[:2])


class _Placeholder(ModuleType):
    """For a module, or for a function or class of one: an import does not tell which."""

    def __getattr__(self, name: str) -> Any:
        if name == "ms_deform_attn_forward":
            return partial(_deformable_attention, f"{self.__name__}.{name}")
        return unusable(self.__name__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_call(self.__name__)

    def __mro_entries__(self, _bases: Any) -> tuple[type]:
        return (_Unusable(self.__name__, (), {}),)


class _Finder:
    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not any(f"{name}.".startswith(f"{known}.") for known in self.names):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code."""


_finder = _Finder()


def do_without(name: str) -> None:
    """From now on, importing `name` gives a placeholder. It stays, since the project keeps it."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"--without {name}: not a module's name\n  Write it as in an import.")
    if name in sys.modules and name not in _finder.names:
        raise InputError(f"--without {name}: it is already imported\n  Leave out the option.")
    _finder.names.add(name)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if _is_in_a_file(name):  # Python then asks no finder, and looks only here
        sys.modules.setdefault(name, _Placeholder(name))


def is_left_out(name: str) -> bool:
    return name in _finder.names


def _is_in_a_file(name: str) -> bool:
    """Whether `name` is a member of a module that is no package. Imports nothing."""
    top, *parts = name.split(".")
    spec = find_spec(top) if top not in _finder.names else None
    for part in parts[:-1]:
        places = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, places) if places else None
    return bool(parts and spec and spec.submodule_search_locations is None)


def missing_module(error: BaseException | None) -> str | None:
    """The module whose absence led to `error`, which a project may have put in its own words."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return error.name
        if isinstance(error, ImportError):
            found = re.match(r"cannot import name '(\w+)'", str(error))
            if found and (found[1][0] == "_" or not is_users(Path(error.path or ""))):
                return f"{error.name}.{found[1]}"
            if found := re.search(r"\b\w+(\.\w+)*\._(C|ext)\b", str(error)):
                return found[0]
        error = error.__cause__ or error.__context__
    return None


def advice_for(missing: dict[str, Missing]) -> str:
    """What to do about all of them."""
    names = {name: _to_install(name) for name in missing}
    lines = [f"{len(missing)} modules are missing:"] if len(missing) > 1 else []
    lines += [f"  {name}  {one.place}".rstrip() for name, one in missing.items() if lines]
    if called := {names[name]: None for name, one in missing.items() if one.is_called}:
        lines.append(f"Install {', '.join(called)}, which it calls while it is imported.")
    if others := [name for name, one in missing.items() if not one.is_called]:
        lines += [
            f"Install {', '.join(dict.fromkeys(map(names.__getitem__, others)))}, which it needs.",
            "If the model runs on a CPU without that, as with a CUDA extension that has a "
            f"pure-torch path, or what only training uses, {going_on_without(others)}",
        ]
    return "\n  ".join(lines)


def _to_install(name: str) -> str:
    top, _, member = name.partition(".")
    if member and not is_users(Path(getattr(sys.modules.get(top), "__file__", None) or "")):
        return f"the {top} that its guide names"
    return "opencv-python-headless" if name == "cv2" else name


def going_on_without(names: list[str]) -> str:
    options = [word for name in names for word in ("--without", name)]
    program = Path(sys.argv[0] if sys.argv else "")
    if "d2trace" not in (program.stem, program.name == "__main__.py" and program.parent.name):
        return f"add: {typed(*options)}"
    start = [sys.executable, "-m", "d2trace"] if program.suffix == ".py" else [sys.argv[0]]
    return f"run:\n    {typed(*start, *sys.argv[1:2], *options, *sys.argv[2:])}"
