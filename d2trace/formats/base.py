"""What a format is given, and what it must offer."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from d2trace.errors import InputError
from d2trace.formats.passes.runner import Pass, PassRunner
from d2trace.manifest import Labels
from d2trace.settings import ExportSettings
from d2trace.signature import Signature

Arrays = dict[str, np.ndarray]
# A loaded model file: named arrays in, named arrays out. Safe to call from several threads.
# One that keeps memory between calls may have `release_memory()`.
Session = Callable[[Arrays], Arrays]
Calibration = Callable[[], Iterator[Arrays]]


@dataclass(frozen=True)
class Draft:
    """A tuned GraphModule on its way to a file. `calibration` yields graph inputs, for int8.

    The format runs its "file" passes through `passes`, and adds the "load" passes that would help
    to `passes.applied`.
    """

    graph: Any
    signature: Signature
    labels: Labels
    passes: PassRunner
    calibration: Calibration | None = None

    @property
    def settings(self) -> ExportSettings:
        return self.passes.settings


@dataclass(frozen=True)
class LoadOptions:
    """`passes` names the "load" passes to apply. With `stock`, the file is opened just as its
    runtime's own documentation says. Sessions of one `identity` may share their weights.
    Without `trust_code`, nothing in the file may be run as code. A runtime may keep what it
    has compiled in the folder `scratch`."""

    device: str = "cpu"
    threads: int | None = None
    score_threshold: float | None = None
    passes: tuple[str, ...] = ()
    stock: bool = False
    identity: str = ""
    trust_code: bool = False
    scratch: Path | None = None


class Format(Protocol):
    """`files` are always written, the main one first. `libraries` get their versions recorded, and
    come with d2trace's `extra`. `has_own_loader` says that `open` differs from the stock way.
    `is_code` says that opening a file runs whatever its maker put in. `widens_16_bits` says that on
    a CPU the runtime may compute fp16 and bf16 layers in fp32."""

    name: str
    files: Sequence[str]
    extra: str
    libraries: Sequence[str]
    precisions: Sequence[str]
    passes: Sequence[Pass]
    has_own_loader: bool = False
    is_compiled: bool = False
    is_code: bool = False
    widens_16_bits: bool = False
    triton_backend: str | None = None

    def needs(self, settings: ExportSettings) -> Sequence[str]:
        """The modules that saving and verifying import."""
        return self.libraries

    def check(self, settings: ExportSettings) -> None:
        """Raises for a choice of settings that this format cannot serve."""
        return

    def engine(self, device: str) -> str:
        """What runs the file on a device on which it has opened, for reports."""
        return self.libraries[0]

    def write_rounding_copy(self, folder: Path, copy: Path) -> None:
        """Where `widens_16_bits`: writes `files` into `copy`, with each such tensor rounded."""
        return

    def save(self, draft: Draft, folder: Path) -> None: ...

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session: ...


def require_extra(extra: str, *modules: str) -> None:
    """Comes before each first use of a runtime, so it also turns their telemetry off."""
    for switch in (
        "ORT_DISABLE_TELEMETRY",
        "OPENVINO_TELEMETRY_OPTOUT",
    ):  # the second is NNCF's too
        os.environ.setdefault(switch, "1")
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise InputError(
            f"this needs {' and '.join(missing)}, from d2trace's '{extra}' extra\n"
            f"  Run: {sys.executable} -m pip install {' '.join(missing)}"
        )
