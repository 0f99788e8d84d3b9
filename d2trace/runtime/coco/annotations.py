"""Reads a COCO annotation file, as labelling tools write them, into one clean form."""

import json
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

from d2trace.errors import InputError
from d2trace.runtime.coco.other_labels import other_format

_REQUIRED: dict[str, dict[str, Any]] = {
    "images": {"id": int | str, "file_name": str},
    "categories": {"id": int},
    "annotations": {"image_id": int | str, "category_id": int},
}
_NUMERIC = {
    "images": ("height", "width"),
    "categories": ("id",),
    "annotations": (
        *("id", "category_id", "iscrowd", "area"),
        *("bbox", "segmentation", "keypoints", "num_keypoints"),
    ),
}
_FLAGS = {"true": 1, "false": 0}


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        # From bytes, json accepts a byte-order mark and UTF-16, as Windows editors save them.
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}\n  Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}\n  Check that it is complete and saved as UTF-8."
        ) from error


def read_annotations(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A COCO data set whose ids are unique and refer to things that exist.

    Numbers in quotes become numbers. Nulls, empty texts and sizes of 0 count as absent.
    """
    try:
        data = read_json(path)
    except InputError as error:
        if Path(path).exists() and (other := other_format(Path(path))):
            raise InputError(other) from error
        raise
    is_coco = isinstance(data, dict) and "images" in data
    if not is_coco and (other := other_format(Path(path), data)):
        raise InputError(other)

    def refuse(cause: str) -> InputError:
        return InputError(f"{path}: {cause}\n  Correct the file, or pass a COCO annotation file.")

    if not isinstance(data, dict):
        raise refuse('expected an object with "images", "categories" and "annotations"')
    data["annotations"] = data.get("annotations") or []  # Test splits have none.
    for section, keys in _REQUIRED.items():
        if not isinstance(data.get(section), list):
            raise refuse(f'it has no "{section}" list')
        data[section] = [_cleaned(entry, section) for entry in data[section]]
        for index, entry in enumerate(data[section]):
            for key, kind in keys.items():
                if not isinstance(entry.get(key), kind):
                    raise refuse(f'{section}[{index}] has no valid "{key}"')
        ids = Counter(str(entry["id"]) for entry in data[section] if "id" in entry)
        for repeated, count in ids.most_common(1):
            if count > 1:
                raise refuse(f"{count} {section} have the id {repeated}")

    # An image keeps its id as it is written, since results must name it in the same way.
    image_ids = {str(_number(image["id"])): image["id"] for image in data["images"]}
    image_ids |= {str(image["id"]): image["id"] for image in data["images"]}
    category_ids = {category["id"] for category in data["categories"]}
    for index, entry in enumerate(data["annotations"]):
        given = entry["image_id"]
        entry["image_id"] = image_ids.get(str(given), image_ids.get(str(_number(given))))
        if entry["image_id"] is None:
            raise refuse(f"annotations[{index}] has image_id {given!r}, not in images")
        if (category := entry["category_id"]) not in category_ids:
            raise refuse(f"annotations[{index}] has category_id {category!r}, not in categories")
    for index, image in enumerate(data["images"]):
        image["file_name"] = image["file_name"].replace("\\", "/")
        for side in ("height", "width"):
            if image.get(side) == 0:
                del image[side]
            elif not isinstance(image.get(side, 1), int):
                raise refuse(f'images[{index}] has no valid "{side}"')
    return data


def _cleaned(entry: Any, section: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        return {}
    clean = {key: value for key, value in entry.items() if value not in (None, "")}
    for key, value in clean.items():
        if key in _NUMERIC[section] or key in ("id", "image_id") and isinstance(value, float):
            clean[key] = _number(value)
    if section == "images" and "coco_url" in clean:  # LVIS names its images only by URL.
        clean.setdefault("file_name", "/".join(str(clean["coco_url"]).split("/")[-2:]))
    return clean


def _number(value: Any) -> Any:
    """Whole numbers become ints, in lists too. What is no number stays, for a check to name."""
    if isinstance(value, list):
        return [_number(item) for item in value]
    if isinstance(value, dict):  # RLE, whose packed counts are text even if they are all digits
        return {key: one if isinstance(one, str) else _number(one) for key, one in value.items()}
    if isinstance(value, str):
        text = value.strip()
        try:
            value = int(text) if text.isdecimal() else float(_FLAGS.get(text.lower(), text))
        except ValueError:
            return value
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    is_whole = isinstance(value, bool) or isinstance(value, float) and value.is_integer()
    return int(value) if is_whole else value
