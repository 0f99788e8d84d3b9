"""The images that verification uses: the user's samples, and sizes that no trace has seen."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from d2trace.models.scenes import drawn_scene, resized
from d2trace.runtime.images.reading import read_image

_USUAL_SIDE = 800
_SIZES = {
    "portrait": (611, 427),
    "tiny": (32, 37),
    "odd": (333, 517),
    "larger": (1201, 1603),
    "tall": (1571, 281),
}


def scenes(
    samples: dict[str, np.ndarray],
    static: Sequence[int] | None,
    channels: int,
    use_photo: bool,
    near: int = 0,
) -> dict[str, np.ndarray]:
    """Named images. Where there are samples, the other sizes are made from them.

    With `near`, they lie around that length of the short side as they otherwise do around 800.
    """
    scale = min(near / _USUAL_SIDE, 1) or 1
    images = {name: resized(one, static) if static else one for name, one in samples.items()}
    sources = list(samples.values())
    for number, (name, size) in enumerate(_SIZES.items()):
        factor = max(scale, min(_SIZES["tiny"]) / min(size))
        size = (static[0], static[1]) if static else (int(size[0] * factor), int(size[1] * factor))
        name = f"scene {number + 1}" if static else name
        name = f"{name} scene" if name in samples else name
        if name == "tall":  # a strip of pictures: one that is stretched this far shows nothing
            side = size[1]
            tiles = sources or [drawn_scene(side, side, seed, channels) for seed in range(4, 10)]
            strip = [resized(tiles[n % len(tiles)], (side, side)) for n in range(6)]
            # Equal tiles would give equal scores.
            strip = [_variant(tile, n) for n, tile in enumerate(strip)]
            images[name] = np.concatenate(strip)[: size[0]]
        elif sources and not static:
            images[name] = resized(sources[number % len(sources)], size)
        elif number == 0 and use_photo and channels == 3 and (portrait := photo()) is not None:
            images[name] = resized(portrait, size)
        else:
            images[name] = drawn_scene(*size, number, channels)
    return images


def companions(image: np.ndarray, count: int) -> list[np.ndarray]:
    """`image`, and then others of its size that differ in layout and brightness."""
    return [_variant(image, number) for number in range(count)]


def _variant(image: np.ndarray, number: int) -> np.ndarray:
    if not number:
        return image
    turned = image[:: -1 if number & 2 else 1, :: -1 if number & 1 else 1]
    shifted = np.roll(turned, number // 4 * image.shape[1] // 11, 1)
    return (shifted * (1 - 0.25 * (number * 0.618 % 1))).astype(image.dtype)


def photo() -> np.ndarray | None:
    """A portrait that comes with matplotlib, which detectron2 depends on."""
    if find_spec("matplotlib") is None:
        return None
    import matplotlib

    path = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
    return read_image(path) if path.is_file() else None
