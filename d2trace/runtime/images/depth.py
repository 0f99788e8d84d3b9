"""Brings stored values to what a model takes, by a range that the file or the user states."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from d2trace.errors import InputError

PixelRange = Sequence[float]  # the values of deep data that mean black and white
_STRIP = 1 << 20  # values that are worked on at once, so that no wider copy of the image is made
_OPTION = "--pixel-range LOW,HIGH (in Python, pixel_range=(LOW, HIGH))"
_WORD = 2**15 - 1  # a white from here up may be the size of the word, and not the camera's range


@dataclass(frozen=True)
class Stored:
    """HxWxB `values` as the source holds them. `full` is the greatest that it says they can be.
    In a negative, that value is black."""

    values: np.ndarray
    full: int | None = None
    is_negative: bool = False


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


def as_bytes(stored: Stored, given: PixelRange | None, name: str) -> np.ndarray:
    """For a model that was trained on 8 bits."""
    if stored.values.dtype == np.uint8:
        return _scaled(stored, 0, stored.full or 255)
    _check_finite(stored.values, name)
    if given is not None:
        return _scaled(stored, *given)
    if stored.full is None:
        cause = f"pixels of type {stored.values.dtype} state no range of brightness"
    elif _is_borne_out(stored.values, stored.full):
        return _scaled(stored, 0, stored.full)
    else:
        cause = "most of its {}-bit pixels lie from {:.0f} to {:.0f}, and leave their range unknown"
        cause = cause.format(stored.full.bit_length(), *_usual_range(stored.values))
    raise InputError(
        f"{name}: {cause}, and this model takes 8 bits\n  State the values of black and white with "
        f"{_OPTION}, such as 0,4095 for a 12-bit camera."
    )


def as_floats(stored: Stored, given: PixelRange | None, name: str) -> np.ndarray:
    """For a model that was trained on stored values of more than 8 bits."""
    if stored.values.dtype != np.uint8:
        _check_finite(values := stored.values.astype(np.float32, copy=False), name)
        return values
    if given is None:
        raise InputError(
            f"{name}: has 8 bits, and this model was trained on 16-bit or float values\n"
            f"  Pass the original, or state the model's values of black and white with {_OPTION}."
        )
    return np.linspace(given[0], given[1], 256, dtype=np.float32)[as_bytes(stored, None, name)]


def for_the_eye(stored: Stored, name: str) -> np.ndarray:
    """Bytes to draw on. No model sees them, so an unknown range is stretched to show the most."""
    try:
        return as_bytes(stored, None, name)
    except InputError:
        _check_finite(stored.values, name)
    low, high = _usual_range(stored.values)
    return _scaled(stored, low, high if high > low else low + max(abs(low), 1))


def _scaled(stored: Stored, low: float, high: float) -> np.ndarray:
    """In 256 equal steps, so that a whole number of bits keeps its upper eight."""
    pixels = values = stored.values
    if (values.dtype, low, high) != (np.uint8, 0, 255):
        pixels = np.empty(values.shape, np.uint8)
        for rows in _strips(values):
            pixels[rows] = ((values[rows].astype(float) - low) * 256 / (high - low)).clip(0, 255)
    return ~pixels if stored.is_negative else pixels


def _is_borne_out(values: np.ndarray, full: int) -> bool:
    """Cameras of 10 to 15 bits write 16-bit files too, so the pixels must show that they have 16.

    Hot and dead pixels, and the marks for no data, show nothing.
    """
    if full < _WORD:
        return True
    counts = np.zeros(2**16, np.int64)
    for rows in _strips(values):
        counts += np.bincount(values[rows].ravel(), minlength=len(counts))
    counts[0] = counts[full:] = 0
    used = np.flatnonzero(counts)
    if not (used % 257).any() or not (used % 256).any():  # 8 bits that were widened
        return True
    low, high = np.searchsorted(counts.cumsum(), counts.sum() * np.array([0.01, 0.99]))
    return bool(high > full / 2 and high - low > full / 4)


def _usual_range(values: np.ndarray) -> list[float]:
    step = math.isqrt(values.size // _STRIP) + 1
    return np.percentile(values[::step, ::step].astype(float), (0.5, 99.5)).tolist()


def _check_finite(values: np.ndarray, name: str) -> None:
    if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
        raise InputError(
            f"{name}: has pixels that are NaN or infinite\n  Fill them in as you did for training."
        )


def _strips(values: np.ndarray) -> Iterator[slice]:
    rows = max(_STRIP // values[0].size, 1)
    return (slice(first, first + rows) for first in range(0, len(values), rows))
