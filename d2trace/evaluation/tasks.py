"""Which tasks a model and its labels have in common, and what scores each."""

import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from d2trace.errors import InputError
from d2trace.evaluation.matches import Matches
from d2trace.evaluation.panoptic_labels import is_panoptic, read_panoptic
from d2trace.evaluation.region_scores import PanopticScores, SemanticScores
from d2trace.evaluation.regions import PANOPTIC, SEMANTIC, Entry, of_task
from d2trace.evaluation.semantic_labels import read_label_folder
from d2trace.evaluation.truth import Truth, read_truth
from d2trace.formats.base import require_extra
from d2trace.manifest import Labels
from d2trace.runtime.coco import results as coco
from d2trace.runtime.detections import Detections


class Task(NamedTuple):
    """`metric` is its main figure, and a class's is `by_class`, a dash and its name."""

    title: str
    metric: str
    by_class: str


TASKS = {
    "bbox": Task("box AP", "AP", "AP"),
    "segm": Task("mask AP", "AP", "AP"),
    "keypoints": Task("keypoint AP", "AP", "AP"),
    SEMANTIC: Task("mIoU", "mIoU", "IoU"),
    PANOPTIC: Task("PQ", "PQ", "PQ"),
}
_LABELS_FOR = {
    "panoptic": "a JSON file in COCO's panoptic format, for PQ",
    "semantic": "a folder of label maps, for mIoU",
    "box": "a COCO file of objects, for AP",
}


def read_labels(
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str],
    kinds: Collection[str],
    labels: Labels,
    category_ids: Sequence[int | None] | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
) -> Truth:
    """`kinds` are those of the model's outputs, with "semantic" and "panoptic" for its maps."""
    path, folder = os.fspath(annotations), os.fspath(images)
    if not (usable := [words for kind, words in _LABELS_FOR.items() if kind in kinds]):
        raise InputError(
            "AP needs upright boxes with classes, and this model predicts neither those nor a "
            "label map\n  Use its detectron2 evaluator with "
            "d2trace.evaluation.adapter.ArtifactModel."
        )
    kind = "semantic" if os.path.isdir(path) else "panoptic" if is_panoptic(path) else "box"
    if kind == "box" and (kind in kinds or not os.path.exists(path)):
        return read_truth(path, folder, kinds, keypoint_sigmas)
    if kind == "semantic" and kind not in kinds and "box" in kinds:
        read_truth(path, folder, kinds)  # which names the labelling tool, if it knows the folder
    if kind not in kinds:
        raise InputError(f"{path} cannot measure this model\n  Pass {', or '.join(usable)}.")
    require_extra("segmentation", "hotcoco")
    if kind == "panoptic":
        return read_panoptic(path, folder, kinds, labels, category_ids)
    return read_label_folder(path, folder, labels.semantic_names, category_ids)


def results_for(
    truth: Truth, found: Detections, image_id: int, categories: Sequence[int | None] | None
) -> list[Entry]:
    objects = coco.to_results(found, image_id, categories) if "bbox" in truth.tasks else []
    return objects + (truth.regions.results(found, image_id, truth.tasks) if truth.regions else [])


def scores_of(
    truth: Truth, results: list[Entry], task: str, cap: int | None = None, ids: Any = None
) -> Matches | SemanticScores | PanopticScores:
    """Takes what `Matches` does."""
    if truth.regions and task in (SEMANTIC, PANOPTIC):
        kind = SemanticScores if task == SEMANTIC else PanopticScores
        return kind(truth.regions, results, ids or truth.files)
    return Matches(truth, of_task(results, task), task, cap, ids)
