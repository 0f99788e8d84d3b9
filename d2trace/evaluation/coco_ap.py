"""COCO average precision, computed by pycocotools."""

import io
import os
import sys
from collections import Counter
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
from d2trace.signature import Signature

# Task -> metric -> percent. None where the data set has no object of that size.
Scores = dict[str, dict[str, float | None]]

_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
# COCO's rules: how many detections of one class count in one image.
_CAPS = {"bbox": 100, "segm": 100, "keypoints": 20}


def evaluate(
    predictor: Predictor,
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str],
    *,
    reference: Callable[..., Detections] | None = None,
    category_ids: Sequence[int] | None = None,
    proposals: str | os.PathLike[str] | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
    max_detections: int | None = None,
) -> dict[str, Scores]:
    """The AP of `predictor` under "artifact", and that of `reference` under "eager".

    An image that cannot be read is an error: leaving it out would change the score.
    `max_detections` of each class count in an image; COCO's rule is 100, and 20 for keypoints.
    """
    if max_detections is not None and max_detections < 1:
        raise InputError(f"--max-detections must be 1 or more, not {max_detections}")
    manifest, signature = predictor.manifest, Signature.of(predictor.manifest)
    data = coco.read_annotations(annotations)
    tasks = _tasks(signature, data, annotations)
    if any("neg_category_ids" in image for image in data["images"]):
        note(
            f"{annotations} is an LVIS file, and this is AP by COCO's rules, which count a "
            "detection as false even where its class was not annotated. For LVIS AP, use "
            "detectron2's LVISEvaluator with d2trace.evaluation.adapter.ArtifactModel"
        )
    _complete(data["annotations"], tasks, annotations)
    sigmas = _sigmas(data, keypoint_sigmas, annotations) if "keypoints" in tasks else None
    ids, how = coco.match_categories(manifest.labels, data["categories"], category_ids)
    print(f"categories matched {how}", file=sys.stderr)
    boxes_of = read_proposals(proposals, signature)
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
    decoded = decode_ahead(files, signature.channels)
    items = tqdm(decoded, total=len(files), unit="image", mininterval=1)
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

    caps = {task: max_detections or _CAPS[task] for task in tasks}
    _note_cuts(results, caps)
    _note_crowds(data["annotations"], manifest.thresholds.get("max_detections"))
    with redirect_stdout(io.StringIO()):  # pycocotools prints as it goes.
        truth = COCO()
        truth.dataset = {"info": {}, **data}
        truth.createIndex()
        return {
            name: {task: _score(truth, entries, task, sigmas, caps[task]) for task in tasks}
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


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _note_cuts(results: dict[str, list[dict[str, Any]]], caps: dict[str, int]) -> None:
    for name, entries in results.items():
        counts = Counter((entry["image_id"], entry["category_id"]) for entry in entries).values()
        for cap in sorted(set(caps.values())):
            if cut := sum(count - cap for count in counts if count > cap):
                tasks = " and ".join(task for task in caps if caps[task] == cap)
                note(
                    f"{tasks} AP ({name}) counts only the best {cap} detections of each class in "
                    f"an image, which leaves out {cut}. To count all: "
                    f"--max-detections {max(counts)}"
                )


def _note_crowds(objects: list[dict[str, Any]], limit: float | None) -> None:
    most = max(Counter(entry["image_id"] for entry in objects).values())
    if limit is not None and 0 < limit < most:
        note(
            f"an image has {most} objects, and the artifact reports at most {limit:g}. To find "
            f"more, export with: TEST.DETECTIONS_PER_IMAGE {most}"
        )


def _tasks(signature: Signature, data: dict[str, Any], path: object) -> list[str]:
    shapes = {spec.kind: spec.shape for spec in signature.outputs}
    if not {"box", "class"} <= set(shapes) or shapes["box"][-1] == 5:
        raise InputError(
            "COCO AP needs upright boxes with classes, which this model does not predict\n"
            "  Use its detectron2 evaluator with d2trace.evaluation.adapter.ArtifactModel."
        )
    if not data["annotations"]:
        raise InputError(f"{path} has no annotations\n  Pass a labelled split.")
    tasks = ["bbox"]
    for task, key, kind in (("segm", "segmentation", "mask"), ("keypoints",) * 3):
        if kind not in shapes:
            continue
        lacking = sum(not entry.get(key) for entry in data["annotations"])
        if lacking:
            note(f'no {task} AP, as {lacking} annotations lack "{key}"')
        else:
            tasks.append(task)
    return tasks


def _complete(entries: list[dict[str, Any]], tasks: list[str], path: object) -> None:
    """Fill in what labelling tools often leave out and pycocotools needs."""
    if any(entry.get("id") == 0 for entry in entries):
        note("pycocotools counts the annotation with id 0 as never found")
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
    truth: COCO, results: list[dict[str, Any]], task: str, sigmas: np.ndarray | None, cap: int
) -> dict[str, float | None]:
    # pycocotools takes an object's size from its box if it has one, so masks go without theirs.
    dropped = "bbox" if task == "segm" else None
    entries = [{key: value for key, value in row.items() if key != dropped} for row in results]
    evaluation = COCOeval(truth, truth.loadRes(entries) if entries else COCO(), task)
    if task == "keypoints":
        evaluation.params.kpt_oks_sigmas = sigmas
    evaluation.params.maxDets = [cap]
    evaluation.evaluate()
    evaluation.accumulate()
    # Not `summarize`, which knows only COCO's own caps. The axes: IoU, recall, class, size.
    precision = evaluation.eval["precision"][..., 0]
    overlaps, sizes = evaluation.params.iouThrs, evaluation.params.areaRngLbl
    overall = precision[..., sizes.index("all")]
    parts = {"AP": overall, "AP50": overall[overlaps == 0.5], "AP75": overall[overlaps == 0.75]}
    parts |= {f"AP{size[0]}": precision[..., i] for i, size in enumerate(sizes) if size != "all"}
    return {
        metric: float(values[values >= 0].mean()) * 100 if (values >= 0).any() else None
        for metric, values in parts.items()
    }
