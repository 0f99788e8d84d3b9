"""Whether a model was trained on bytes, or on 16-bit or float values."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from d2trace.errors import InputError

Ranges = tuple[tuple[float, float], ...]


def pixel_ranges(
    means: Sequence[float], spreads: Sequence[float], stated: Any, key: str, is_stock: bool | None
) -> Ranges | None:
    """None for bytes; or else a dark and a bright value for each of the `means`.

    A model's mean and spread are in the units of its images. `stated` is the value of the config's
    `key`. `is_stock` says that the model normalises as detectron2 does, and is None where its
    images are known to come from detectron2's own reader.
    """
    if stated not in (None, "uint8", "float32"):
        raise InputError(f"{key} is {stated!r}\n  Use uint8, or float32 for 16-bit and float data.")
    pairs = [(float(m), abs(float(s))) for m, s in zip(means, cycle(spreads or [1]))]
    is_wide = any(not -1 <= mean <= 256 or spread > 256 for mean, spread in pairs)
    is_unit = any(m or s < 1 for m, s in pairs) and all(m <= 1 and s <= 1 for m, s in pairs)
    if stated is None and is_unit and is_stock is False:
        raise InputError(
            f"the pixel mean {list(means)} fits values from 0 to 1, and the model's own code may "
            f"scale its images\n  Add {key}=uint8 if it is given 8-bit images, or {key}=float32 "
            "if it is given floats."
        )
    if stated == "uint8" or not (stated or is_wide or is_unit and is_stock):
        return None
    return tuple(_range(mean, spread) for mean, spread in pairs) or ((0.0, 255.0),)


def _range(mean: float, spread: float) -> tuple[float, float]:
    """Where 0 and 255 lie for photographs. A spread of 1 is a placeholder."""
    if spread == 1:
        spread = abs(mean) / 2 or 1
    return mean - 2 * spread, mean + 2.5 * spread
