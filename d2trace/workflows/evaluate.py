"""`d2trace.evaluate`: COCO AP of artifacts, and of the eager model beside them."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from d2trace.errors import InputError, tell
from d2trace.evaluation import coco_ap
from d2trace.runtime.artifact import Folders, listed_folders
from d2trace.runtime.images.depth import PixelRange
from d2trace.runtime.predictor import Predictor
from d2trace.runtime.tiles.tiling import Tile
from d2trace.settings import ModelOptions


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
    config: Any = None,
    trust_code: bool = False,
    **model_options: Any,
) -> dict[str, coco_ap.Scores]:
    """What `d2trace eval` prints, as `scores["artifact"]["bbox"]["AP"]` and so on.

    Several artifacts have their scores under their paths. With `config`, the eager model's are
    under "eager". `model_options` are those of `build_model`, such as `weights` and `overrides`.
    """
    options = ModelOptions(trust_code=trust_code, **model_options)
    if config is None and (given := options.given("trust_code")):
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
    loading |= {"device": device, "trust_code": trust_code}
    predictors = {folder: Predictor(folder, **loading) for folder in listed_folders(artifact)}
    first, *others = predictors.values()
    notes = [note for one in predictors.values() for note in one.manifest.notes]
    reference: coco_ap.Model | None = None
    if config is not None:
        from d2trace.models.build import build

        model = build(config, options)  # first, as it says so if detectron2 is missing

        from d2trace.verify.detector.reference import Reference

        reference = eager = Reference(model)
        if first.tiling:
            reference = partial(first.tiling.run, lambda crops: [eager(crops[0])], at_once=1)
        notes += [*eager.info.notes, *eager.info.reference_notes]
    tell(*dict.fromkeys(notes))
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
    )
