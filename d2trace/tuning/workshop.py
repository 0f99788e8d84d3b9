"""Runs and exports candidates, and keeps what it has done so that a stopped search can go on."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from d2trace.api import export
from d2trace.capture.working_copy import working_copy
from d2trace.errors import InputError
from d2trace.manifest import MANIFEST_NAME, Manifest
from d2trace.models.copies import cpu_copy
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo
from d2trace.models.shortcuts import Shortcuts
from d2trace.publish import sha256
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor
from d2trace.tuning.data import Data
from d2trace.tuning.losses import Results
from d2trace.tuning.processes import in_processes
from d2trace.verify.reference import Reference

_PREFIX = "work-"
_CALIBRATION_IMAGES = 40


@dataclass(frozen=True)
class Candidate:
    """Without a format, it is the eager model."""

    shortcuts: Shortcuts
    format: str | None = None
    precision: str = "fp32"

    def __str__(self) -> str:
        return f"{self.shortcuts}; " + (
            f"{self.format} {self.precision}" if self.format else "eager"
        )

    @property
    def measured_as(self) -> "Candidate":
        """An fp32 file finds what eager does, as the winner's verification shows."""
        return Candidate(self.shortcuts) if self.precision == "fp32" else self

    @property
    def file_name(self) -> str:
        return "-".join(map(str, (*asdict(self.shortcuts).values(), self.format, self.precision)))


class Workshop:
    """Works in a folder under `home` that is named after the model and the images."""

    def __init__(
        self, model: nn.Module, info: ModelInfo, data: Data, home: Path, threads: int
    ) -> None:
        self.model, self.info, self.data, self.threads = model, info, data, threads
        files = [data.truth.files[id_] for id_ in (*data.searched, *data.held_out)]
        facts = [info.source, asdict(info.rule), data.categories, data.searched, data.held_out]
        facts += [[sha256(Path(file)) for file in files], _settings_of(model)]
        self.folder = home / (_PREFIX + hashlib.sha256(repr(facts).encode()).hexdigest()[:12])
        if home.exists() and (
            not home.is_dir() or any(home.iterdir()) and not any(home.glob(_PREFIX + "*"))
        ):
            raise InputError(
                f"{home} is where the report goes, and d2trace did not make it\n"
                "  Move it away, or choose another output folder."
            )
        # A bad image is found now, and a resumed run too learns the sizes that masks need.
        for _ in data.truth.pictures(data.channels, {*data.searched, *data.held_out}):
            pass
        self.folder.mkdir(parents=True, exist_ok=True)

    def results(self, candidate: Candidate, held_out: bool = False) -> tuple[Results, float]:
        """On the searched or the held-out images, with the median seconds for one."""
        file = self.folder / f"{candidate.file_name}{'-held-out' * held_out}.json"
        if not file.exists():
            detect = self._detector(candidate)

            def timed(id_: int) -> tuple[Results, float]:
                started = time.perf_counter()
                return self.data.results(detect, [id_]), time.perf_counter() - started

            ids = sorted(self.data.held_out if held_out else self.data.searched)
            runs = in_processes(timed, ids, 1 if candidate.format else self.threads)
            entries = [entry for found, _ in runs for entry in found]
            (partial := file.with_suffix(".partial")).write_text(
                json.dumps([entries, np.median([seconds for _, seconds in runs])])
            )
            partial.replace(file)
        entries, median = json.loads(file.read_bytes())
        return entries, median

    def exported(self, candidate: Candidate, verify: bool = False) -> Path:
        folder = self.folder / candidate.file_name
        if (
            not (folder / MANIFEST_NAME).exists()
            or verify
            and not Manifest.read(folder).verification
        ):
            files = [Path(self.data.truth.files[id_]) for id_ in self.data.searched]
            calibrated = candidate.precision in ("int8", "mixed")
            export(
                self._shortened(candidate.shortcuts),
                folder,
                format=str(candidate.format),
                precision=candidate.precision,
                calibrate=self._calibration(candidate, files) if calibrated else None,
                sample_images=files[:2],
                verify=verify,
            )
        return folder

    def reference(self, shortcuts: Shortcuts) -> Reference:
        return Reference(working_copy(self._shortened(shortcuts), None, False))

    def drop_exports(self) -> None:
        for folder in self.folder.iterdir():
            if folder.is_dir():
                shutil.rmtree(folder)

    def _shortened(self, shortcuts: Shortcuts) -> nn.Module:
        copy = cpu_copy(self.model)
        shortcuts.change(copy)
        setattr(copy, INFO_ATTRIBUTE, replace(self.info, rule=shortcuts.resizing(self.info.rule)))
        return copy

    def _detector(self, candidate: Candidate) -> Callable[[np.ndarray], Detections]:
        if candidate.format is None:
            return self.reference(candidate.shortcuts)
        return Predictor(self.exported(candidate), threads=torch.get_num_threads())

    def _calibration(self, candidate: Candidate, files: list[Path]) -> Path:
        (folder := self.folder / f"{candidate.file_name}-calibration").mkdir(exist_ok=True)
        for number, file in enumerate(files[:_CALIBRATION_IMAGES]):
            shutil.copyfile(file, folder / f"{number}{file.suffix}")
        return folder


def _settings_of(model: nn.Module) -> list[Any]:
    """Thresholds and the like, which may have been edited in the config since the last run."""
    plain = int | float | str
    return [
        (name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, plain) or name.endswith("_topk")
    ]
