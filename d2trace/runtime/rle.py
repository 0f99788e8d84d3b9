"""COCO run-length encoding of a mask, from its patch alone."""

from typing import Any

import numpy as np


def encode(top: int, left: int, patch: np.ndarray, image_size: tuple[int, int]) -> dict[str, Any]:
    """The RLE of an image that is false outside `patch`, without building that image."""
    from pycocotools import mask as coco_mask  # tools/check_device.py runs without it

    height, width = image_size
    # Runs go down the columns. A false pixel at both ends of each column closes its runs.
    framed = np.zeros((patch.shape[1], patch.shape[0] + 2), bool)
    framed[:, 1:-1] = patch.T
    columns, rows = np.nonzero(framed[:, 1:] != framed[:, :-1])
    edges, repeats = np.unique((columns + left) * height + rows + top, return_counts=True)
    # A run that goes on at the top of the next column gave the same edge twice.
    edges = edges[(repeats == 1) & (edges < height * width)]
    counts = np.diff(edges, prepend=0, append=height * width).tolist()
    packed = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return {"size": [height, width], "counts": packed["counts"].decode("ascii")}
