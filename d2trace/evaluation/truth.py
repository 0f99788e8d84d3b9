"""A labelled data set, checked and completed for pycocotools."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import Params

from d2trace.bulk.stream import decode_ahead, describe
from d2trace.errors import InputError, tell
from d2trace.runtime import coco
from d2trace.runtime.annotations import read_annotations

# The kind of output that each task measures, and the key of its annotations.
TASKS = {"bbox": ("box", "bbox"), "segm": ("mask", "segmentation"), "keypoints": ("keypoints",) * 2}


@dataclass(frozen=True)
class Truth:
    """`data` is a COCO data set, and `files` has the path of each of its images by id."""

    data: dict[str, Any]
    files: dict[int, str]
    tasks: list[str]
    sigmas: np.ndarray | None = None

    def pictures(
        self, channels: int, ids: Collection[int] | None = None
    ) -> Iterator[tuple[int, str, np.ndarray]]:
        """The id, file and pixels of each image. Leaving out a bad one would change the score."""
        images = [image for image in self.data["images"] if ids is None or image["id"] in ids]
        items = decode_ahead([self.files[image["id"]] for image in images], channels)
        for item, image in zip(items, images):
            if item.pixels is None:
                raise InputError(describe(InputError(item.error), item.file))
            coco.check_size(image, item.pixels.shape[:2], item.file)
            image["height"], image["width"] = item.pixels.shape[:2]
            yield image["id"], item.file, item.pixels


def read_truth(
    path: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    kinds: Collection[str],
    keypoint_sigmas: Sequence[float] | None = None,
) -> Truth:
    """For a model with these `kinds` of output."""
    data = read_annotations(path)
    if not (entries := data["annotations"]):
        raise InputError(f"{path} has no annotations\n  Pass a labelled split.")
    if any("neg_category_ids" in image for image in data["images"]):
        tell(
            f"{path} is an LVIS file, and this is AP by COCO's rules, which count a "
            "detection as false even where its class was not annotated. For LVIS AP, use "
            "detectron2's LVISEvaluator with d2trace.evaluation.adapter.ArtifactModel"
        )
    tasks = ["bbox"]
    for task, (kind, key) in list(TASKS.items())[1:]:
        if kind in kinds and (lacking := sum(not entry.get(key) for entry in entries)):
            tell(f'no {task} AP, as {lacking} annotations lack "{key}"')
        elif kind in kinds:
            tasks.append(task)
    _number_images(data)
    _complete(entries, tasks, path)
    sigmas = _sigmas(entries, keypoint_sigmas, path) if "keypoints" in tasks else None
    files = {image["id"]: os.path.join(folder, image["file_name"]) for image in data["images"]}
    if missing := [file for file in files.values() if not os.path.isfile(file)]:
        raise InputError(
            f"{len(missing)} of the {len(files)} images in {path} are missing, such as "
            f"{missing[0]}\n  --images is the folder that each file_name starts from."
        )
    return Truth(data, files, tasks, sigmas)


def _number_images(data: dict[str, Any]) -> None:
    """pycocotools cannot sort ids of mixed types. Their order decides between equal scores."""
    ids = [image["id"] for image in data["images"]]
    ids.sort(key=lambda id_: (0, int(id_), "") if str(id_).isdecimal() else (1, 0, str(id_)))
    number_of = {id_: number for number, id_ in enumerate(ids, 1)}
    for entries, key in ((data["images"], "id"), (data["annotations"], "image_id")):
        for entry in entries:
            entry[key] = number_of[entry[key]]


def _complete(entries: list[dict[str, Any]], tasks: list[str], path: object) -> None:
    """Fill in what labelling tools often leave out and pycocotools needs."""
    if any(entry.get("id") == 0 for entry in entries):
        tell("pycocotools counts the annotation with id 0 as never found")
    renumber = not all(isinstance(entry.get("id"), int) for entry in entries)
    for index, entry in enumerate(entries):

        def invalid(key: str, form: str, index: int = index) -> InputError:
            return InputError(f'{path}: annotations[{index}] has no valid "{key}"\n  It is {form}.')

        if _are_numbers(shape := entry.get("segmentation"), least=6):  # one polygon, not in a list
            shape = entry["segmentation"] = [shape]
        if ("segm" in tasks or shape and not entry.get("bbox")) and not _is_shape(shape):
            raise invalid("segmentation", "RLE, or a list of polygons of three or more x, y points")
        if shape and not entry.get("bbox"):
            entry["bbox"] = _outline(shape)
        if not (_are_numbers(entry.get("bbox")) and len(entry["bbox"]) == 4):
            raise invalid("bbox", "[x, y, width, height]")
        if renumber:
            entry["id"] = index + 1
        entry["area"] = entry.get("area") or entry["bbox"][2] * entry["bbox"][3]
        if not _are_numbers([entry["area"]]):
            raise invalid("area", "a number of pixels")
        if entry.setdefault("iscrowd", 0) not in (0, 1):
            raise invalid("iscrowd", "0 or 1")
        if "keypoints" in tasks:
            if not _are_numbers(entry["keypoints"]):
                raise invalid("keypoints", "a list of x, y and visibility for each")
            entry.setdefault("num_keypoints", sum(flag > 0 for flag in entry["keypoints"][2::3]))


def _are_numbers(values: Any, least: int = 1) -> bool:
    is_list = isinstance(values, list) and len(values) >= least
    return is_list and all(isinstance(value, int | float) for value in values)


def _is_shape(shape: Any) -> bool:
    if isinstance(shape, dict):
        return _are_numbers(shape.get("size"), 2) and isinstance(shape.get("counts"), str | list)
    # pycocotools tells polygons from boxes by the first alone.
    return isinstance(shape, list) and _are_numbers(shape[0], 6) and all(map(_are_numbers, shape))


def _outline(shape: Any) -> list[float]:
    if isinstance(shape, dict):
        is_packed = isinstance(shape["counts"], str)
        packed = shape if is_packed else coco_mask.frPyObjects(shape, *shape["size"])
        return coco_mask.toBbox(packed).tolist()
    xs, ys = ([value for polygon in shape for value in polygon[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _sigmas(
    entries: list[dict[str, Any]], given: Sequence[float] | None, path: object
) -> np.ndarray:
    sigmas = Params("keypoints").kpt_oks_sigmas if given is None else np.array(given, float)
    for entry in entries:
        if len(entry["keypoints"]) != 3 * len(sigmas):
            raise InputError(
                f"{path} has {len(entry['keypoints']) // 3} keypoints for an object, and there "
                f"are {len(sigmas)} OKS sigmas\n"
                "  Give the config's TEST.KEYPOINT_OKS_SIGMAS: --keypoint-sigmas 0.05,0.05,..."
            )
    return sigmas
