"""One PNG for each image, whose pixels say what was found there."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from d2trace.errors import InputError
from d2trace.runtime.bulk.pictures import PictureFolder
from d2trace.runtime.bulk.video import is_video
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.reading import SUFFIXES
from d2trace.signature import Signature


class LabelMapFolder(PictureFolder):
    option = "--masks"

    def __init__(self, folder: Path, inputs: Sequence[str]) -> None:
        if any(map(is_video, inputs)):
            raise InputError("--masks writes label maps of images, not videos\n  Use --json.")
        self._stems_in = lru_cache(1)(_stems_in)
        super().__init__(folder, inputs, lossless=True)

    def path(self, file: str) -> Path:
        """a.jpg gives a.png, as detectron2 pairs labels with images, if no other image would."""
        stem, suffix = os.path.splitext(os.path.basename(file))
        if suffix.lower() in SUFFIXES and self._stems_in(os.path.dirname(file))[stem.lower()] == 1:
            return (self._folder / os.path.relpath(file, self._root)).with_suffix(".png")
        return super().path(file)


def _stems_in(folder: str) -> Counter[str]:
    """An image counts under its whole name too, to which .png may be added."""
    try:
        names = [name.lower() for name in os.listdir(folder or ".")]
    except OSError:
        return Counter()
    stems = [stem for stem, suffix in map(os.path.splitext, names) if suffix in SUFFIXES]
    return Counter([*stems, *names])


def check_has_label_maps(signature: Signature) -> None:
    if not any(spec.kind in ("mask", "label map") for spec in signature.outputs):
        raise InputError("this model predicts no masks and no label map\n  Leave out --masks.")


def label_map(found: Detections, least: float) -> Image.Image:
    """Of the panoptic map, or else the semantic one, or else the masks from the score `least`."""
    if found.panoptic is not None:
        ids = found.panoptic + ("segments" not in found.outputs)  # without a list, -1 is none
        return Image.fromarray(np.dstack([ids >> shift & 255 for shift in (0, 8, 16)]).astype("u1"))
    if (labels := found.semantic) is None:
        labels = np.zeros(found.image_size, np.uint16)
        for row in np.argsort(found.scores, kind="stable"):  # The surest last, so it is on top.
            if found.scores[row] >= least:
                top, left, patch = found.mask_patch(row)
                labels[top : top + patch.shape[0], left : left + patch.shape[1]][patch] = row + 1
    return Image.fromarray(labels.astype(np.uint8 if labels.max() < 256 else np.uint16))
