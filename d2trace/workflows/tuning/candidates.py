"""Runs and exports candidates, and keeps what it has done so that a stopped search can go on."""

import hashlib
import inspect
import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from d2trace import __version__
from d2trace.capture.working_copy import working_copy
from d2trace.evaluation.tasks import results_for
from d2trace.manifest import MANIFEST_NAME, Manifest
from d2trace.models.copies import cpu_copy
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo
from d2trace.models.shortcuts import Shortcuts
from d2trace.models.weights.fingerprint import state_digest
from d2trace.publish import sha256, whole_file
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor
from d2trace.verify.detector.reference import Reference
from d2trace.workflows.export import export
from d2trace.workflows.processes import MOST_PROCESSES, results_of
from d2trace.workflows.tuning.data import Data
from d2trace.workflows.tuning.losses import Results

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
    def is_exact(self) -> bool:
        return self.measured_as == Candidate(Shortcuts())

    @property
    def file_name(self) -> str:
        return "-".join(map(str, (*asdict(self.shortcuts).values(), self.format, self.precision)))


class Run(NamedTuple):
    """`seconds` is the median for one image. `outputs` names all that the candidate gave."""

    results: Results
    seconds: float
    outputs: list[str]


class CandidateRunner:
    """Works in a folder under `home` that is named after the model and the images."""

    def __init__(
        self,
        model: nn.Module,
        info: ModelInfo,
        data: Data,
        home: Path,
        threads: int,
        pixel_range: tuple[float, float] | None,
    ) -> None:
        self.model, self.info, self.data, self.threads = model, info, data, threads
        self._pixel_range = pixel_range
        files = [data.truth.files[id_] for id_ in (*data.searched, *data.held_out)]
        facts: list[Any] = [
            info.source,
            asdict(info.rule),
            data.categories,
            data.searched,
            data.held_out,
        ]
        facts += [[sha256(Path(file)) for file in files], _settings_of(model), pixel_range]
        facts += [data.truth.tasks, data.truth.regions and data.truth.regions.categories]
        facts += [state_digest(model), _code_of(model), __version__]
        self.folder = home / (_PREFIX + hashlib.sha256(repr(facts).encode()).hexdigest()[:12])
        # A bad image is found now, and a resumed run too learns the sizes that masks need.
        for _ in data.truth.pictures(data.read, {*data.searched, *data.held_out}):
            pass
        self.folder.mkdir(parents=True, exist_ok=True)

    def run(self, candidate: Candidate, held_out: bool = False) -> Run:
        """On the searched or the held-out images, in other processes."""
        file = self.folder / f"{candidate.file_name}{'-held-out' * held_out}.json"
        if not file.exists():
            ids = sorted(self.data.held_out if held_out else self.data.searched)
            count = min(self.threads, MOST_PROCESSES, len(ids))
            shares = [ids[first::count] for first in range(count)]
            parts = results_of(lambda share: self._each_image(candidate, share), shares, count)
            runs = [run for part in parts for run in part]
            whole = Run(
                [entry for run in runs for entry in run.results],
                float(np.median([run.seconds for run in runs])),
                sorted({name for run in runs for name in run.outputs}),
            )
            with whole_file(file) as draft:
                draft.write_text(json.dumps(whole))
        return Run(*json.loads(file.read_bytes()))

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
                pixel_range=self._pixel_range,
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

    def _each_image(self, candidate: Candidate, ids: list[int]) -> list[Run]:
        detect, runs = self._detector(candidate), []
        for id_, _, pixels in self.data.truth.pictures(self.data.read, ids):
            started = time.perf_counter()
            results = results_for(
                self.data.truth, found := detect(pixels), id_, self.data.categories
            )
            runs.append(Run(results, time.perf_counter() - started, list(found.outputs)))
        return runs

    def _detector(self, candidate: Candidate) -> Callable[[np.ndarray], Detections]:
        if candidate.format is None:
            return self.reference(candidate.shortcuts)
        return Predictor(self.exported(candidate), threads=torch.get_num_threads(), trust_code=True)

    def _calibration(self, candidate: Candidate, files: list[Path]) -> Path:
        (folder := self.folder / f"{candidate.file_name}-calibration").mkdir(exist_ok=True)
        for number, file in enumerate(files[:_CALIBRATION_IMAGES]):
            shutil.copyfile(file, folder / f"{number}{file.suffix}")
        return folder


def _code_of(model: nn.Module) -> list[str]:
    """The checksums of the files that define its layers, which may have been edited too."""
    checksums = set()
    for kind in {type(module) for module in model.modules()}:
        with suppress(TypeError, OSError):  # a notebook's class has no file
            checksums.add(sha256(Path(inspect.getfile(kind))))
    return sorted(checksums)


def _settings_of(model: nn.Module) -> list[Any]:
    """Thresholds and the like, which may have been edited in the config since the last run."""
    plain = int | float | str
    return [
        (name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, plain) or name.endswith("_topk")
    ]
