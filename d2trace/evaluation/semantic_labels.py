"""Reads a folder of label maps, as detectron2's `sem_seg_file_name` names them."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from d2trace.errors import InputError, tell
from d2trace.evaluation.regions import NO_LABEL, SEMANTIC, Entry, Regions, Size, semantic_regions
from d2trace.evaluation.truth import Truth
from d2trace.runtime.bulk.files import find_images

_CITYSCAPES_IMAGE, _CITYSCAPES_LABEL = "_leftImg8bit", "_gtFine_labelTrainIds"
_GIVE_VALUES = "Give the pixel value of each class, in order, as in --category-ids"


def read_label_folder(
    folder: str, images: str, names: Sequence[str], values: Sequence[int | None] | None
) -> Truth:
    """`values` are the pixel values of the classes, where those are not their indices."""
    if values is not None:
        given = [value for value in values if value is not None]
        if len(values) != (len(names) or len(values)) or len(set(given)) < len(given):
            raise InputError(
                f"--category-ids needs another value for each of the {len(names or values)} "
                "classes\n  Write none for a class that is not labelled."
            )
    pairs = dict(enumerate(_pairs(folder, images), 1))

    @cache
    def read(image_id: int) -> tuple[Size, list[Entry]]:
        labels = _classes_in(pairs[image_id][1], len(names), values)
        return (labels.shape[0], labels.shape[1]), semantic_regions(labels, image_id)

    if len(names) != 1 and not any(one["category_id"] for id_ in pairs for one in read(id_)[1]):
        raise InputError(
            f"the label maps in {folder} show no class but the first, as 255 stands for no "
            f"label\n  {_GIVE_VALUES} 0,255"
        )
    files = {id_: image for id_, (image, _) in pairs.items()}
    data = {"images": [{"id": id_} for id_ in files]}
    return Truth(data, files, [SEMANTIC], regions=Regions(read, names))


def _pairs(folder: str, images: str) -> list[tuple[str, str]]:
    """An image and its labels have the same path in their folders, but for the extension."""
    if not os.path.isdir(images) or os.path.samefile(folder, images):
        raise InputError("--images and the label maps need a folder each\n  Check both paths.")
    inner, outer = sorted(map(Path, map(os.path.realpath, (folder, images))), reverse=True)
    nested = [inner] * inner.is_relative_to(outer)

    def by_name(root: str, ending: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in find_images([root], *(nested if outer.samefile(root) else ())):
            found.setdefault(os.path.splitext(os.path.relpath(file, root))[0], []).append(file)
        marked = {n.removesuffix(ending): one for n, one in found.items() if n.endswith(ending)}
        return marked if is_cityscapes else found

    is_cityscapes = any(_CITYSCAPES_LABEL in file for file in find_images([folder]))
    labels, pictures = by_name(folder, _CITYSCAPES_LABEL), by_name(images, _CITYSCAPES_IMAGE)
    if missing := [files[0] for name, files in labels.items() if name not in pictures]:
        raise InputError(
            f"{len(missing)} of the {len(labels)} label maps have no image in {images}, such as "
            f"{missing[0]}\n  Name each like its image: a/b.png for a/b.jpg."
        )
    for files in (files for name in labels for files in (labels[name], pictures[name])):
        if len(files) > 1:
            raise InputError(f"{' and '.join(files)} have one name\n  Move all but one away.")
    if len(pictures) > len(labels):
        tell(f"images with no label map are left out: {len(pictures) - len(labels)}")
    return [(pictures[name][0], files[0]) for name, files in labels.items()]


def read_pixels(file: str | Path) -> np.ndarray:
    """As they are stored: of a palette image, its indices."""
    try:
        with Image.open(file) as image:
            if image.format != "JPEG":
                return np.asarray(image).astype(np.int32)
            cause: object = "JPEG changes the values"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = error
    raise InputError(f"cannot read the label map {file}: {cause}\n  Save it again, as PNG.")


def _classes_in(file: str, count: int, values: Sequence[int | None] | None) -> np.ndarray:
    """`count` is 0 if the number of classes is not known."""
    pixels = read_pixels(file)
    if pixels.ndim == 3:
        if pixels.shape[2] > 2 and np.ptp(pixels[..., :3], axis=2).any():
            raise InputError(
                f"{file} is in colour\n  Save each pixel's class number, in one channel. For "
                "panoptic labels, pass their JSON file."
            )
        pixels = pixels[..., 0]
    if values is not None:
        labels = np.full(pixels.shape, NO_LABEL, np.int32)
        for index, value in enumerate(values):
            labels[pixels == value] = index
        return labels
    pixels[(pixels == 65535) | (pixels == 255) & (count <= 255)] = NO_LABEL
    if count and pixels.max() >= count:
        raise InputError(
            f"{file} has the value {pixels.max()}, and the model's classes are 0 to {count - 1}\n"
            f"  {_GIVE_VALUES} 1,2,3. Other values then stand for no label."
        )
    return pixels.clip(NO_LABEL)
