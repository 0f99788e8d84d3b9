"""Class names and data set ids. None are given unless their number fits the model's head."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog

from d2trace.errors import InputError
from d2trace.manifest import Labels


@dataclass(frozen=True)
class HeadSizes:
    """How many of each the model predicts; None where it has no such head."""

    things: int | None = None
    stuff: int | None = None
    keypoints: int | None = None


def labels_of_data_set(name: str | None, sizes: HeadSizes) -> Labels:
    if name is None or name not in MetadataCatalog:  # `get` would register the name
        return Labels()
    metadata = MetadataCatalog.get(name).as_dict()
    names, ids = _things(metadata)
    stuff = list(metadata.get("stuff_classes", []))
    points = list(metadata.get("keypoint_names", []))
    if len(points) != sizes.keypoints:
        points = []
    limbs = metadata.get("keypoint_connection_rules", [])
    return Labels(
        class_names=names if len(names) == sizes.things else [],
        class_ids=ids if len(ids) == len(names) == sizes.things else [],
        semantic_names=stuff if len(stuff) == sizes.stuff else [],
        keypoint_names=points,
        skeleton=[[points.index(a), points.index(b)] for a, b, *_ in limbs if {a, b} <= {*points}],
    )


def labels_of_file(file: Path, sizes: HeadSizes) -> Labels:
    """Read a `NAME.labels.json`, which has the fields of `Labels`."""
    try:
        given = json.loads(file.read_bytes())
        labels = Labels(**given)
        if not all(isinstance(value, list) for value in given.values()):
            raise ValueError("each value must be a list")
    except (ValueError, TypeError) as error:
        keys = ", ".join(field.name for field in fields(Labels))
        raise InputError(f"cannot read {file}: {error}\n  Its keys may be: {keys}") from error

    def fitting(values: list, size: int | None) -> list:
        return values if len(values) == size else []

    points = fitting(labels.keypoint_names, sizes.keypoints)
    return Labels(
        fitting(labels.class_names, sizes.things),
        fitting(labels.class_ids, sizes.things),
        fitting(labels.semantic_names, sizes.stuff),
        points,
        labels.skeleton if points else [],
    )


def _things(metadata: dict[str, Any]) -> tuple[list[str], list[int]]:
    names = [str(name) for name in metadata.get("thing_classes", [])]
    index_of = metadata.get("thing_dataset_id_to_contiguous_id")
    if index_of:
        return names, [int(id_) for id_ in sorted(index_of, key=index_of.get)]
    if metadata.get("evaluator_type") == "lvis":
        return names, list(range(1, len(names) + 1))
    if metadata["name"].startswith("keypoints_coco_") and names == ["person"]:
        return names, [1]
    # register_coco_instances learns the categories only when the data set is first loaded.
    file = Path(metadata.get("json_file") or "")
    if not file.is_file():
        return names, []
    try:
        categories = sorted(json.loads(file.read_bytes())["categories"], key=lambda c: c["id"])
        return names or [str(c["name"]) for c in categories], [c["id"] for c in categories]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read the COCO categories in {file}: {error!r}") from error
