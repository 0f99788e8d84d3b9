"""Reads labels in COCO's panoptic format: a JSON file, and a PNG of segment ids for each image."""

import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.evaluation.regions import (
    NO_LABEL,
    PANOPTIC,
    SEMANTIC,
    Entry,
    Regions,
    Size,
    region,
    semantic_regions,
)
from d2trace.evaluation.semantic_labels import read_pixels
from d2trace.evaluation.truth import Truth, image_files
from d2trace.manifest import Labels
from d2trace.runtime.coco.annotations import read_json
from d2trace.runtime.coco.results import match_categories


def is_panoptic(path: str) -> bool:
    """Without parsing it, which takes long for a large file of objects."""
    with suppress(OSError):
        content = Path(path).read_bytes()
        return any('"segments_info"'.encode(one) in content for one in ("utf-8", "utf-16-le"))
    return False


def read_panoptic(
    path: str, images: str, outputs: Collection[str], labels: Labels, ids: Any = None
) -> Truth:
    """For a model with these `outputs`. `ids` are those of --category-ids."""
    categories, entries, segments, names = _contents(path)
    folder = _folder_of(Path(path), names.values())
    if not labels.semantic_names or "box" in outputs and not labels.class_names:
        raise InputError(
            "PQ needs the names of the model's things and stuff, and it lacks some\n"
            "  Export with --class-names and the panoptic JSON file of the training set."
        )
    things, regions = _matched(labels, categories, ids)
    class_of = {category: index for index, category in enumerate(regions)}
    if things is not regions:  # Panoptic FPN's first semantic class stands for all things
        class_of |= {one["id"]: 0 for one in categories if one["isthing"]}
    tasks = [PANOPTIC] + [SEMANTIC] * ("semantic" in outputs)

    @cache
    def read(image_id: int) -> tuple[Size, list[Entry]]:
        pixels, listed = read_pixels(file := folder / names[image_id]), segments[image_id]
        numbers = pixels[..., :3] @ (1, 256, 256**2) if pixels.shape[2:] > (2,) else pixels
        if numbers.ndim != 2 or {*np.unique(numbers).tolist()} - {0} != set(listed):
            raise InputError(
                f"{file} shows other segments than {path} lists for it\n"
                "  Check that they belong together, and that the PNG is RGB and was not resized."
            )
        found, classes = [], np.full(numbers.shape, NO_LABEL, np.int32)
        for number, (category, crowd) in listed.items():
            found.append(region(mask := numbers == number, image_id, PANOPTIC, category, crowd))
            classes[mask] = class_of.get(category, NO_LABEL)
        found += semantic_regions(classes, image_id) if SEMANTIC in tasks else []
        return (numbers.shape[0], numbers.shape[1]), found

    def category_of(segment: Entry) -> int | None:
        return (things if segment["isthing"] else regions)[segment["category_id"]]

    data = {"images": entries}
    truth = Regions(read, labels.semantic_names, categories, category_of)
    return Truth(data, image_files(data, images, path), tasks, regions=truth)


def _contents(path: str) -> tuple[list[Entry], list[Entry], dict[int, Any], dict[int, str]]:
    """Categories and images; and by image, each segment's category and crowd flag, and the PNG."""
    data = read_json(path)
    try:
        categories = [
            {"id": int(one["id"]), "name": str(one["name"]), "isthing": int(one["isthing"])}
            for one in data["categories"]
        ]
        image_of = {str(one["id"]): one["file_name"].replace("\\", "/") for one in data["images"]}
        labelled = dict(enumerate(data["annotations"], 1))
        images = [{"id": n, "file_name": image_of[str(a["image_id"])]} for n, a in labelled.items()]
        known = {one["id"]: one["id"] for one in categories}
        segments = {
            number: {
                int(one["id"]): (known[int(one["category_id"])], int(one.get("iscrowd") or 0))
                for one in entry["segments_info"]
            }
            for number, entry in labelled.items()
        }
        names = {n: entry["file_name"].replace("\\", "/") for n, entry in labelled.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks the key or id {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not in COCO's panoptic format: {cause}\n  Correct the file."
        ) from error
    return categories, images, segments, names


def _folder_of(path: Path, names: Collection[str]) -> Path:
    """Beside the file, as COCO ships it, or beside its folder, as detectron2 lays it out."""
    places = [path.with_suffix(""), path.absolute().parent.parent / path.stem]
    for place in places:
        if all(os.path.isfile(place / name) for name in names):
            return place
    raise InputError(
        f"the PNG files that {path} names are not all in {' or '.join(map(str, places))}\n"
        "  Move or link their folder to one of those places."
    )


def _matched(
    labels: Labels, categories: list[Entry], chosen: Sequence[int | None] | None
) -> tuple[list[int | None], list[int | None]]:
    """The category of each class of things, and of each semantic class. Where a model numbers
    them together, the two are one list."""
    things, regions = labels.class_names, labels.semantic_names
    is_apart = things != regions[: len(things)]
    names = [*things, *regions[1:]] if is_apart else regions

    def as_known(name: str) -> str:  # detectron2 shortens COCO's
        return name if name in names else name.replace("-other", "").replace("-merged", "")

    renamed = [{**one, "name": as_known(one["name"])} for one in categories]
    ids, how = match_categories(Labels(names), renamed, chosen)
    print(f"categories matched {how}", file=sys.stderr)
    return (ids[: len(things)], [None, *ids[len(things) :]]) if is_apart else (ids, ids)
