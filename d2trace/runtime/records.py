"""Detections as plain JSON: one record for each image."""

import base64
import io
import json
from typing import Any

import numpy as np

from d2trace.errors import D2TraceError
from d2trace.runtime import densepose, rle
from d2trace.runtime.outputs import Outputs


def to_record(found: Outputs, file: str | None, **place: Any) -> dict[str, Any]:
    """All that was found in one image, with masks and label maps as COCO RLE.

    `place` says where in a video the image is.
    """
    size, labels = found.image_size, found.labels
    record: dict[str, Any] = {"file": file, **place, "height": size[0], "width": size[1]}
    record["detections"] = [_detection(found, index) for index in range(len(found))]
    if found.semantic is not None:
        record["semantic"] = [
            {
                **_named(label, labels.semantic_names),
                "mask": rle.encode(0, 0, found.semantic == label, size),
            }
            for label in np.unique(found.semantic).tolist()
        ]
    if found.panoptic is not None:
        record["segments"] = [
            {**segment, "mask": rle.encode(0, 0, found.panoptic == segment["id"], size)}
            for segment in found.segments or ()
        ]
    if found.image_extras:
        record["image_extras"] = {name: a.tolist() for name, a in found.image_extras.items()}
    return record


def to_json(value: Any) -> str:
    """One line of strict JSON. It is ASCII, so that any terminal and any file name can take it."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError as error:
        raise D2TraceError(
            "the model's results hold NaN or infinity\n  Check it with `d2trace verify`."
        ) from error


def _detection(found: Outputs, index: int) -> dict[str, Any]:
    label = int(found.classes[index])
    entry = _named(label, found.labels.class_names)
    if label < len(found.labels.class_ids):
        entry["category_id"] = found.labels.class_ids[label]
    entry["score"] = float(found.scores[index])
    entry["rotated_box" if found.boxes.shape[1] == 5 else "box"] = found.boxes[index].tolist()
    if found.has_masks:
        entry["mask"] = rle.encode(*found.mask_patch(index), found.image_size)
    if found.keypoints is not None:
        entry["keypoints"] = found.keypoints[index].tolist()
    if found.features is not None:
        entry["features"] = found.features[index].tolist()
    extras = found.extras
    if found.densepose is not None:  # its raw maps would be a million numbers for each person
        entry["densepose"] = _person(found.densepose[index])
        extras = {name: rows for name, rows in extras.items() if name not in densepose.OUTPUTS}
    if extras:
        entry["extras"] = {name: rows[index].tolist() for name, rows in extras.items()}
    return entry


def _person(person: densepose.Person) -> dict[str, Any]:
    densepose.iuv_picture(person.labels, person.uv).save(png := io.BytesIO(), "PNG")
    return {
        "top": person.top,
        "left": person.left,
        "iuv": base64.b64encode(png.getvalue()).decode(),
    }


def _named(label: int, names: list[str]) -> dict[str, Any]:
    return {"class": label, "class_name": names[label] if 0 <= label < len(names) else None}
