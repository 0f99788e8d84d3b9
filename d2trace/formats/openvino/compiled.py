"""Keeps a compiled model, which OpenVINO opens in a fraction of the time that compiling takes.

Its own cache is written in place, is not checked when read, and never shrinks.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import openvino

_KEPT = 3


def kept_in(
    folder: Path, facts: Any, restore: Callable[[Any], Any], compile_anew: Callable[[], Any]
) -> Any:
    """`facts` are all that decides the compiled model. A file is named by them and its digest."""
    key = _digest(repr((facts, openvino.get_version())).encode())
    for file in folder.glob(f"{key}-*"):
        with suppress(OSError, RuntimeError, ValueError):
            if file.name == f"{key}-{_digest(content := np.memmap(file, np.uint8, 'c'))}":
                return restore(content)
    compiled = compile_anew()
    with suppress(OSError):  # it only saves time
        folder.mkdir(exist_ok=True)
        for old in sorted(folder.iterdir(), key=os.path.getmtime)[: 1 - _KEPT]:
            old.unlink()
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(written := compiled.export_model().getbuffer())
        os.replace(draft.name, folder / f"{key}-{_digest(written)}")
    return compiled


def _digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
