"""When the installed Pillow resizes an image's height before its width."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

# From the old height and width and the new ones, as ints or tensors: is the height first?
Order = Callable[[Any, Any, Any, Any], Any]


def never(old_height: Any, old_width: Any, height: Any, width: Any) -> Any:
    return False


def when_very_tall(old_height: Any, old_width: Any, height: Any, width: Any) -> Any:
    """https://github.com/python-pillow/Pillow/pull/9524"""
    return (old_height > height) & (old_height > 100 * old_width)


def when_height_loses_more(old_height: Any, old_width: Any, height: Any, width: Any) -> Any:
    """https://github.com/python-pillow/Pillow/pull/9549"""
    return (old_height > height) & (old_height - height > 2 * (old_width - width))


_TRIALS = [(40, 30, 20, 20), (41, 30, 20, 20), (30, 20, 29, 40), (400, 4, 90, 3), (401, 4, 90, 3)]


@cache
def installed_order() -> Order:
    """The rule that explains what Pillow does on both sides of each rule's edge."""
    seen = {sides: _takes_height_first(*sides) for sides in _TRIALS}
    return max(
        (never, when_very_tall, when_height_loses_more),
        key=lambda order: sum(order(*sides) == first for sides, first in seen.items()),
    )


def _takes_height_first(old_height: int, old_width: int, height: int, width: int) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (old_height, old_width), np.uint8)
    picture, bilinear = Image.fromarray(noise), Image.Resampling.BILINEAR
    in_steps = picture.resize((old_width, height), bilinear).resize((width, height), bilinear)
    return picture.resize((width, height), bilinear).tobytes() == in_steps.tobytes()
