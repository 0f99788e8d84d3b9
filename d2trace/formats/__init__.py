"""Artifact formats, one file each with its save and its load. Frameworks are imported lazily."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import numpy as np

from d2trace.errors import InputError

FORMATS = ("graphmodule", "onnx", "openvino", "torchscript")

# A loaded model file: named arrays in, named arrays out. Safe to call from several threads.
Session = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]


def get_format(name: str) -> ModuleType:
    """The module of a format. Each has `FILES`, `save` and `open_session`."""
    if name not in FORMATS:
        raise InputError(f"unknown format {name!r}\n  Choose one of: {', '.join(FORMATS)}")
    return import_module(f"d2trace.formats.{name}")
