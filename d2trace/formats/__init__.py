"""Artifact formats, one file each with its save and its load. Frameworks are imported lazily."""

import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import Manifest

FORMATS = ("graphmodule", "onnx", "openvino", "torchscript")
THRESHOLD_NAME = "score_threshold"  # of the constant in every model file

# A loaded model file: named arrays in, named arrays out. Safe to call from several threads.
Session = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]


def get_format(name: str) -> ModuleType:
    """The module of a format. Each has `FILES`, `PASSES`, `check`, `save` and `open_session`."""
    if name not in FORMATS:
        raise InputError(f"unknown format {name!r}\n  Choose one of: {', '.join(FORMATS)}")
    home = "torch." if name in ("graphmodule", "torchscript") else ""
    return import_module(f"d2trace.formats.{home}{name}")


@dataclass(frozen=True)
class SaveOptions:
    """`calibration` yields graph inputs, for int8."""

    skip_passes: Collection[str] = ()
    calibration: Callable[[], Iterator[dict[str, np.ndarray]]] | None = None


def require_extra(extra: str, *modules: str) -> None:
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise InputError(
            f"this needs {' and '.join(missing)}, from d2trace's '{extra}' extra\n"
            f"  Run: {sys.executable} -m pip install {' '.join(missing)}"
        )


def check_adjustable(manifest: Manifest, score_threshold: float | None) -> None:
    if score_threshold is not None and "score" not in manifest.thresholds:
        raise InputError(
            "this model has no score threshold that can be set\n"
            "  Leave the option out, and filter `scores` yourself."
        )
