"""Brings stored values to what a model takes, by a range that the file or the user states."""

import math
from collections.abc import Sequence

import numpy as np

from d2trace.errors import InputError

PixelRange = Sequence[float]  # the values of deep data that mean black and white
_STRIP = 1 << 20  # values that are scaled at once, so that no float copy of the image is made


def checked_range(given: PixelRange | None) -> tuple[float, float] | None:
    if given is None:
        return None
    try:
        black, white = map(float, () if isinstance(given, str) else given)
    except (TypeError, ValueError):
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise InputError(
            f"a pixel range is the value of black and the higher one of white, not {given!r}\n"
            "  For 12-bit data: --pixel-range 0,4095, or pixel_range=(0, 4095)."
        )
    return black, white


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """What lies outside the range is black or white."""
    pixels = np.empty(values.shape, np.uint8)
    rows = max(_STRIP // values[0].size, 1)
    for first in range(0, len(values), rows):
        strip = values[first : first + rows].astype(np.float64)
        pixels[first : first + rows] = (
            ((strip - black) * (255 / (white - black))).clip(0, 255).round()
        )
    return pixels
