"""Exports a config once, into a cache that several processes may use at the same time."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from d2trace.errors import D2TraceError, InputError, TraceError, VerificationError, first_line, tell
from d2trace.evaluation.instances import LOGITS
from d2trace.formats import get_format
from d2trace.machine import within_limit
from d2trace.models.build import build_model
from d2trace.models.weights.checkpoints import located
from d2trace.origins import cache_home
from d2trace.progress import Progress
from d2trace.publish import locked, sha256
from d2trace.runtime.predictor import Predictor
from d2trace.settings import ExportSettings
from d2trace.workflows.default_predictor.key import Key, key_of

KEPT = 8  # exports; the ones used longest ago go
_FASTEST_FIRST = ("openvino", "onnx", "graphmodule")  # on a CPU, as docs/speed.md measures


def cache_folder() -> Path:
    return cache_home() / "predictors"


def cached_export(cfg: Any, trust_code: bool, kind: type[Predictor]) -> Predictor:
    entry = _Entry(cfg, trust_code, kind)
    if (predictor := entry.opened()) is not None:
        with suppress(OSError):
            os.utime(entry.folder)
        return predictor
    try:
        entry.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        (lock := entry.folder / "lock").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write the cache {cache_folder()}: {error.strerror}\n"
            "  Set the environment variable D2TRACE_CACHE to another folder."
        ) from error
    with locked(lock, wait=False) as is_free:
        if not is_free:
            tell("another process is exporting this model; waiting for it")
    with locked(lock):
        predictor = entry.opened() or entry.exported()
    _drop_old_entries()
    return predictor


class _Entry:
    def __init__(self, cfg: Any, trust_code: bool, kind: type[Predictor]) -> None:
        self.device, self.trust_code, self.kind = str(cfg.MODEL.DEVICE), trust_code, kind
        if self.device.startswith("cuda") and not torch.cuda.is_available():
            raise InputError(
                f"MODEL.DEVICE is {self.device}, and there is no GPU\n  Set it to cpu."
            )
        if not cfg.MODEL.WEIGHTS:
            raise InputError("MODEL.WEIGHTS is empty\n  Set it to the checkpoint that you trained.")
        self.cfg = cfg.clone()
        self.cfg.merge_from_list(["TEST.AUG.ENABLED", False])
        self.location, file, _ = located(str(cfg.MODEL.WEIGHTS))
        self.sha256 = sha256(file)
        self.formats = (
            [*filter(_is_installed, _FASTEST_FIRST)] if self.device == "cpu" else ["graphmodule"]
        )
        self.key: Key = key_of(self.cfg, self.sha256, self.formats)
        self.folder = cache_folder() / self.key.name
        self.artifact = self.folder / "artifact"

    def opened(self) -> Predictor | None:
        """None if there is no export, or it is damaged or stale."""
        try:
            predictor = self._open()
        except (D2TraceError, OSError):
            return None
        return None if self.key.has_own_code and not self._is_current(predictor) else predictor

    def exported(self) -> Predictor:
        from d2trace.workflows.export import export

        say, model, before = Progress(), self._model(), None
        shutil.rmtree(self.artifact, ignore_errors=True)  # `export` would not replace a damaged one
        say(f"d2trace exports this model once, into {self.folder}")
        for name in self.formats:
            target = "cpu" if self.device == "cpu" else "gpu"
            try:
                with _without_idle_notes():
                    export(model, self.artifact, format=name, target=target, progress=say)
                break
            except (TraceError, VerificationError) as error:
                if name == self.formats[-1] or str(error) == before:  # then no format is at fault
                    raise
                tell(f"{name} does not serve, so the next format is tried: {first_line(error)}")
                before = str(error)
        return self._open()

    def _open(self) -> Predictor:
        threads, threshold = within_limit(torch.get_num_threads()), self.key.threshold
        return self.kind(
            self.artifact, device=self.device, threads=threads, score_threshold=threshold
        )

    def _model(self) -> nn.Module:
        model = build_model(self.cfg, f"{self.location}::plain", trust_code=self.trust_code)
        if (info := model.d2trace_info).source["weights_sha256"] != self.sha256:
            raise InputError(f"{self.location} changed while it was read\n  Try again.")
        model.d2trace_info = replace(info, rule=replace(info.rule, dtype="float32"))
        model.register_forward_hook(_keep_logits)
        return model

    def _is_current(self, predictor: Predictor) -> bool:
        """The user's code may read files or the environment as it runs, which no key shows."""
        from d2trace.workflows.default_predictor.recheck import still_agrees

        return still_agrees(self._model(), self.artifact, predictor)


@contextmanager
def _without_idle_notes() -> Iterator[None]:
    """Nobody is handed this artifact, and `metadata` has the class names."""

    def matters(note: logging.LogRecord) -> bool:
        return not re.search("--class-names|--recorded", note.getMessage())

    (logger := logging.getLogger("d2trace")).addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


def _keep_logits(_model: nn.Module, _inputs: Any, results: list[Any]) -> None:
    for result in results:
        if isinstance(result, dict) and "sem_seg" in result:
            result[LOGITS] = result["sem_seg"]


def _is_installed(name: str) -> bool:
    return all(map(find_spec, get_format(name).needs(ExportSettings(format=name))))


def _drop_old_entries() -> None:
    with suppress(OSError):
        entries = [
            one for one in cache_folder().iterdir() if re.fullmatch("[0-9a-f]{32}", one.name)
        ]
        for folder in sorted(entries, key=os.path.getmtime)[:-KEPT]:
            with locked(folder / "lock", wait=False) as is_free:
                if is_free:
                    shutil.rmtree(folder)
