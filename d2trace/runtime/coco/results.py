"""Detections as COCO results, and classes as a data set's categories."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import Labels
from d2trace.runtime import rle
from d2trace.runtime.detections import Detections
from d2trace.runtime.outputs import KEYPOINT_THRESHOLD
from d2trace.runtime.polygons import polygons_of

# The kinds of output that a results file has a place for.
RESULT_KINDS = ("box", "score", "class", "mask", "keypoints", "count")
_GIVE_IDS = "  Give the category id of each class, in order: --category-ids"


def match_categories(
    labels: Labels, categories: list[dict[str, Any]], chosen: Sequence[int | None] | None = None
) -> tuple[list[int | None], str]:
    """The category id of each class (None if the data set lacks it), and how they were matched."""
    ids = sorted(category["id"] for category in categories)
    if chosen is not None:
        if absent := [number for number in chosen if number not in (*ids, None)]:
            raise InputError(f"category ids {absent} are not among {ids}")
        if labels.class_names and len(chosen) != len(labels.class_names):
            raise InputError(
                f"{len(chosen)} category ids were given for {len(labels.class_names)} classes\n"
                f"  Give one for each of: {_some(labels.class_names)}"
            )
        return list(chosen), "as given"
    if not labels.class_names:
        if labels.class_ids and set(labels.class_ids) <= set(ids):
            return list(labels.class_ids), "by the ids in the manifest"
        if labels.class_ids and len(labels.class_ids) != len(ids):
            raise InputError(
                f"the model's {len(labels.class_ids)} classes have no names, and other ids than "
                f"the data set's {len(ids)} categories\n{_GIVE_IDS} 1,2,3"
            )
        return list(ids), "in order of id, as detectron2 numbers them: the model has no class names"

    name_of = {category["id"]: str(category.get("name", "")) for category in categories}
    names = _respelled([name_of[number] for number in ids], labels.class_names)
    if names == labels.class_names:
        return list(ids), "by name"
    id_of = dict(zip(names, ids))
    shared = [name for name in labels.class_names if name in id_of]
    if not shared or any(names.count(name) > 1 for name in shared):
        raise InputError(
            f"the model's classes ({_some(labels.class_names)}) cannot be matched by name to the "
            f"data set's categories ({_some(names)})\n"
            f"{_GIVE_IDS} 1,2,3"
        )
    matched = [id_of.get(name) for name in labels.class_names]
    ignored = [name for name in labels.class_names if name not in id_of]
    unknown = [name for name in names if name not in labels.class_names]
    if ignored and unknown:  # such as "couch" and "sofa"
        as_option = ",".join("none" if number is None else str(number) for number in matched)
        raise InputError(
            f"the data set lacks the model's {_some(ignored)}, and the model lacks its "
            f"{_some([f'{name} (id {id_of[name]})' for name in unknown])}; some may be one class "
            f"under two names\n{_GIVE_IDS} {as_option}\n"
            "  That is the match by name. Put an id in place of each none that has one."
        )
    if ignored:
        return matched, f"by name; left out, as the data set lacks them: {_some(ignored)}"
    return matched, "by name" + f"; the model has no class for: {_some(unknown)}" * bool(unknown)


def _respelled(names: list[str], known: list[str]) -> list[str]:
    """Each as the one `known` name that differs from it only in case, spaces, _ or -, if any."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()

    spare: dict[str, list[str]] = {}
    for name in set(known) - set(names):
        spare.setdefault(plain(name), []).append(name)
    alike = ([] if name in known else spare.get(plain(name), []) for name in names)
    return [found[0] if len(found) == 1 else name for name, found in zip(names, alike)]


def check_size(image: dict[str, Any], size: tuple[int, ...], file: object) -> None:
    """Refuse an image whose annotations were drawn at another size or rotation."""
    stated = (image.get("height", size[0]), image.get("width", size[1]))
    if stated != size:
        raise InputError(
            f"{file} is {size[0]}x{size[1]} (height x width), and its annotations say "
            f"{stated[0]}x{stated[1]}\n  Check whether it was resized or has an EXIF rotation."
        )


def to_results(
    found: Detections, image_id: int | str, category_ids: Sequence[int | None] | None
) -> list[dict[str, Any]]:
    """Entries of a COCO results file. With no `category_ids`, the class index stands for the id."""
    boxes = found.boxes.copy()
    if boxes.shape[1] == 4:
        boxes[:, 2:] -= boxes[:, :2]
    results = []
    for index, label in enumerate(found.classes.tolist()):
        if category_ids is not None and label >= len(category_ids):
            raise InputError(
                f"the model predicts class {label}, and there are {len(category_ids)} categories\n"
                "  Check that the model and the annotations belong together."
            )
        category = label if category_ids is None else category_ids[label]
        if category is None:
            continue
        result = {"image_id": image_id, "category_id": category, "bbox": boxes[index].tolist()}
        result["score"] = float(found.scores[index])
        if found.has_masks:
            result["segmentation"] = rle.encode(*found.mask_patch(index), found.image_size)
        if found.keypoints is not None:
            # COCO's keypoints are pixel indices; the model's are coordinates, with centres at .5.
            points = found.keypoints[index] - np.array([0.5, 0.5, 0], np.float32)
            result["keypoints"] = points.ravel().tolist()
        results.append(result)
    return results


def to_annotations(found: Detections) -> list[dict[str, Any]]:
    """Entries of a data set, with a "class" where its ids will go."""
    entries = []
    for row, one in enumerate(found):
        corner, sides = one.box[:2], one.box[2:] - one.box[:2]
        area, polygons = float(sides.prod()), []
        if found.has_masks:
            patch = found.mask_patch(row)
            area, polygons = int(patch[2].sum()), [p.ravel().tolist() for p in polygons_of(*patch)]
        entry = {
            "class": one.class_index,
            "bbox": [*corner.tolist(), *sides.tolist()],
            "area": area,
        }
        entry |= {"iscrowd": 0, "segmentation": polygons, "score": one.score}
        if one.keypoints is not None:  # pixel indices, marked as visible or else as not labelled
            points = [
                [x - 0.5, y - 0.5, 2] if score > KEYPOINT_THRESHOLD else [0, 0, 0]
                for x, y, score in one.keypoints.tolist()
            ]
            shown = sum(mark > 0 for *_, mark in points)
            entry |= {"keypoints": sum(points, []), "num_keypoints": shown}
        entries.append(entry)
    return entries


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
