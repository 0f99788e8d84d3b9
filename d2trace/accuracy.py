"""`d2trace.evaluate`: COCO AP of artifacts, and of the eager model beside them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from d2trace.errors import InputError, tell
from d2trace.evaluation import coco_ap
from d2trace.manifest import Manifest
from d2trace.runtime.artifact import Folders, listed_folders
from d2trace.runtime.depth import PixelRange
from d2trace.runtime.predictor import Predictor
from d2trace.runtime.tiles import Tile, Tiling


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
    if config is None and (given := [name for name, value in model_options.items() if value]):
        raise InputError(
            f"options for the eager model ({', '.join(given)}) need its config\n"
            "  Add: --config CONFIG"
        )
    folders, notes = listed_folders(artifact), []
    models: dict[str, tuple[coco_ap.Model, Manifest]] = {}
    for folder in folders:
        predictor = Predictor(
            folder,
            device=device,
            threads=threads,
            tile=tile,
            overlap=overlap,
            pixel_range=pixel_range,
            trust_code=trust_code,
        )
        manifest = predictor.manifest
        notes += manifest.notes
        if tile is not None:  # its limit of detections is for each tile
            manifest = replace(manifest, thresholds={})
        models["artifact" if len(folders) == 1 else folder] = predictor, manifest
    if config is not None:
        from d2trace.models.build import build_model

        model = build_model(config, trust_code=trust_code, **model_options)

        from d2trace.verify.reference import Reference

        reference = Reference(model)
        manifest = next(iter(models.values()))[1]
        tiling = Tiling.of(tile, overlap, manifest)
        in_tiles = tiling and partial(tiling.run, lambda crops: [reference(crops[0])], at_once=1)
        models["eager"] = in_tiles or reference, manifest
        notes += [*reference.info.notes, *reference.info.reference_notes]
    tell(*dict.fromkeys(notes))
    options = category_ids, proposals, keypoint_sigmas, max_detections
    return coco_ap.compare(models, predictor.read, annotations, images, *options, details=True)
