"""Label maps as lists of regions, which are kept and stored as COCO results are."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from d2trace.runtime import rle
from d2trace.runtime.detections import Detections

SEMANTIC, PANOPTIC = "sem_seg", "panoptic_seg"  # the tasks, as detectron2 names them
NO_LABEL = -1
Entry = dict[str, Any]
Size = tuple[int, ...]


@dataclass(frozen=True)
class Regions:
    """What is true of the pixels. `read` gives the size and the regions of an image, by its id.

    A semantic region has its class index for a category, and `names` names those. `category_of`
    says which of the panoptic `categories` a predicted segment has, if any.
    """

    read: Callable[[int], tuple[Size, list[Entry]]]
    names: Sequence[str] = ()
    categories: Sequence[Entry] = ()
    category_of: Callable[[Entry], int | None] = field(default=lambda _segment: None)

    def results(self, found: Detections, image_id: int, tasks: Collection[str]) -> list[Entry]:
        entries = []
        if SEMANTIC in tasks and found.semantic is not None:
            entries += semantic_regions(found.semantic, image_id)
        for segment in (found.segments or ()) if PANOPTIC in tasks else ():
            if segment["area"] and (category := self.category_of(segment)) is not None:
                entries.append(
                    region(found.panoptic == segment["id"], image_id, PANOPTIC, category)
                )
        return entries


def region(mask: Any, image_id: int, task: str, category: int, crowd: int = 0) -> Entry:
    shape = rle.encode(0, 0, mask, mask.shape)
    entry = {"image_id": image_id, "task": task, "category_id": category}
    return {**entry, "segmentation": shape, "iscrowd": crowd}


def semantic_regions(labels: np.ndarray, image_id: int) -> list[Entry]:
    present = [label for label in np.unique(labels).tolist() if label != NO_LABEL]
    return [region(labels == label, image_id, SEMANTIC, label) for label in present]


def label_map_of(entries: Sequence[Entry], size: Size) -> np.ndarray:
    """Each pixel's category."""
    labels = np.full(size, NO_LABEL, np.int32, order="F")  # the order in which masks are decoded
    for entry in entries:
        labels[coco_mask.decode(entry["segmentation"]).view(bool)] = entry["category_id"]
    return np.ascontiguousarray(labels)


def by_image(entries: Sequence[Entry]) -> dict[int, list[Entry]]:
    grouped: dict[int, list[Entry]] = {}
    for entry in entries:
        grouped.setdefault(entry["image_id"], []).append(entry)
    return grouped


def of_task(entries: Sequence[Entry], task: str) -> list[Entry]:
    """Detections name no task, as one serves for boxes, masks and keypoints."""
    named = task if task in (SEMANTIC, PANOPTIC) else None
    return [entry for entry in entries if entry.get("task") == named]
