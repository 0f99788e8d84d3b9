"""A labelled data set, checked and completed for pycocotools."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import Params

from d2trace.errors import InputError, tell
from d2trace.evaluation.lvis_rules import FREQUENCIES, lvis_package
from d2trace.evaluation.regions import Regions
from d2trace.runtime.bulk.stream import Reader, decode_ahead, describe
from d2trace.runtime.coco import results as coco
from d2trace.runtime.coco.annotations import read_annotations


@dataclass(frozen=True)
class Truth:
    """`data` is a COCO data set, and `files` has the path of each of its images by id.
    The tasks that score label maps have their truth in `regions`."""

    data: dict[str, Any]
    files: dict[int, str]
    tasks: list[str]
    sigmas: np.ndarray | None = None
    is_lvis: bool = False
    regions: Regions | None = None

    def for_task(self, task: str) -> dict[str, Any]:
        """The data set, in which an object with no mask is neither missed nor falsely found."""
        entries = [dict(entry) for entry in self.data["annotations"]]  # evaluating changes them
        for entry in entries:
            if task == "segm" and not entry.get("segmentation"):
                x, y, w, h = entry["bbox"]
                entry.update(
                    iscrowd=1, ignore=1, segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]]
                )
        return {**self.data, "annotations": entries}

    def pictures(
        self, read: Reader | int, ids: Collection[int] | None = None
    ) -> Iterator[tuple[int, str, np.ndarray]]:
        """The id, file and pixels of each image. Leaving out a bad one would change the score.

        `read` is a predictor's, or the number of 8-bit channels.
        """
        masks = [(e["image_id"], e.get("segmentation")) for e in self.data.get("annotations", ())]
        mask_sizes = {id_: mask["size"] for id_, mask in masks if isinstance(mask, dict)}
        images = [image for image in self.data["images"] if ids is None or image["id"] in ids]
        items = decode_ahead([self.files[image["id"]] for image in images], read)
        for item, image in zip(items, images):
            if item.pixels is None:
                raise InputError(describe(InputError(item.error), item.file))
            coco.check_size(image, item.pixels.shape[:2], item.file)
            stated = mask_sizes.get(image["id"]) if "segm" in self.tasks else None
            if stated := self.regions.read(image["id"])[0] if self.regions else stated:
                coco.check_size(
                    dict(zip(("height", "width"), stated)), item.pixels.shape[:2], item.file
                )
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
    entries = data["annotations"] = _completed(data["annotations"], kinds, path)
    _check_measurable(entries, data["categories"], path)
    if is_lvis := any("neg_category_ids" in image for image in data["images"]):
        _complete_lvis(data, path)
    tasks = ["bbox"]
    if "mask" in kinds and _has_masks(entries):
        tasks.append("segm")
    sigmas = None
    if "keypoints" in kinds and not is_lvis and _has_keypoints(entries):
        sigmas = _sigmas(entries, keypoint_sigmas, path)
        tasks += ["keypoints"] * (sigmas is not None)
    _number_images(data)
    return Truth(data, image_files(data, folder, path), tasks, sigmas, is_lvis)


def image_files(data: dict[str, Any], folder: Any, path: object) -> dict[int, str]:
    files = {image["id"]: os.path.join(folder, image["file_name"]) for image in data["images"]}
    if missing := [file for file in files.values() if not os.path.isfile(file)]:
        raise InputError(
            f"{len(missing)} of the {len(files)} images in {path} are missing, such as "
            f"{missing[0]}\n  --images is the folder that each file_name starts from."
        )
    return files


def _number_images(data: dict[str, Any]) -> None:
    """pycocotools cannot sort ids of mixed types. Their order decides between equal scores."""
    ids = [image["id"] for image in data["images"]]
    ids.sort(key=lambda id_: (0, int(id_), "") if str(id_).isdecimal() else (1, 0, str(id_)))
    number_of = {id_: number for number, id_ in enumerate(ids, 1)}
    for entries, key in ((data["images"], "id"), (data["annotations"], "image_id")):
        for entry in entries:
            entry[key] = number_of[entry[key]]


def _completed(
    entries: list[dict[str, Any]], kinds: Collection[str], path: object
) -> list[dict[str, Any]]:
    """With what labelling tools often leave out and pycocotools needs."""
    kept: list[dict[str, Any]] = []
    for index, entry in enumerate(entries):

        def invalid(key: str, form: str, index: int = index) -> InputError:
            return InputError(f'{path}: annotations[{index}] has no valid "{key}"\n  It is {form}.')

        shape = _usable_shape(given := entry.get("segmentation") or [])
        if shape is None and ("mask" in kinds or not entry.get("bbox")):
            raise invalid("segmentation", "RLE, or a list of polygons of three or more x, y points")
        if given and not shape and not entry.get("bbox"):  # a stray click, and nothing else
            continue
        entry["segmentation"] = shape
        box: Any = entry.get("bbox") or shape and _outline(shape)
        if not (_are_numbers(box) and len(box) == 4):
            raise invalid("bbox", "[x, y, width, height]")
        x, y, w, h = box  # a box that was dragged up or to the left has a negative side
        entry["bbox"] = [x + min(w, 0), y + min(h, 0), abs(w), abs(h)]
        entry["id"] = len(kept) + 1  # pycocotools takes a match with the id 0 for none
        entry["area"] = entry.get("area") or (_area(shape) if shape else abs(w * h))
        if not _are_numbers([entry["area"]]):
            raise invalid("area", "a number of pixels")
        entry["area"] = abs(entry["area"])
        if entry.setdefault("iscrowd", 0) not in (0, 1):
            raise invalid("iscrowd", "0 or 1")
        if "keypoints" in kinds and not _are_numbers(entry.get("keypoints", []), least=0):
            raise invalid("keypoints", "a list of x, y and visibility for each")
        kept.append(entry)
    if strays := len(entries) - len(kept):
        tell(f"annotations with no box and no polygon of three points are left out: {strays}")
    return kept


def _check_measurable(
    entries: list[dict[str, Any]], categories: list[dict[str, Any]], path: object
) -> None:
    if not entries:
        raise InputError(f"{path} has no annotations\n  Pass a labelled split.")
    if max(max(entry["bbox"]) for entry in entries) <= 1:
        raise InputError(
            f"{path}: its boxes are shares of the image, from 0 to 1\n  COCO's are in pixels."
        )
    crowds = {entry["category_id"] for entry in entries if entry["iscrowd"]}
    if not (single := {entry["category_id"] for entry in entries if not entry["iscrowd"]}):
        raise InputError(
            f'{path}: every annotation has "iscrowd": 1, and AP passes over crowds\n'
            "  Some tools set it for each RLE mask. Set it to 0 for single objects."
        )
    if names := [str(c.get("name", c["id"])) for c in categories if c["id"] in crowds - single]:
        tell(f'no AP for {", ".join(names)}, whose annotations all have "iscrowd": 1')


def _complete_lvis(data: dict[str, Any], path: object) -> None:
    lvis_package()  # before the images are run
    for index, category in enumerate(data["categories"]):
        if category.get("frequency") not in FREQUENCIES:
            raise InputError(
                f'{path} is an LVIS file, and categories[{index}] has no valid "frequency"\n'
                '  It is "r", "c" or "f".'
            )
    for image in data["images"]:
        image.setdefault("neg_category_ids", [])
        image.setdefault("not_exhaustive_category_ids", [])


def _has_masks(entries: list[dict[str, Any]]) -> bool:
    lacking = sum(not entry["segmentation"] for entry in entries)
    count = f"{lacking} of {len(entries)} annotations"
    if not (enough := lacking < len(entries) / 2):
        tell(f"no segm AP, as {count} have no RLE and no polygon of three points")
    elif lacking:
        tell(f"segm AP leaves out {count}, for lack of RLE or a polygon of three points")
    return enough


def _has_keypoints(entries: list[dict[str, Any]]) -> bool:
    """An object with none gets COCO's own mark for that, by which it is passed over."""
    length = max(len(entry.get("keypoints", ())) for entry in entries)
    for entry in entries:
        entry["keypoints"] = entry.get("keypoints") or [0] * length
        entry["num_keypoints"] = sum(flag > 0 for flag in entry["keypoints"][2::3])
    if not (some := any(entry["num_keypoints"] for entry in entries)):
        tell("no keypoints AP, as no annotation has a labelled keypoint")
    return some


