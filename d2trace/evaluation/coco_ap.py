"""COCO average precision, computed by pycocotools."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params
from tqdm import tqdm

from d2trace.bulk.files import read_proposals
from d2trace.bulk.stream import decode_ahead, describe
from d2trace.errors import InputError
from d2trace.runtime import coco
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor

# Task -> metric -> percent. None where the data set has no object of that size.
Scores = dict[str, dict[str, float | None]]

_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")


def evaluate(
    predictor: Predictor,
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str],
    *,
    reference: Callable[..., Detections] | None = None,
    category_ids: Sequence[int] | None = None,
    proposals: str | os.PathLike[str] | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
) -> dict[str, Scores]:
    """The AP of `predictor` under "artifact", and that of `reference` under "eager".

    An image that cannot be read is an error: leaving it out would change the score.
    """
    manifest = predictor.manifest
    data = coco.read_annotations(annotations)
    tasks = _tasks({spec.name: spec.shape for spec in manifest.outputs}, data, annotations)
    _complete(data["annotations"], tasks, annotations)
    sigmas = _sigmas(data, keypoint_sigmas, annotations) if "keypoints" in tasks else None
    ids, how = coco.match_categories(manifest.labels, data["categories"], category_ids)
    print(f"categories matched {how}", file=sys.stderr)
    boxes_of = read_proposals(proposals, manifest)
    files = [os.path.join(images, image["file_name"]) for image in data["images"]]
    if missing := [file for file in files if not os.path.isfile(file)]:
        raise InputError(
            f"{len(missing)} of the {len(files)} images in {annotations} are missing, such as "
            f"{missing[0]}\n  --images is the folder that each file_name starts from."
        )

    models: dict[str, Callable[..., Detections]] = {"artifact": predictor}
    if reference is not None:
        models["eager"] = reference
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in models}
    items = tqdm(decode_ahead(files), total=len(files), unit="image", mininterval=1)
    for item, image in zip(items, data["images"]):
        try:
            if item.pixels is None:
                raise InputError(str(item.error))
            coco.check_size(image, item.pixels.shape[:2], item.file)
            image["height"], image["width"] = item.pixels.shape[:2]
            inputs = (item.pixels, _boxes(boxes_of[item.file])) if boxes_of else (item.pixels,)
            for name, model in models.items():
                found = model(*inputs)
                if sigmas is not None:
                    _check_keypoints(found, len(sigmas))
                results[name] += coco.to_results(found, image["id"], ids)
        except InputError as error:
            raise InputError(describe(error, item.file)) from error

    with redirect_stdout(io.StringIO()):  # pycocotools prints as it goes.
        truth = COCO()
        truth.dataset = {"info": {}, **data}
        truth.createIndex()
        return {
            name: {task: _score(truth, entries, task, sigmas) for task in tasks}
            for name, entries in results.items()
        }


def format_scores(scores: dict[str, Scores]) -> str:
    """The result of `evaluate` as a table."""
    lines = [" " * 20 + "".join(f"{metric:>8}" for metric in _METRICS)]
    for task in scores["artifact"]:
        for name, by_task in scores.items():
            values = (by_task[task].get(metric) for metric in _METRICS)
            cells = "".join(f"{'-':>8}" if value is None else f"{value:8.2f}" for value in values)
            lines.append(f"{task:11}{name:9}{cells}")
    return "\n".join(lines)


def _tasks(outputs: dict[str, list[int | str]], data: dict[str, Any], path: object) -> list[str]:
    if not {"boxes", "classes"} <= set(outputs) or outputs["boxes"][-1] == 5:
        raise InputError(
            "COCO AP needs upright boxes with classes, which this model does not predict\n"
            "  Use its detectron2 evaluator with d2trace.evaluation.adapter.ArtifactModel."
        )
    if not data["annotations"]:
        raise InputError(f"{path} has no annotations\n  Pass a labelled split.")
    tasks = ["bbox"]
    for task, key, names in (
        ("segm", "segmentation", {"masks", "mask_probs"}),
        ("keypoints", "keypoints", {"keypoints"}),
    ):
        if not names & set(outputs):
            continue
        lacking = sum(not entry.get(key) for entry in data["annotations"])
        if lacking:
            print(f'note: no {task} AP, as {lacking} annotations lack "{key}"', file=sys.stderr)
        else:
            tasks.append(task)
    return tasks


def _complete(entries: list[dict[str, Any]], tasks: list[str], path: object) -> None:
    """Fill in what labelling tools often leave out and pycocotools needs."""
    if any(entry.get("id") == 0 for entry in entries):
        print("note: pycocotools counts the annotation with id 0 as never found", file=sys.stderr)
    renumber = not all(isinstance(entry.get("id"), int) for entry in entries)
    for index, entry in enumerate(entries):
        box = entry.get("bbox")
        if not (isinstance(box, list) and len(box) == 4 and _all_numbers(box)):
            raise InputError(
                f'{path}: annotations[{index}] has no valid "bbox"\n  It is [x, y, width, height].'
            )
        if renumber:
            entry["id"] = index + 1
        entry.setdefault("iscrowd", 0)
        entry.setdefault("area", box[2] * box[3])
        if "keypoints" in tasks:
            entry.setdefault("num_keypoints", sum(flag > 0 for flag in entry["keypoints"][2::3]))
        if "segm" in tasks and isinstance(entry["segmentation"], list):
            for polygon in entry["segmentation"][:1]:  # pycocotools goes by the first alone.
                if not (isinstance(polygon, list) and len(polygon) >= 6 and _all_numbers(polygon)):
                    raise InputError(
                        f'{path}: annotations[{index}] has no valid "segmentation"\n'
                        "  It is RLE, or a list of polygons of three or more x, y points."
                    )


def _all_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _boxes(proposals: Any) -> Any:
    """As an array where possible; what is not is left for the predictor to explain."""
    try:
        return np.array(proposals, np.float32) if len(proposals) else np.zeros((0, 4), np.float32)
    except (TypeError, ValueError):
        return proposals


def _sigmas(data: dict[str, Any], given: Sequence[float] | None, path: object) -> np.ndarray:
    sigmas = Params("keypoints").kpt_oks_sigmas if given is None else np.array(given, float)
    for entry in data["annotations"]:
        if len(entry["keypoints"]) != 3 * len(sigmas):
            raise InputError(
                f"{path} has {len(entry['keypoints']) // 3} keypoints for an object, and there "
                f"are {len(sigmas)} OKS sigmas\n"
                "  Give the config's TEST.KEYPOINT_OKS_SIGMAS: --keypoint-sigmas 0.05,0.05,..."
            )
    return sigmas


def _check_keypoints(found: Detections, count: int) -> None:
    if found.keypoints is not None and len(found) and found.keypoints.shape[1] != count:
        raise InputError(
            f"the model predicts {found.keypoints.shape[1]} keypoints, and the data set has "
            f"{count}\n  Check that they belong together."
        )


def _score(
    truth: COCO, results: list[dict[str, Any]], task: str, sigmas: np.ndarray | None
) -> dict[str, float | None]:
    # pycocotools takes an object's size from its box if it has one, so masks go without theirs.
    dropped = "bbox" if task == "segm" else None
    entries = [{key: value for key, value in row.items() if key != dropped} for row in results]
    evaluation = COCOeval(truth, truth.loadRes(entries) if entries else COCO(), task)
    if task == "keypoints":
        evaluation.params.kpt_oks_sigmas = sigmas
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    metrics = [metric for metric in _METRICS if (task, metric) != ("keypoints", "APs")]
    return {
        metric: float(value) * 100 if value >= 0 else None
        for metric, value in zip(metrics, evaluation.stats)
    }
