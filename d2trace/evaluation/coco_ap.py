"""COCO average precision of predictors on a labelled data set."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from d2trace.errors import InputError, tell
from d2trace.evaluation.lvis_rules import MOST_DETECTIONS
from d2trace.evaluation.matches import Matches
from d2trace.evaluation.truth import read_truth
from d2trace.manifest import Manifest
from d2trace.runtime.bulk.files import read_proposals
from d2trace.runtime.bulk.stream import describe
from d2trace.runtime.coco import results as coco
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor
from d2trace.signature import Signature

# Task -> metric -> percent. None where the data set has no object of that size.
Scores = dict[str, dict[str, float | None]]
Model = Callable[..., Detections]

_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf", "F1", "F1 threshold")


def evaluate(
    predictor: Predictor | Mapping[str, Predictor],
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str],
    *,
    reference: Model | None = None,
    category_ids: Sequence[int | None] | None = None,
    proposals: str | os.PathLike[str] | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
    max_detections: int | None = None,
    details: bool = False,
) -> dict[str, Scores]:
    """The AP of `predictor` under "artifact", and that of `reference` under "eager".

    Several predictors, given by name, have their scores under those names. `details` adds classes
    and F1. An image that cannot be read is an error: leaving it out would change the score.
    Every detection counts, or the best `max_detections` of each class in an image. An LVIS file
    has LVIS's rules, by which that number is for all classes together and is 300 by default.
    """
    if max_detections is not None and max_detections < 1:
        raise InputError(f"--max-detections must be 1 or more, not {max_detections}")
    predictors = dict(predictor) if isinstance(predictor, Mapping) else {"artifact": predictor}
    models: dict[str, tuple[Model, Manifest]] = {n: (p, p.manifest) for n, p in predictors.items()}
    leader = next(iter(predictors.values()))
    if reference is not None:
        models["eager"] = reference, leader.manifest
    first, *others = signatures = [Signature.of(manifest) for _, manifest in models.values()]
    takes = (first.channels, first.image.dtype, len(first.side_inputs))
    if any((one.channels, one.image.dtype, len(one.side_inputs)) != takes for one in others):
        raise InputError("these artifacts take different inputs\n  Measure them one at a time.")
    kinds = set.intersection(*map(_kinds, signatures))
    truth = read_truth(annotations, images, kinds, keypoint_sigmas)
    matched = {
        name: coco.match_categories(manifest.labels, truth.data["categories"], category_ids)
        for name, (_, manifest) in models.items()
    }
    for how in dict.fromkeys(how for _, how in matched.values()):
        print(f"categories matched {how}", file=sys.stderr)
    if truth.is_lvis:
        most = max_detections or MOST_DETECTIONS
        print(f"by LVIS's rules, with the best {most} detections of an image", file=sys.stderr)
    boxes_of = read_proposals(proposals, first)

    results: dict[str, list[dict[str, Any]]] = {name: [] for name in models}
    pictures = truth.pictures(leader.read)
    for id_, file, pixels in tqdm(pictures, total=len(truth.files), unit="image", mininterval=1):
        try:
            inputs = (pixels, _boxes(boxes_of[file])) if boxes_of else (pixels,)
            for name, (model, _) in models.items():
                found = model(*inputs)
                if truth.sigmas is not None:
                    _check_keypoints(found, len(truth.sigmas))
                results[name] += coco.to_results(found, id_, matched[name][0])
        except InputError as error:
            raise InputError(describe(error, file)) from error

    whole = [one for one in predictors.values() if not one.tiling]  # a limit is for each tile
    for limit in {one.manifest.thresholds.get("max_detections") for one in whole}:
        _note_crowds(truth.data["annotations"], limit)
    return {
        name: {
            task: Matches(truth, entries, task, max_detections).metrics(details)
            for task in truth.tasks
        }
        for name, entries in results.items()
    }


def format_scores(scores: dict[str, Scores]) -> str:
    """The result of `evaluate` as a table, and one more for the classes."""
    runs = [(task, name) for task in next(iter(scores.values())) for name in scores]
    task, name = runs[0]
    shown = [metric for metric in _METRICS if metric in scores[name][task]]
    rows = [[task, name, *map(scores[name][task].get, shown)] for task, name in runs]
    tables = [_table(rows, ["", "", *shown])]
    if classes := [metric for metric in scores[name][task] if metric.startswith("AP-")]:
        rows = [
            [" ".join(metric[3:].split()), *(scores[name][task][metric] for task, name in runs)]
            for metric in classes
        ]
        tables.append(_table(rows, ["class", *(f"{task} AP\n{name}" for task, name in runs)]))
    return "\n\n".join(tables)


def _table(rows: list[list[Any]], headers: list[str]) -> str:
    """Names that look like numbers stay as they are."""
    names = [n for n, cell in enumerate(rows[0]) if isinstance(cell, str)]
    return tabulate(rows, headers, "plain", floatfmt=".2f", missingval="-", disable_numparse=names)


def _kinds(signature: Signature) -> set[str]:
    shapes = {spec.kind: spec.shape for spec in signature.outputs}
    if not {"box", "class"} <= set(shapes) or shapes["box"][-1] == 5:
        raise InputError(
            "COCO AP needs upright boxes with classes, which this model does not predict\n"
            "  Use its detectron2 evaluator with d2trace.evaluation.adapter.ArtifactModel."
        )
    return set(shapes)


def _note_crowds(objects: list[dict[str, Any]], limit: float | None) -> None:
    most = max(Counter(entry["image_id"] for entry in objects).values())
    if limit is not None and 0 < limit < most:
        tell(
            f"an image has {most} objects, and the artifact reports at most {limit:g}. To find "
            f"more, export with: TEST.DETECTIONS_PER_IMAGE {most}"
        )


def _boxes(proposals: Any) -> Any:
    """As an array where possible; what is not is left for the predictor to explain."""
    try:
        return np.array(proposals, np.float32) if len(proposals) else np.zeros((0, 4), np.float32)
    except (TypeError, ValueError):
        return proposals


def _check_keypoints(found: Detections, count: int) -> None:
    if found.keypoints is not None and len(found) and found.keypoints.shape[1] != count:
        raise InputError(
            f"the model predicts {found.keypoints.shape[1]} keypoints, and the data set has "
            f"{count}\n  Check that they belong together."
        )
