"""The images of a search, those that are kept from it, and what counts as true in them."""

import os
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from d2trace.errors import InputError
from d2trace.evaluation.regions import PANOPTIC, SEMANTIC, Regions, by_image, of_task
from d2trace.evaluation.tasks import read_labels
from d2trace.evaluation.truth import Truth
from d2trace.formats.base import require_extra
from d2trace.manifest import Labels
from d2trace.runtime import densepose
from d2trace.runtime.bulk.files import find_images
from d2trace.runtime.bulk.stream import Reader
from d2trace.runtime.coco import results as coco
from d2trace.runtime.draw import class_name
from d2trace.signature import KNOWN_OUTPUTS
from d2trace.workflows.tuning.losses import Results

CONFIDENT = 0.5
_LEAST_IMAGES = 9
_HELD_OUT_EVERY = 3
# By output: its name for a user, and the task that would measure it.
_MEASURED_BY = {
    "boxes": ("boxes", "bbox"),
    "masks": ("masks", "segm"),
    "mask_probs": ("masks", "segm"),
    "small_masks": ("masks", "segm"),
    "keypoints": ("keypoints", "keypoints"),
    "semantic": ("semantic map", SEMANTIC),
    "panoptic": ("panoptic map", PANOPTIC),
    **dict.fromkeys(densepose.OUTPUTS, ("DensePose maps", None)),
}
# Without annotations: the task for each kind of output.
_OWN_TASKS = {"box": "bbox", "mask": "segm", "semantic": SEMANTIC, "panoptic": PANOPTIC}


@dataclass(frozen=True)
class Data:
    """`categories` has the category id of each class, or is None if the class is its id."""

    truth: Truth
    categories: Sequence[int | None] | None
    read: Reader
    searched: list[int]
    held_out: list[int]


def read_data(
    annotations: str | os.PathLike[str] | None,
    images: str | os.PathLike[str],
    most: int,
    labels: Labels,
    read: Reader,
    kinds: set[str],
    category_ids: Sequence[int] | None,
) -> Data:
    """Without annotations nothing is true yet: see `with_own_truth`."""
    categories: Sequence[int | None] | None = None
    if annotations is None:
        files = dict(enumerate(find_images([os.fspath(images)]), 1))
        tasks, regions = [task for kind, task in _OWN_TASKS.items() if kind in kinds], None
        if {SEMANTIC, PANOPTIC} & {*tasks}:
            require_extra("segmentation", "hotcoco")
            regions = Regions(lambda _id: ((), []), labels.semantic_names, (), _own_category)
        truth = Truth({"images": [{"id": id_} for id_ in files]}, files, tasks, regions=regions)
    else:
        truth, categories = (
            read_labels(annotations, images, kinds, labels, category_ids),
            category_ids,
        )
        if not truth.regions:
            categories, _ = coco.match_categories(labels, truth.data["categories"], category_ids)
    if min(most, len(truth.files)) < _LEAST_IMAGES:
        raise InputError(
            f"tuning needs at least {_LEAST_IMAGES} images, and has {min(most, len(truth.files))}\n"
            "  Give it 60 or more that the model was not trained on."
        )
    ids = random.Random(0).sample(sorted(truth.files), min(most, len(truth.files)))
    held_out = ids[::_HELD_OUT_EVERY]
    return Data(truth, categories, read, [n for n in ids if n not in held_out], held_out)


def unmeasured(outputs: Collection[str], tasks: list[str]) -> list[str]:
    """What the model predicts, and could lose without any of the `tasks` showing it."""
    tasks = [*tasks, "bbox", "segm"] if PANOPTIC in tasks else tasks  # its things are those
    known = [_MEASURED_BY[output] for output in _MEASURED_BY if output in outputs]
    own = sorted(set(outputs) - {*KNOWN_OUTPUTS, *_MEASURED_BY})
    return [*dict.fromkeys(name for name, task in known if task not in tasks), *own]


def with_own_truth(data: Data, baseline: Results, labels: Labels) -> Data:
    """The model's confident detections and its label maps stand in for annotations."""
    confident = [entry for entry in of_task(baseline, "bbox") if entry["score"] >= CONFIDENT]
    objects: list[dict[str, Any]] = [
        {**entry, "id": number, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]}
        for number, entry in enumerate(confident, 1)
    ]
    names = dict(enumerate(labels.class_names))
    classes = sorted({entry["category_id"] for entry in objects})
    categories = [{"id": label, "name": names.get(label, str(label))} for label in classes]
    content = {**data.truth.data, "annotations": objects, "categories": categories}
    regions = data.truth.regions and _own_regions(data.truth.regions, baseline, content, labels)
    return replace(data, truth=replace(data.truth, data=content, regions=regions))


def _own_category(segment: dict[str, Any]) -> int:
    """Things and stuff may each be numbered from 0."""
    return 2 * segment["category_id"] + segment["isthing"]


def _own_regions(
    blank: Regions, baseline: Results, data: dict[str, Any], labels: Labels
) -> Regions:
    segments = of_task(baseline, PANOPTIC)
    entries = by_image([*of_task(baseline, SEMANTIC), *segments])
    sizes = {one["id"]: (one.get("height"), one.get("width")) for one in data["images"]}
    names = labels.semantic_names, labels.class_names or labels.semantic_names
    categories = [
        {"id": id_, "isthing": id_ % 2, "name": class_name(id_ // 2, names[id_ % 2])}
        for id_ in sorted({one["category_id"] for one in segments})
    ]
    return replace(
        blank, read=lambda id_: (sizes[id_], entries.get(id_, [])), categories=categories
    )
