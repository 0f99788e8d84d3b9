"""Drawn pictures, for running a model when the user has given none."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw


def drawn_scene(height: int, width: int, seed: int = 0, channels: int = 3) -> np.ndarray:
    """Overlapping shapes under noise. Flat areas would give many anchors the very same score."""
    random = np.random.default_rng(seed)
    shades = random.integers(40, 216, (3, 4, 3), np.uint8)
    picture = Image.fromarray(shades).resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for number in range(7):
        x, y = random.uniform(0.1, 0.9, 2) * (width, height)
        radius = max(1.0, random.uniform(0.07, 0.2) * min(height, width))
        colour = tuple(random.integers(0, 256, 3).tolist())
        if number % 3:
            pen.regular_polygon((x, y, radius), 2 + number % 3, fill=colour)
        else:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    pixels = np.asarray(picture)
    if channels != 3:  # each band is another mix of the colours
        pixels = pixels @ random.dirichlet([0.5] * 3, channels).T
    return (pixels + random.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)


def resized(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    bands = (Image.fromarray(np.ascontiguousarray(band)) for band in np.moveaxis(image, 2, 0))
    scaled = (band.resize((size[1], size[0]), Image.Resampling.BICUBIC) for band in bands)
    return np.stack([np.asarray(band) for band in scaled], 2)
