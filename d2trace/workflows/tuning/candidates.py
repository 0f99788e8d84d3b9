"""Runs and exports candidates, and keeps what it has done so that a stopped search can go on."""

import hashlib
import inspect
import json
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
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
from d2trace.models.shortcuts import Shortcuts, short_side
from d2trace.models.weights.fingerprint import state_digest
from d2trace.publish import sha256, whole_file
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor
from d2trace.verify.detector.reference import Reference
from d2trace.workflows.export import export, verify_written
from d2trace.workflows.processes import MOST_PROCESSES, in_processes, results_of
from d2trace.workflows.tuning.data import Data
from d2trace.workflows.tuning.losses import Results
from d2trace.workflows.tuning.screening import FewerProposals, finds_the_same_sped_up, sped_up
from d2trace.workflows.tuning.search import steps_for

_PREFIX = "work-"
_CALIBRATION_IMAGES, _IMAGES_TO_TIME = 25, 3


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
        facts += [
            info.labels,
            data.truth.tasks,
            data.truth.regions and data.truth.regions.categories,
        ]
        facts += [state_digest(model), _code_of(model), __version__]
        self.folder = home / (_PREFIX + hashlib.sha256(repr(facts).encode()).hexdigest()[:12])
        # A bad image is found now, and a resumed run too learns the sizes that masks need.
        for _ in data.truth.pictures(data.read, {*data.searched, *data.held_out}):
            pass
        self.folder.mkdir(parents=True, exist_ok=True)
        self._counts = steps_for(model, info.rule)["proposals"]

    def run(self, candidate: Candidate, ids: Sequence[int]) -> Run:
        """In other processes, and only on the images that it has not seen yet."""
        if missing := sorted(set(ids) - self._runs_of(candidate).keys()):
            count = min(self.threads, MOST_PROCESSES, len(missing))
            shares = [missing[first::count] for first in range(count)]
            quick = not candidate.format and self._is_quick
            fewer = self._with_fewer_proposals(candidate) * (missing[0] in self.data.searched)
            parts = results_of(partial(self._each_image, candidate, fewer, quick), shares, count)
            by_image = {id_: runs for part in parts for id_, runs in part.items()}
            for number, one in enumerate([candidate, *fewer]):
                known = self._runs_of(one) | {id_: runs[number] for id_, runs in by_image.items()}
                with whole_file(self._file_of(one)) as draft:
                    draft.write_text(json.dumps(known))
        runs = [run for id_, run in sorted(self._runs_of(candidate).items()) if id_ in ids]
        return Run(
            [entry for run in runs for entry in run.results],
            float(np.median([run.seconds for run in runs])),
            sorted({name for run in runs for name in run.outputs}),
        )

    def exported(self, candidate: Candidate, verify: bool = False, to_time: bool = False) -> Path:
        """A file that is only there `to_time` is calibrated on as few images as will do. The usual
        winner is not, as it would then be exported twice."""
        files = [Path(self.data.truth.files[id_]) for id_ in self.data.searched]
        is_draft = to_time and (candidate.format, candidate.precision) != ("openvino", "int8")
        count = _IMAGES_TO_TIME if is_draft else _CALIBRATION_IMAGES
        calibrated = candidate.precision in ("int8", "mixed")
        folder = self.folder / f"{candidate.file_name}-{count * calibrated}"
        is_written = (folder / MANIFEST_NAME).exists()
        if not is_written or verify and not Manifest.read(folder).verification:
            (verify_written if is_written else partial(export, verify=verify))(
                self._shortened(candidate.shortcuts),
                folder,
                format=str(candidate.format),
                precision=candidate.precision,
                calibrate=self._calibration(folder, count) if calibrated else None,
                sample_images=files[:2],
                pixel_range=self._pixel_range,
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

    @cached_property
    def _is_quick(self) -> bool:
        """Whether the search may run on the sped-up model."""
        ((_, _, image),) = self.data.truth.pictures(self.data.read, self.data.searched[:1])
        half = Shortcuts(short_side(self.info.rule) // 2 or None)
        (is_same,) = in_processes(
            lambda one: finds_the_same_sped_up(self.reference(one), image), [half], 1
        )
        return is_same is True

    def _with_fewer_proposals(self, candidate: Candidate) -> list[Candidate]:
        """The search's later steps, which cost little beside this one."""
        most = 0 if candidate.format else candidate.shortcuts.proposals or 0
        counts = [count for count in self._counts if count < most]
        return [Candidate(replace(candidate.shortcuts, proposals=count)) for count in counts]

    def _file_of(self, candidate: Candidate) -> Path:
        return self.folder / f"{candidate.file_name}-by-image.json"

    def _runs_of(self, candidate: Candidate) -> dict[int, Run]:
        file = self._file_of(candidate)
        known = json.loads(file.read_bytes()) if file.exists() else {}
        return {int(id_): Run(*run) for id_, run in known.items()}

    def _each_image(
        self, candidate: Candidate, fewer: list[Candidate], quick: bool, ids: list[int]
    ) -> dict[int, list[Run]]:
        """The runs of the candidate, and of those with `fewer` proposals."""
        detect, data = self._detector(candidate, fewer, quick), self.data
        return {
            id_: [
                Run(results_for(data.truth, found, id_, data.categories), seconds, [*found.outputs])
                for found, seconds in detect(pixels)
            ]
            for id_, _, pixels in data.truth.pictures(data.read, ids)
        }

    def _detector(
        self, candidate: Candidate, fewer: list[Candidate], quick: bool
    ) -> Callable[[np.ndarray], Iterator[tuple[Detections, float]]]:
        if candidate.format:
            folder, threads = self.exported(candidate), torch.get_num_threads()
            return partial(_timed, Predictor(folder, threads=threads, trust_code=True))
        reference = self.reference(candidate.shortcuts)
        reference = sped_up(reference) if quick else reference
        if not fewer:
            return partial(_timed, reference)
        return FewerProposals(reference, [one.shortcuts.proposals or 0 for one in fewer])

    def _calibration(self, artifact: Path, count: int) -> Path:
        """Images in which the model finds something come first."""
        (folder := artifact.with_name(f"{artifact.name}-calibration")).mkdir(exist_ok=True)
        runs = self._runs_of(Candidate(Shortcuts()))
        ids = sorted(self.data.searched, key=lambda id_: not runs[id_].results)
        for number, file in enumerate(Path(self.data.truth.files[id_]) for id_ in ids[:count]):
            shutil.copyfile(file, folder / f"{number}{file.suffix}")
        return folder


def _timed(detect: Any, image: np.ndarray) -> Iterator[tuple[Detections, float]]:
    started = time.perf_counter()
    yield detect(image), time.perf_counter() - started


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
