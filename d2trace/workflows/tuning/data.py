"""The images of a search, those that are kept from it, and what counts as true in them."""

import os
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from d2trace.errors import InputError
from d2trace.evaluation.truth import Truth, read_truth
from d2trace.manifest import Labels
from d2trace.runtime import densepose
from d2trace.runtime.bulk.files import find_images
from d2trace.runtime.bulk.stream import Reader
from d2trace.runtime.coco import results as coco
from d2trace.signature import KNOWN_OUTPUTS
from d2trace.workflows.tuning.losses import Results

CONFIDENT = 0.5
_LEAST_IMAGES = 9
_HELD_OUT_EVERY = 3
# By output: its name for a user, and the task that would measure it.
_MEASURED_BY = {
    "masks": ("masks", "segm"),
    "mask_probs": ("masks", "segm"),
    "small_masks": ("masks", "segm"),
    "keypoints": ("keypoints", "keypoints"),
    "semantic": ("semantic map", None),
    "panoptic": ("panoptic map", None),
    **dict.fromkeys(densepose.OUTPUTS, ("DensePose maps", None)),
}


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
    categories = None
    if annotations is None:
        files = dict(enumerate(find_images([os.fspath(images)]), 1))
        tasks = ["bbox"] + ["segm"] * ("mask" in kinds)
        truth = Truth({"images": [{"id": id_} for id_ in files]}, files, tasks)
    else:
        truth = read_truth(annotations, images, kinds)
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
    known = [_MEASURED_BY[output] for output in _MEASURED_BY if output in outputs]
    own = sorted(set(outputs) - {*KNOWN_OUTPUTS, *_MEASURED_BY})
    return [*dict.fromkeys(name for name, task in known if task not in tasks), *own]


def with_own_truth(data: Data, baseline: Results, labels: Labels) -> Data:
    """The model's confident detections stand in for annotations."""
    confident = [entry for entry in baseline if entry["score"] >= CONFIDENT]
    objects: list[dict[str, Any]] = [
        {**entry, "id": number, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]}
        for number, entry in enumerate(confident, 1)
    ]
    names = dict(enumerate(labels.class_names))
    classes = sorted({entry["category_id"] for entry in objects})
    categories = [{"id": label, "name": names.get(label, str(label))} for label in classes]
    content = {**data.truth.data, "annotations": objects, "categories": categories}
    return replace(data, truth=replace(data.truth, data=content))