def _are_numbers(values: Any, least: int = 1) -> bool:
    is_list = isinstance(values, list) and len(values) >= least
    return is_list and all(isinstance(value, int | float) for value in values)


def _usable_shape(shape: Any) -> Any:
    """Packed RLE, or the polygons that detectron2's loader keeps. None if it is neither."""
    if isinstance(shape, dict):
        size, counts = shape.get("size", ()), shape.get("counts")
        if not (_are_numbers(size) and len(size) == 2):
            return None
        if _are_numbers(counts):
            return coco_mask.frPyObjects(shape, *size)
        return shape if isinstance(counts, str) else None
    polygons = [shape] if _are_numbers(shape) else shape  # one polygon, not in a list
    if not (isinstance(polygons, list) and all(_are_numbers(one, 0) for one in polygons)):
        return None
    return [one for one in polygons if len(one) >= 6 and len(one) % 2 == 0]


def _outline(shape: Any) -> list[float]:
    if isinstance(shape, dict):
        return coco_mask.toBbox(shape).tolist()
    xs, ys = ([value for polygon in shape for value in polygon[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _area(shape: Any) -> float:
    if isinstance(shape, dict):
        return float(coco_mask.area(shape))
    corners = (np.reshape(polygon, (-1, 2)).T for polygon in shape)
    return float(sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in corners))


def _sigmas(
    entries: list[dict[str, Any]], given: Sequence[float] | None, path: object
) -> np.ndarray | None:
    sigmas = Params("keypoints").kpt_oks_sigmas if given is None else np.array(given, float)
    for entry in entries:
        if len(entry["keypoints"]) != 3 * len(sigmas):
            cause = (
                f"{path} has {len(entry['keypoints']) // 3} keypoints for an object, and there "
                f"are {len(sigmas)} OKS sigmas\n"
                "  Give `eval` the config's TEST.KEYPOINT_OKS_SIGMAS: --keypoint-sigmas 0.05,..."
            )
            if given is not None or len({len(one["keypoints"]) for one in entries}) > 1:
                raise InputError(cause)
            tell(f"no keypoints AP, as {cause}")
            return None
    return sigmas
