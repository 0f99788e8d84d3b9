"""Class names and data set ids. None are given unless their number fits the model's head."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog

from d2trace.errors import InputError
from d2trace.manifest import Labels

_BUILT_IN = re.compile(r"(keypoints_)?coco_201|lvis_v|cityscapes_fine_|voc_20|ade20k_sem_seg_")
_FILE_NAME = re.compile(r"\.(txt|names|csv|json|ya?ml)$", re.IGNORECASE)
_SPLIT = re.compile(r"train(ing)?|(mini)?val(id(ation)?)?|test(ing)?|[\W_]", re.IGNORECASE)


@dataclass(frozen=True)
class HeadSizes:
    """How many of each the model predicts; None where it has no such head, or we cannot tell.

    `things` is 0 for a model known to name no objects. `guessed` marks an unknown architecture.
    """

    things: int | None = None
    stuff: int | None = None
    keypoints: int | None = None
    guessed: bool = False

    @property
    def shared(self) -> bool:
        """Whether objects and regions are numbered together, as in Mask2Former."""
        return self.guessed and self.things == self.stuff


def is_built_in(data_set: str | None) -> bool:
    return bool(_BUILT_IN.match(data_set or ""))


def labels_of_data_sets(training: str | None, test: str | None, sizes: HeadSizes) -> Labels:
    """Those of the training set. The test set stands in if it is another split of the same data."""
    trained, tested = (labels_of_data_set(name, sizes) for name in (training, test))
    names = [(one.class_names, one.semantic_names) for one in (trained, tested)]
    if training is None or names[0] == names[1] and any(names[0]):
        return tested
    if is_built_in(training) and not is_built_in(test) and any(names[1]):
        return tested  # it is the training set that was inherited
    if any(names[0]) or _SPLIT.sub("", training) != _SPLIT.sub("", test or ""):
        return trained
    return tested


def labels_of_data_set(name: str | None, sizes: HeadSizes) -> Labels:
    if name is None or name not in MetadataCatalog:  # `get` would register the name
        return Labels()
    metadata = MetadataCatalog.get(name).as_dict()
    names, ids = _things(metadata)
    stuff = list(metadata.get("stuff_classes", []))
    if sizes.shared and len(stuff) == sizes.stuff:
        kinds = (metadata.get(f"{k}_dataset_id_to_contiguous_id", {}) for k in ("thing", "stuff"))
        index_of = {int(id_): index for ids in kinds for id_, index in ids.items()}
        names, ids = stuff, sorted(index_of, key=index_of.__getitem__)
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
        label_divisor=metadata.get("label_divisor"),
    )


def labels_of_file(file: Path, sizes: HeadSizes, must_fit: bool) -> Labels:
    """Read a `NAME.labels.json`, which has the fields of `Labels`."""
    try:
        given = json.loads(file.read_bytes())
        given = {key: value for key, value in dict(**given).items() if value is not None}
        for key, value in given.items():
            if not isinstance(value, kind := int if key == "label_divisor" else list):
                raise ValueError(f"{key} must be of type {kind.__name__}")
            if key.endswith("_names"):
                given[key] = [str(name).strip() for name in given[key]]
        labels = Labels(**given)
    except (ValueError, TypeError) as error:
        keys = ", ".join(field.name for field in fields(Labels))
        raise InputError(f"cannot read {file}: {error}\n  Its keys may be: {keys}") from error

    def fitting(key: str, size: int | None) -> list:
        values = getattr(labels, key)
        if must_fit and values and size and len(values) != size:
            raise InputError(
                f"{file} has {len(values)} {key}, and the model has {size}\n"
                "  Give one for each, in the order of training, and none for the background."
            )
        return values if len(values) == size else []

    points = fitting("keypoint_names", sizes.keypoints)
    return Labels(
        fitting("class_names", sizes.things),
        fitting("class_ids", sizes.things),
        fitting("semantic_names", sizes.stuff),
        points,
        labels.skeleton if points else [],
        labels.label_divisor,
    )


def labels_of_categories(categories: list[dict[str, Any]]) -> Labels:
    """In the order of their ids, as detectron2 numbers them."""
    ordered = sorted(categories, key=lambda one: int(one["id"]))
    return Labels([one["name"] for one in ordered], [one["id"] for one in ordered])


def _given_categories(file: Path) -> Labels:
    """Of a panoptic file, `semantic_names` holds the stuff alone."""
    listed = labels_of_categories(categories := _categories_in(file))
    stuff = [one["name"] for one in categories if not one.get("isthing", 1)]
    if stuff and listed.class_ids != [int(one["id"]) for one in categories]:
        raise InputError(
            f"{file} does not list its categories in the order of their ids, and training may "
            "have numbered them either way\n  Pass --class-names a,b,c."
        )
    return replace(listed, semantic_names=stuff)


def _categories_in(file: Path) -> list[dict[str, Any]]:
    try:
        categories = json.loads(file.read_bytes())["categories"]
        if len(set(labels_of_categories(categories).class_ids)) < max(len(categories), 1):
            raise ValueError("it has none, or two with one id")
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"cannot read the COCO categories in {file}: {cause}\n"
            "  Pass the training set's COCO file, a text file with one name on each line, or a,b,c."
        ) from error
    return categories


def read_class_names(given: str | os.PathLike | Sequence[Any]) -> Labels:
    """From a list, "a,b,c", a COCO file, or a text file with one name on each line."""
    if not isinstance(given, str | os.PathLike):
        names = [str(name) for name in given]
    elif os.path.isfile(file := os.path.expanduser(given)):
        if Path(file).suffix.lower() == ".json":
            return _given_categories(Path(file))
        if Path(file).suffix.lower() in (".yaml", ".yml"):
            raise InputError(
                f"--class-names takes a COCO file or one name on each line, not {file}\n"
                "  Write such a file, or a,b,c."
            )
        try:
            lines = Path(file).read_text("utf-8-sig").strip().splitlines()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"cannot read the class names in {file}: {error}\n"
                "  Pass a UTF-8 text file with one name on each line."
            ) from error
        names = [line.strip() for line in lines]
    elif isinstance(given, str) and not _FILE_NAME.search(given):
        names = [name.strip() for name in given.split(",")]
    else:
        raise InputError(f"--class-names {file} is not a file\n  Correct the path, or write a,b,c.")
    if not names or not all(names):
        raise InputError("--class-names holds an empty name\n  Give one name for each class.")
    return Labels(names)


def with_class_names(labels: Labels, given: Labels, sizes: HeadSizes) -> Labels:
    """The names are those of the objects, or of the label map where a model finds no objects."""
    names, ids, stuff = given.class_names, given.class_ids, given.semantic_names
    if stuff and (len(names) - len(stuff), len(stuff) + 1) == (sizes.things, sizes.stuff):
        things = [n for n, name in enumerate(names) if name not in stuff]
        names, ids = [names[n] for n in things], [ids[n] for n in things]
        labels = replace(labels, semantic_names=["things", *stuff])  # as Panoptic FPN has them
    semantic = sizes.things == 0
    count = sizes.stuff if semantic else sizes.things
    if count != len(names) and not sizes.guessed and (count or semantic):
        raise InputError(
            f"--class-names gives {len(names)} names, and the model has {count or 'no'} classes\n"
            "  Give one for each class, in the order of training, and none for the background."
        )
    if semantic:
        return replace(labels, semantic_names=names)
    if sizes.shared and count == len(names):
        labels = replace(labels, semantic_names=names)
    ids = ids or (labels.class_ids if len(labels.class_ids) == len(names) else [])
    return replace(labels, class_names=names, class_ids=ids)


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
    listed = labels_of_categories(_categories_in(file))
    return names or listed.class_names, listed.class_ids
