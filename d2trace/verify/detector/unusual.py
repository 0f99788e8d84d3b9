"""Images for what everyday pictures seldom give: rare results, and the extremes of fp16."""

from collections.abc import Iterator

import numpy as np

from d2trace.models.info import ModelInfo
from d2trace.models.scenes import drawn_scene, resized
from d2trace.settings import ExportSettings
from d2trace.signature import Signature
from d2trace.verify.samples import graph_inputs
from d2trace.verify.scenes import photo

_STRIP = (128, 512)  # narrow images are quick


def blanks(like: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for shade in (0, 255, 128):
        yield "blank", np.full(like.shape, shade, np.uint8)


def unusual_images(
    smallest: np.ndarray, largest: np.ndarray, fullest: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Images that are likely to hold nothing, or a great deal; the quickest first."""
    yield from blanks(smallest)
    yield "noise", np.random.default_rng(0).integers(0, 256, smallest.shape, np.uint8)
    yield "dimmed", (fullest * 0.7).astype(fullest.dtype)
    yield "blank", np.full(largest.shape, 255, np.uint8)
    height, width = largest.shape[:2]
    for count in (3, 6):
        tile = resized(fullest, (-(-height // count), -(-width // count)))
        tiles = np.tile(tile, (count, count, 1))[:height, :width]
        # Equal tiles would give equal scores.
        fade = np.linspace(1, 0.85, height)[:, None, None] * np.linspace(1, 0.93, width)[:, None]
        yield "mosaic", (tiles * fade).astype(fullest.dtype)


def cut_outs(image: np.ndarray, box: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Only what is in `box`, and then only its upper left part."""
    for share in (1, 0.7):
        left, top = box[:2].clip(0).astype(int)
        right, bottom = (box[:2] + (box[2:4] - box[:2]) * share).clip(0).astype(int)
        alone = np.zeros_like(image)
        alone[top:bottom, left:right] = image[top:bottom, left:right]
        yield "one object", alone


def range_examples(
    samples: dict[str, np.ndarray], info: ModelInfo, signature: Signature, settings: ExportSettings
) -> Iterator[dict[str, np.ndarray]]:
    """The user's samples, everyday pictures, and the hardest contrasts that pixels can have."""
    channels = signature.channels
    images = [*samples.values(), drawn_scene(333, 517, 0, channels)]
    if channels == 3 and (portrait := photo()) is not None:
        images.append(portrait)
    images += [np.full((*_STRIP, channels), shade, np.uint8) for shade in (0, 255)]
    for cell in (1, 8):
        size = _STRIP[0] // cell, _STRIP[1] // cell, channels
        cells = np.random.default_rng(cell).integers(0, 2, size, np.uint8) * 255
        images.append(cells.repeat(cell, 0).repeat(cell, 1))
    for image in map(info.rule.at_depth, images):
        yield graph_inputs(image, signature, settings)
