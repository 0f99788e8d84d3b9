"""The report's accuracy and pictures, from results on labelled images."""

import copy
import heapq
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from d2trace.evaluation.coco_ap import Measurement
from d2trace.evaluation.regions import PANOPTIC, SEMANTIC, Entry, by_image, label_map_of, of_task
from d2trace.evaluation.tasks import TASKS
from d2trace.evaluation.truth import Truth
from d2trace.manifest import Labels
from d2trace.runtime.detections import Detections
from d2trace.workflows.report.content import ORIGINAL, Block, Table, counted, figure
from d2trace.workflows.report.differences import LABELS, VISIBLE, difference
from d2trace.workflows.report.pictures import MOST_PAIRS, pair_of

_THE_LABELS = "the labels"


def renamed(measured: Measurement, names: dict[str, str]) -> Measurement:
    """With the names that a reader knows the models by."""
    measured = copy.copy(measured)
    for key in ("scores", "results", "seconds"):
        setattr(measured, key, {names[name]: one for name, one in getattr(measured, key).items()})
    return measured


def scores_in_words(measured: Measurement) -> str:
    def of(name: str) -> str:
        figures = [(TASKS[task], one) for task, one in measured.scores[name].items()]
        return " and ".join(f"{figure(one[task.metric])} {task.title}" for task, one in figures)

    first, *others = measured.scores
    rest = "".join(f"; {name} has {of(name)}" for name in others)
    return (
        f"On {counted(len(measured.truth.files), 'labelled image')}, {first} has {of(first)}{rest}."
    )


def accuracy(measured: Measurement, thresholds: dict[str, float]) -> list[Block]:
    """`thresholds` are the first model's."""
    scores, blocks = measured.scores, list[Block]()
    first = next(iter(scores))
    for task, figures in scores[first].items():
        title, overall, metric = TASKS[task]
        rates, prefix = measured.rates.get(task), f"{metric}-"
        endings, rows = [key[len(metric) :] for key in figures if key.startswith(prefix)], []
        for ending in ("", *endings):
            name = ending[1:] if ending else "all classes"
            values = [
                one[task].get(metric + ending if ending else overall) for one in scores.values()
            ]
            shares = [rates[kind + ending] for kind in ("precision", "recall") if rates]
            if any(value is not None for value in (*values, *shares)):
                rows.append([name, *map(figure, values), *(figure(s, 0, "%") for s in shares)])
        headers = [f"{metric} of {name}" if len(scores) > 1 else metric for name in scores]
        blocks.append(Table([title, *headers, *["precision", "recall"] * bool(rates)], rows, 1))
    if boxes := scores[first].get("bbox"):
        threshold = thresholds.get("score", thresholds.get("fixed_score"))
        at = "" if threshold is None else f" at its score threshold of {threshold:g}"
        words = (
            f"Precision and recall are those of {first}{at}: the share of its detections that are "
            "right, and of the objects that it finds, with an overlap (IoU) of 0.5 or more."
        )
        if (best := boxes["F1 threshold"]) is not None:
            words += f" A threshold of {best:.2f} balances the two best (F1 {figure(boxes['F1'])})."
        blocks.append(words)
    return [*blocks, "AP, IoU and PQ run from 0 to 100, and more is better."]


def pictures(measured: Measurement) -> list[Block]:
    """Beside the original if that was run, and else beside the labels."""
    truth, results = measured.truth, {n: by_image(one) for n, one in measured.results.items()}
    base, tolerance = (ORIGINAL, VISIBLE) if ORIGINAL in results else (_THE_LABELS, LABELS)
    objects = by_image([one for one in truth.data.get("annotations", ()) if not one["iscrowd"]])
    sizes = {one["id"]: (one.get("height"), one.get("width")) for one in truth.data["images"]}
    names = {one["id"]: str(one.get("name", one["id"])) for one in truth.data.get("categories", ())}
    for entries in measured.results.values():  # a truth that a model gave may lack some classes
        for entry in of_task(entries, "bbox"):
            names.setdefault(entry["category_id"], f"class {entry['category_id']}")

    def sides(id_: int, name: str, masks: bool) -> dict[str, Detections]:
        if base == ORIGINAL:
            wanted = results[base].get(id_, [])
        else:
            wanted = objects.get(id_, []) + (truth.regions.read(id_)[1] if truth.regions else [])
        entries = {base: wanted, name: results[name].get(id_, [])}
        return {
            key: _as_detections(one, truth, names, sizes[id_], masks)
            for key, one in entries.items()
        }

    amounts = {}
    for id_, name in ((id_, name) for id_ in truth.files for name in results if name != base):
        wanted, got = sides(id_, name, False).values()
        amounts[id_, name] = difference(wanted, got, tolerance).amount
    blocks: list[Block] = []
    for id_, name in heapq.nlargest(MOST_PAIRS, amounts, key=amounts.__getitem__):
        ((_, file, image),) = truth.pictures(measured.read, [id_])
        wanted, got = (both := sides(id_, name, True)).values()
        title = os.path.basename(file)
        blocks.append(pair_of(title, image, both, difference(wanted, got, tolerance)))
    if base == _THE_LABELS:
        blocks.append("To see the original model in place of the labels, add --config.")
    return blocks


def _as_detections(
    entries: Sequence[Entry], truth: Truth, names: dict[int, str], size: Any, masks: bool
) -> Detections:
    """Classes are in the order of `names`, which is by category. Labels have no scores."""
    outputs, objects = {}, of_task(entries, "bbox")
    if objects:
        boxes = np.array([one["bbox"] for one in objects], np.float32)
        outputs["boxes"] = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        outputs["classes"] = np.array([[*names].index(one["category_id"]) for one in objects])
        if "id" not in objects[0]:
            outputs["scores"] = np.array([one["score"] for one in objects], np.float32)
        if masks and "scores" in outputs and "segmentation" in objects[0]:
            outputs["masks"] = np.stack([coco_mask.decode(o["segmentation"]) > 0 for o in objects])
    regions: Sequence[str] = ()
    if (
        truth.regions
        and SEMANTIC in truth.tasks
        and ("bbox" in truth.tasks or PANOPTIC not in truth.tasks)
    ):
        outputs["semantic"] = label_map_of(of_task(entries, SEMANTIC), size)
        regions = truth.regions.names
    elif truth.regions:
        index_of = {one["id"]: n for n, one in enumerate(truth.regions.categories)}
        segments = [one for one in of_task(entries, PANOPTIC) if one["category_id"] in index_of]
        segments = [{**one, "category_id": index_of[one["category_id"]]} for one in segments]
        outputs["semantic"] = label_map_of(segments, size)
        regions = [one["name"] for one in truth.regions.categories]
    return Detections(size, outputs, Labels([*names.values()], semantic_names=[*regions]))
