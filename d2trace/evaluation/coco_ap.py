"""AP, mIoU and PQ of predictors on a labelled data set."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from d2trace.errors import InputError, tell
from d2trace.evaluation.lvis_rules import MOST_DETECTIONS
from d2trace.evaluation.matches import Matches
from d2trace.evaluation.region_scores import LABELLED_ONLY
from d2trace.evaluation.tasks import TASKS, read_labels, results_for, scores_of
from d2trace.evaluation.truth import Truth
from d2trace.manifest import Manifest
from d2trace.runtime.bulk.files import read_proposals
from d2trace.runtime.bulk.stream import Reader, describe
from d2trace.runtime.coco import results as coco
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor
from d2trace.signature import Signature

# Task -> metric -> percent. None where the data set has no object of that size.
Scores = dict[str, dict[str, float | None]]
Model = Callable[..., Detections]

_METRICS = ["AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf", "F1", "F1 threshold"]
_METRICS += ["mIoU", LABELLED_ONLY, "fwIoU", "mACC", "pACC", "PQ", "SQ", "RQ", "PQ_th", "PQ_st"]


class Measurement:
    """All that a run has shown, by the model's name. `read` reads the images as the models do.

    `rates` has the precision and recall of the first model, for the tasks that have them.
    """

    def __init__(
        self,
        truth: Truth,
        read: Reader,
        results: dict[str, list[dict[str, Any]]],
        seconds: dict[str, list[float]],
        cap: int | None = None,
        details: bool = True,
    ) -> None:
        self.truth, self.read, self.results, self.seconds = truth, read, results, seconds
        self.scores: dict[str, Scores] = {name: {} for name in results}
        self.rates: Scores = {}
        for name, task in product(results, truth.tasks):
            scorer = scores_of(truth, results[name], task, cap)
            self.scores[name][task] = scorer.metrics(details)
            if details and isinstance(scorer, Matches) and task not in self.rates:
                self.rates[task] = scorer.precision_and_recall()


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
    on_measured: Callable[[Measurement], None] | None = None,
) -> dict[str, Scores]:
    """The scores of `predictor` under "artifact", and those of `reference` under "eager".

    Several predictors, given by name, have their scores under those names. `details` adds classes
    and F1. `on_measured` is given all that was found.
    An image that cannot be read is an error: leaving it out would change the score.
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
    labels = leader.manifest.labels
    truth = read_labels(annotations, images, kinds, labels, category_ids, keypoint_sigmas)
    if truth.regions and any(manifest.labels != labels for _, manifest in models.values()):
        raise InputError("these artifacts have different classes\n  Measure them one at a time.")
    matched = {
        name: coco.match_categories(manifest.labels, truth.data["categories"], category_ids)
        for name, (_, manifest) in models.items()
        if not truth.regions
    }
    for how in dict.fromkeys(how for _, how in matched.values()):
        print(f"categories matched {how}", file=sys.stderr)
    if truth.is_lvis:
        most = max_detections or MOST_DETECTIONS
        print(f"by LVIS's rules, with the best {most} detections of an image", file=sys.stderr)
    boxes_of = read_proposals(proposals, first)

    results: dict[str, list[dict[str, Any]]] = {name: [] for name in models}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    pictures = truth.pictures(leader.read)
    for id_, file, pixels in tqdm(pictures, total=len(truth.files), unit="image", mininterval=1):
        try:
            inputs = (pixels, _boxes(boxes_of[file])) if boxes_of else (pixels,)
            for name, (model, _) in models.items():
                started = time.perf_counter()
                found = model(*inputs)
                seconds[name].append(time.perf_counter() - started)
                if truth.sigmas is not None:
                    _check_keypoints(found, len(truth.sigmas))
                results[name] += results_for(
                    truth, found, id_, matched[name][0] if matched else None
                )
        except InputError as error:
            raise InputError(describe(error, file)) from error

    whole = [one for one in predictors.values() if not one.tiling]  # a limit is for each tile
    for limit in {one.manifest.thresholds.get("max_detections") for one in whole if matched}:
        _note_crowds(truth.data["annotations"], limit)
    measured = Measurement(truth, leader.read, results, seconds, max_detections, details)
    scores = measured.scores
    if any(LABELLED_ONLY in figures for tasks in scores.values() for figures in tasks.values()):
        tell(
            "some classes are predicted and never labelled. mIoU counts each as 0, as detectron2 "
            "v0.6 does; its git main reports the mIoU of labelled classes"
        )
    if on_measured:
        on_measured(measured)
    return scores


def format_scores(scores: dict[str, Scores]) -> str:
    """The result of `evaluate` as a table for each kind of figure, and one for its classes."""
    tables, first = [], next(iter(scores.values()))
    for kind in dict.fromkeys(TASKS[task].by_class for task in first):
        runs = [(task, name) for task in first if TASKS[task].by_class == kind for name in scores]
        shown = [one for one in _METRICS if any(one in scores[name][task] for task, name in runs)]
        rows = [[task, name, *map(scores[name][task].get, shown)] for task, name in runs]
        tables.append(_table(rows, ["", "", *shown]))
        if classes := [one for one in first[runs[0][0]] if one.startswith(f"{kind}-")]:
            rows = [
                [" ".join(one.partition("-")[2].split())]
                + [scores[name][task].get(one) for task, name in runs]
                for one in classes
            ]
            headers = [f"{task} {kind}\n{name}" for task, name in runs]
            tables.append(_table(rows, ["class", *headers]))
    return "\n\n".join(tables)


def _table(rows: list[list[Any]], headers: list[str]) -> str:
    """Names that look like numbers stay as they are."""
    names = [n for n, cell in enumerate(rows[0]) if isinstance(cell, str)]
    return tabulate(rows, headers, "plain", floatfmt=".2f", missingval="-", disable_numparse=names)


def _kinds(signature: Signature) -> set[str]:
    shapes = {
        one.name if one.kind == "label map" else one.kind: one.shape for one in signature.outputs
    }
    is_upright = {"box", "class"} <= set(shapes) and shapes["box"][-1] == 4
    return set(shapes) - ({"box"} if not is_upright else set())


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
