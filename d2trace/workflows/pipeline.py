"""The one way from a subject to an artifact: capture, tune, save, verify, record."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from pathlib import Path

from torch import nn

from d2trace import __version__
from d2trace.capture.captured import Captured
from d2trace.errors import tell
from d2trace.formats import format_for, get_format, passes_for
from d2trace.formats.base import Calibration, Draft
from d2trace.formats.passes.pipeline import tune
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.models.info import ModelInfo
from d2trace.publish import checksums, sha256
from d2trace.settings import ExportSettings
from d2trace.verify.branches.account import unchecked
from d2trace.verify.branches.twins import Twins
from d2trace.verify.cases import Mismatch
from d2trace.verify.driver import Suite, Verifier
from d2trace.verify.routes import Route, routes_to
from d2trace.workflows.report.content import Report
from d2trace.workflows.report.of_verification import run_watched

Say = Callable[[str], None]


class Subject(ABC):
    """What is exported. `model` is never changed, and `settings` are those that suit it."""

    name: str
    model: nn.Module
    info: ModelInfo
    settings: ExportSettings
    calibration: Calibration | None = None

    @abstractmethod
    def capture(self, model: nn.Module, settings: ExportSettings) -> Captured:
        """Of `self.model`, or of a twin of it."""

    @abstractmethod
    def suite(self, manifest: Manifest) -> Suite: ...

    def record(self, manifest: Manifest, route: Route, folder: Path, say: Say) -> list[str]:
        """Stores results for `verify --recorded`, and gives notes on that."""
        return []

    def explained(self, mismatch: Mismatch, manifest: Manifest, say: Say) -> Exception:
        return mismatch


def run(
    subject: Subject, folder: Path, verify: bool, say: Say, page: Report | None = None
) -> Manifest:
    """Fills `folder`, which `publish.staged` has given. On an error it must not be published."""
    tell(*subject.info.notes, *subject.info.reference_notes)
    manifest = _write(subject, subject.model, subject.settings, folder, say)
    return finish(subject, manifest, folder, verify, say, page)


def finish(
    subject: Subject,
    manifest: Manifest,
    folder: Path,
    verify: bool,
    say: Say,
    page: Report | None = None,
) -> Manifest:
    """All that follows once the files of `manifest` are in `folder`."""
    settings, report = subject.settings, None
    notes = unchecked(manifest.branches)
    if verify:
        routes = routes_to(folder, manifest)
        twins = Twins(subject.model, manifest, settings, partial(_write, subject))
        try:
            verifier = Verifier(subject.suite(manifest), routes, settings.max_loss, say)
            report = run_watched(verifier, page, twins)
            notes = subject.record(replace(manifest, verification=report), routes[0], folder, say)
        except Mismatch as mismatch:
            raise subject.explained(mismatch, manifest, say) from mismatch.__cause__
    tell(*notes)
    manifest = replace(manifest, verification=report, notes=[*manifest.notes, *notes])
    if (folder / RECORD_NAME).exists():
        manifest.checksums = {**manifest.checksums, RECORD_NAME: sha256(folder / RECORD_NAME)}
    manifest.write(folder)
    if page:
        page.manifests = {page.name: manifest}
    return Manifest.read(folder)


def _write(
    subject: Subject,
    model: nn.Module,
    settings: ExportSettings,
    folder: Path,
    say: Say | None = None,
) -> Manifest:
    """A twin is written without a word."""
    passes = passes_for(settings)
    if say:
        say(f"tracing {subject.name}".strip())
    tune(captured := subject.capture(model, settings), passes)
    if say:
        tell(*captured.notes)
        say(f"saving as {settings.format}")
    manifest = manifest_of(captured, subject.info.for_squares(settings.square), settings)
    calibration = None if settings.calibrate is None else subject.calibration
    draft = Draft(captured.graph, captured.signature, subject.info.labels, passes, calibration)
    format_for(settings).save(draft, folder)
    manifest.passes = passes.names("capture", "graph", "file", "converted")
    manifest.load_passes, manifest.checksums = passes.names("load"), checksums(folder)
    manifest.write(folder)
    return manifest


def manifest_of(captured: Captured, info: ModelInfo, settings: ExportSettings) -> Manifest:
    return Manifest(
        settings.format,
        list(captured.inputs),
        list(captured.signature.outputs),
        labels=info.labels,
        precision=settings.precision,
        batch=settings.batch,
        static=list(settings.static) if settings.static else None,
        preprocessing=asdict(info.rule),
        thresholds=captured.thresholds,
        threshold_fixed_by=captured.threshold_fixed_by,
        threshold_only_filters=captured.threshold_only_filters,
        source={
            **info.source,
            "features": settings.features,
            "class_scores": settings.class_scores,
            "score_threshold": settings.score_threshold,
        },
        versions=_library_versions(settings.format),
        rewrites=captured.rewrites,
        notes=[*dict.fromkeys([*info.notes, *info.reference_notes, *captured.notes])],
        branches=captured.branches,
        part=captured.part,
    )


def _library_versions(format: str) -> dict[str, str]:
    versions = {"d2trace": __version__}
    for name in ["detectron2", "torch", "torchvision", "pillow", *get_format(format).libraries]:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
