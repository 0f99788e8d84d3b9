"""Tells the user's own code from that of the libraries that we know."""

import functools
import sys
import sysconfig
from pathlib import Path
from typing import Any

from d2trace.capture.own_code.forks import is_changed_module

_LIBRARIES = {"d2trace", "detectron2", "fvcore", "iopath", "numpy", "PIL", "torch", "torchao"}
_LIBRARIES |= {"torchvision", "sympy", "mpmath", "omegaconf", "yacs", "typing_extensions", "optree"}


def is_own(namespace: dict[str, Any]) -> bool:
    """Whether the module with these globals is neither a library that we know, nor generated."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    return isinstance(name, str) and _is_own_module(name, file if isinstance(file, str) else None)


def is_own_class(cls: type) -> bool:
    return is_own(getattr(sys.modules.get(cls.__module__), "__dict__", {}))


@functools.cache
def _is_own_module(name: str, file: str | None) -> bool:
    package = name.partition(".")[0]
    standard = package in sys.stdlib_module_names and (
        file is None or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    )
    generated = file is None and name != "__main__"
    return not (standard or generated or package in _LIBRARIES) or is_changed_module(name, file)
