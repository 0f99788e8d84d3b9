"""`d2trace.evaluate`: AP, mIoU or PQ of artifacts, and of the eager model beside them."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from d2trace.errors import InputError, tell
from d2trace.evaluation import coco_ap
from d2trace.origins import without_paths
from d2trace.runtime.artifact import Folders, listed_folders
from d2trace.runtime.images.depth import PixelRange
from d2trace.runtime.predictor import Predictor
from d2trace.runtime.side_inputs import check_complete
from d2trace.runtime.tiles.tiling import Tile
from d2trace.settings import ModelOptions
from d2trace.workflows.report import of_measurement
from d2trace.workflows.report.content import EXPORT, ORIGINAL, Report
from d2trace.workflows.report.file import Destination, reporting
from d2trace.workflows.report.speed import add_speed


def evaluate(
    artifact: Folders,
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str],
    *,
    category_ids: Sequence[int | None] | None = None,
    proposals: str | os.PathLike[str] | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
    max_detections: int | None = None,
    tile: Tile | None = None,
    overlap: float | None = None,
    pixel_range: PixelRange | None = None,
    device: str = "cpu",
    threads: int | None = None,
    report: Destination = None,
    config: Any = None,
    trust_code: bool = False,
    **model_options: Any,
) -> dict[str, coco_ap.Scores]:
    """What `d2trace eval` prints, as `scores["artifact"]["bbox"]["AP"]` and so on.

    Several artifacts have their scores under their paths. With `config`, the eager model's are
    under "eager". `model_options` are those of `build_model`, such as `weights` and `overrides`.
    A tensor in `inputs` serves all images, in the artifacts too.
    `annotations` is a COCO file of objects, a panoptic one, or a folder of label maps.
    """
    options = ModelOptions(trust_code=trust_code, **model_options)
    if config is None and (given := options.given("trust_code", "inputs")):
        raise InputError(
            f"options for the eager model ({', '.join(given)}) need its config\n"
            "  Add: --config CONFIG"
        )
    loading: dict[str, Any] = {
        "tile": tile,
        "overlap": overlap,
        "pixel_range": pixel_range,
        "threads": threads,
    }
    loading |= {"device": device, "trust_code": trust_code, "inputs": options.inputs}
    predictors = {folder: Predictor(folder, **loading) for folder in listed_folders(artifact)}
    for predictor in predictors.values():
        check_complete(predictor.signature, predictor.inputs)
    first, *others = predictors.values()
    notes = [note for one in predictors.values() for note in one.manifest.notes]
    reference: coco_ap.Model | None = None
    if config is not None:
        from d2trace.models.build import build

        model = build(config, options)  # first, as it says so if detectron2 is missing

        from d2trace.models.config.loading import NO_NAMES
        from d2trace.verify.detector.reference import Reference

        eager = Reference(model)
        reference = run = partial(eager, inputs=first.inputs)
        if first.tiling:
            reference = partial(first.tiling.run, lambda crops: [run(crops[0])], at_once=1)
        own = [*eager.info.notes, *eager.info.reference_notes]
        notes += [note for note in own if note != NO_NAMES]  # the artifact's names serve both
    tell(*dict.fromkeys(notes))
    with reporting(report, *predictors) as page:
        return coco_ap.evaluate(
            predictors if others else first,
            annotations,
            images,
            reference=reference,
            category_ids=category_ids,
            proposals=proposals,
            keypoint_sigmas=keypoint_sigmas,
            max_detections=max_detections,
            details=True,
            on_measured=partial(_add_to, page, predictors, threads) if page else None,
        )


def _add_to(
    report: Report,
    predictors: dict[str, Predictor],
    threads: int | None,
    measured: coco_ap.Measurement,
) -> None:
    """What a verification in the same command has put there stays."""
    names = {folder: os.path.basename(os.path.abspath(folder)) for folder in predictors}
    if len(set(names.values())) < len(names):
        names = {one: f"{n}: {without_paths(one)}" for n, one in enumerate(predictors, 1)}
    known_as = (
        {n: f"“{name}”" for n, name in names.items()} if len(names) > 1 else {"artifact": EXPORT}
    )
    measured = of_measurement.renamed(measured, {"eager": ORIGINAL, **known_as})
    report.manifests = {names[folder]: one.manifest for folder, one in predictors.items()}
    report.outcome = of_measurement.scores_in_words(measured)
    thresholds = next(iter(report.manifests.values())).thresholds
    report.accuracy = of_measurement.accuracy(measured, thresholds)
    report.pictures = report.pictures or of_measurement.pictures(measured)
    if not report.speed:
        add_speed(report, measured.seconds, f"{len(measured.truth.files)} images", threads)
