"""`--without`: lets a project be imported although one of its modules is missing.

Projects import their CUDA extension even where they have a pure-torch path for the CPU.
"""

import re
import shlex
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from d2trace.errors import InputError
from d2trace.models.config.sources import Missing


class _Unusable(type):
    """A placeholder's members can be named and inherited from. Calling one fails."""

    def __getattr__(cls, name: str) -> "_Unusable":
        return unusable(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{cls.__name__} is needed after all, and --without left it out")


def unusable(owner: str, name: str) -> _Unusable:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unusable(f"{owner}.{name}", (), {})


class _Finder:
    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not any(f"{name}.".startswith(f"{known}.") for known in self.names):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: unusable(module.__name__, name)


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


def missing_module(error: BaseException | None) -> str | None:
    """The module whose absence led to `error`, which a project may have put in its own words."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return error.name
        if isinstance(error, ImportError):
            if found := re.match(r"cannot import name '(_\w+)'", str(error)):
                return f"{error.name}.{found[1]}"
            if found := re.search(r"\b\w+(\.\w+)*\._(C|ext)\b", str(error)):
                return found[0]
        error = error.__cause__ or error.__context__
    return None


def advice_for(missing: dict[str, Missing]) -> str:
    """What to do about all of them."""
    names = {name: "opencv-python-headless" if name == "cv2" else name for name in missing}
    lines = [f"{len(missing)} modules are missing:"] if len(missing) > 1 else []
    lines += [f"  {name}  {one.place}".rstrip() for name, one in missing.items() if lines]
    if called := [names[name] for name, one in missing.items() if one.is_called]:
        lines.append(f"Install {', '.join(called)}, which it calls while it is imported.")
    if others := [name for name, one in missing.items() if not one.is_called]:
        lines += [
            f"Install {', '.join(map(names.__getitem__, others))}, which it needs.",
            "If the model runs on a CPU without that, as with a CUDA extension that has a "
            f"pure-torch path, or what only training uses, {_going_on(others)}",
        ]
    return "\n  ".join(lines)


def _going_on(names: list[str]) -> str:
    options = [word for name in names for word in ("--without", name)]
    program = Path(sys.argv[0] if sys.argv else "")
    if "d2trace" not in (program.stem, program.name == "__main__.py" and program.parent.name):
        return f"add: {shlex.join(options)}"
    start = [sys.executable, "-m", "d2trace"] if program.suffix == ".py" else [sys.argv[0]]
    return f"run:\n    {shlex.join([*start, *sys.argv[1:2], *options, *sys.argv[2:]])}"
