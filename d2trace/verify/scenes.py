"""The images that verification uses: the user's samples, and sizes that no trace has seen."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from d2trace.runtime.images import read_image

_SIZES = {"portrait": (611, 427), "tiny": (32, 37), "odd": (333, 517), "larger": (1201, 1603)}


def drawn_scene(height: int, width: int, seed: int = 0) -> np.ndarray:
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
    return (
        (np.asarray(picture) + random.normal(0, 6, (height, width, 3)))
        .clip(0, 255)
        .astype(np.uint8)
    )


def drawn_proposals(image: np.ndarray, count: int = 50) -> np.ndarray:
    corners = np.sort(np.random.default_rng(0).random((count, 2, 2)), 1) * image.shape[1::-1]
    return corners.reshape(count, 4).astype(np.float32)


def resized(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((size[1], size[0]), Image.Resampling.BICUBIC))


def scenes(
    samples: dict[str, np.ndarray], static: Sequence[int] | None, use_photo: bool
) -> dict[str, np.ndarray]:
    """Named images. Where there are samples, the other sizes are made from them."""
    images = {name: resized(one, static) if static else one for name, one in samples.items()}
    sources = list(samples.values())
    for number, (name, size) in enumerate(_SIZES.items()):
        size = (static[0], static[1]) if static else size
        name = f"scene {number + 1}" if static else name
        if sources and not static:
            images[name] = resized(sources[number % len(sources)], size)
        elif number == 0 and use_photo and (photo := _photo()) is not None:
            images[name] = resized(photo, size)
        else:
            images[name] = drawn_scene(*size, seed=number)
    return images


def _photo() -> np.ndarray | None:
    """A portrait that comes with matplotlib, which detectron2 depends on."""
    import matplotlib

    path = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
    return read_image(path) if path.is_file() else None
