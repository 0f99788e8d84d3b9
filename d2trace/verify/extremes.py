"""The inputs on which the ranges of a graph's values are measured, for fp16."""

from collections.abc import Iterator

import numpy as np

from d2trace.models.info import ModelInfo
from d2trace.models.scenes import drawn_scene, resized
from d2trace.settings import ExportSettings
from d2trace.signature import Signature
from d2trace.verify.scenes import photo

_STRIP = (128, 512)  # narrow images are quick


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
        image = resized(image, settings.static) if settings.static else image
        stacked = np.stack([image] * settings.batch) if settings.batch else image
        yield {signature.image.name: stacked, **signature.side_examples(image)}
