"""Checks a published artifact again, against the model that it was made from."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import PIL

from d2trace.errors import InputError, VerificationError
from d2trace.formats import get_format
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.models.zoo import require_detectron2
from d2trace.runtime.artifact import check_trust, intact_artifact
from d2trace.runtime.predictor import load
from d2trace.settings import ExportSettings, ModelOptions
from d2trace.verify.driver import Suite, Verifier
from d2trace.verify.recorded.file import read_record
from d2trace.verify.recorded.suite import RecordedSuite
from d2trace.verify.routes import routes_to
from d2trace.workflows.original import reference_for
from d2trace.workflows.report.content import Report
from d2trace.workflows.report.file import Destination, reporting
from d2trace.workflows.report.of_verification import run_watched


def verify_artifact(
    artifact: str | os.PathLike[str],
    model: Any = None,
    *,
    sample_images: Sequence[Any] = (),
    pixel_range: tuple[float, float] | None = None,
    device: str = "cpu",
    max_loss: float | None = None,
    recorded: bool = False,
    report: Destination = None,
    progress: Callable[[str], None] | None = None,
    config: Any = None,
    **model_options: Any,
) -> dict[str, Any]:
    """Compare the artifact with eager detectron2, and give the figures. Raises if they differ.

    `model` and `config` are as for `export`; `model_options` are the keywords of `build_model`.
    What they leave out comes from the manifest, except code to run. With `recorded`, the results
    stored at export stand in for eager, and only the artifact's runtime is needed. `trust_code`
    also opens an artifact that is code. `report` names an HTML file, written whatever the verdict.
    """
    trust_code = (options := ModelOptions(**model_options)).trust_code
    path, say = Path(artifact).expanduser(), progress or (lambda _message: None)
    with reporting(report, path) as page:
        if recorded:
            if model is not None or len(sample_images) or config or options.given("trust_code"):
                raise InputError(
                    "--recorded compares with stored results, and builds no model\n"
                    "  Leave out the model options and --sample-image, or leave out --recorded."
                )
            return _against_record(path, str(device), max_loss, trust_code, page)
        require_detectron2("\n  To check the artifact without it, add --recorded.")
        manifest = load(path, device=device, trust_code=trust_code).manifest
        if manifest.part is not None and manifest.part["path"] is None:
            raise InputError(
                "this part was exported from example inputs, which were not stored\n"
                "  Export it again: every export is verified."
            )
        say("building the model")
        reference = reference_for(manifest, model, options, config)
        limit = (manifest.verification or {}).get("max_loss") if max_loss is None else max_loss
        routes = routes_to(path, manifest, device)

        def run(suite: Suite) -> dict[str, Any]:
            return run_watched(Verifier(suite, routes, limit, say), page)

        return _against_model(manifest, reference, sample_images, pixel_range, run)


def _against_model(
    manifest: Manifest,
    reference: Any,
    sample_images: Sequence[Any],
    pixel_range: tuple[float, float] | None,
    run: Callable[[Suite], dict[str, Any]],
) -> dict[str, Any]:
    from d2trace.tracing.precision import full_precision
    from d2trace.tracing.state import random_state_kept
    from d2trace.verify.detector.suite import DetectorSuite
    from d2trace.verify.samples import read_samples
    from d2trace.workflows.subjects import Part

    try:
        with random_state_kept(), full_precision():
            if manifest.part is None:
                samples = read_samples(sample_images, reference.info.rule, pixel_range)
                suite: Suite = DetectorSuite(manifest, reference, samples)
            else:
                path, settings = manifest.part["path"], ExportSettings(pixel_range=pixel_range)
                part = Part.of_model(reference.model, reference.info, path, settings, sample_images)
                suite = part.suite(manifest)
            return run(suite)
    except VerificationError as error:
        stored, used = (one.source.get("state_sha256") for one in (manifest, reference.info))
        if manifest.source.get("live") and not reference.info.source.get("live"):
            cause = "changes that no checkpoint holds" if stored == used else "other weights"
            raise VerificationError(
                f"{error}\n  It was exported from a live model, which may have had {cause}. "
                "Pass that model to d2trace.verify_artifact."
            ) from error
        if (made_with := manifest.versions.get("pillow")) != PIL.__version__:
            raise VerificationError(
                f"{error}\n  It resizes as the Pillow that exported it ({made_with or 'unknown'}), "
                f"and this is {PIL.__version__}. Releases differ by a grey level on tall images; "
                "if only those fail, export again here."
            ) from error
        raise


def _against_record(
    path: Path, device: str, max_loss: float | None, trust_code: bool, page: Report | None
) -> dict[str, Any]:
    folder, manifest = intact_artifact(path)
    check_trust(path, manifest, trust_code)
    if RECORD_NAME not in manifest.checksums:
        cause = next((note for note in manifest.notes if "--recorded" in note), None)
        if manifest.part is not None:
            cause = "results are recorded for whole models only"
        elif cause is None:
            how = "by an earlier d2trace" if manifest.verification else "with --no-verify"
            cause = f"it was exported {how}; a new, verified export has them"
        raise InputError(
            f"{path} holds no recorded results: {cause}\n"
            "  Where detectron2 is installed, `d2trace verify` checks it without --recorded."
        )
    scenes, limit = read_record(folder / RECORD_NAME, manifest)
    suite, routes = RecordedSuite(manifest, scenes), routes_to(path, manifest, device)[:1]
    try:
        report = run_watched(Verifier(suite, routes, limit if max_loss is None else max_loss), page)
    except VerificationError as error:
        raise VerificationError(
            f"{error}\n  It gave the recorded results where it was exported. On {device}, suspect "
            "a lower precision; a single stray detection may also be rounding, which only "
            "`d2trace verify` with detectron2 can prove."
        ) from error
    engine = get_format(manifest.format).engine(device)
    report.update(device=device, provider=engine, precision=manifest.precision)
    return report
