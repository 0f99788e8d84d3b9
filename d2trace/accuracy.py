"""`d2trace.evaluate`: COCO AP of an artifact, and of the eager model beside it."""

import os
from collections.abc import Sequence
from typing import Any

from d2trace.errors import InputError
from d2trace.evaluation import coco_ap
from d2trace.runtime.predictor import Predictor


def evaluate(
    artifact: str | os.PathLike[str],
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str],
    *,
    category_ids: Sequence[int] | None = None,
    proposals: str | os.PathLike[str] | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
    max_detections: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    config: Any = None,
    trust_code: bool = False,
    **model_options: Any,
) -> dict[str, coco_ap.Scores]:
    """What `d2trace eval` prints, as `scores["artifact"]["bbox"]["AP"]` and so on.

    With `config`, the eager model's scores are under "eager". `model_options` are those of
    `build_model`, such as `weights`, `overrides` and `imports`.
    """
    if config is None and (given := [name for name, value in model_options.items() if value]):
        raise InputError(
            f"options for the eager model ({', '.join(given)}) need its config\n"
            "  Add: --config CONFIG"
        )
    predictor = Predictor(artifact, device=device, threads=threads)
    reference, notes = None, list(predictor.manifest.notes)
    if config is not None:
        from d2trace.models.build import build_model
        from d2trace.verify.reference import Reference

        reference = Reference(build_model(config, trust_code=trust_code, **model_options))
        notes += [*reference.info.notes, *reference.info.reference_notes]
    for text in dict.fromkeys(notes):
        coco_ap.note(text)
    return coco_ap.evaluate(
        predictor,
        annotations,
        images,
        reference=reference,
        category_ids=category_ids,
        proposals=proposals,
        keypoint_sigmas=keypoint_sigmas,
        max_detections=max_detections,
    )
