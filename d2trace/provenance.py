"""The manifest of a new artifact: what it holds, and what it was made from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from d2trace import __version__
from d2trace.capture.capture import Captured
from d2trace.errors import tell
from d2trace.formats import get_format
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.models.info import ModelInfo
from d2trace.passes.runner import PassRunner
from d2trace.publish import checksums, sha256
from d2trace.verify.branches import unchecked


def new_manifest(folder: Path, captured: Captured, info: ModelInfo, passes: PassRunner) -> Manifest:
    """The record of the files in `folder`, once they have been written."""
    settings = passes.settings
    return Manifest(
        settings.format,
        list(captured.signature.inputs),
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
            "score_threshold": settings.score_threshold,
        },
        versions=library_versions(settings.format),
        rewrites=captured.rewrites,
        passes=passes.names("capture", "graph", "file", "converted"),
        load_passes=passes.names("load"),
        checksums=checksums(folder),
        notes=[*info.notes, *info.reference_notes, *captured.notes],
        branches=captured.branches,
    )


def concluded(
    manifest: Manifest, folder: Path, report: dict[str, Any] | None, notes: Sequence[str] = ()
) -> Manifest:
    """Records the verification's report, or what goes unchecked without one."""
    notes = notes if report else unchecked(manifest.branches)
    tell(*notes)
    manifest = replace(manifest, verification=report, notes=[*manifest.notes, *notes])
    if (folder / RECORD_NAME).exists():
        manifest.checksums = {**manifest.checksums, RECORD_NAME: sha256(folder / RECORD_NAME)}
    manifest.write(folder)
    return Manifest.read(folder)


def library_versions(format: str) -> dict[str, str]:
    import detectron2

    versions = {"d2trace": __version__, "detectron2": getattr(detectron2, "__version__", "unknown")}
    for name in ["torch", "torchvision", "pillow", *get_format(format).libraries]:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
