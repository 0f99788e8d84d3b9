"""Reads the values of options."""

import argparse
import math
import re
from typing import Any


def integers(text: str) -> list[int | None]:
    """Category ids. The word none stands for a class that has no category."""
    try:
        return [None if word.strip() == "none" else int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,2,none, not {text!r}") from None


def thresholds(text: str) -> float | dict[str, float]:
    """One number, or CLASS=NUMBER for some classes, whose names may have commas."""
    try:
        if "=" not in text:
            return float(text)
        *parts, rest = re.split(r"=\s*([-+.\deE]+)\s*(?:,|$)", text)
        by_class = {name.strip(): float(value) for name, value in zip(parts[::2], parts[1::2])}
        if not rest and 2 * len(by_class) == len(parts):
            return by_class
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"expected 0.5, or one for each class as in cat=0.7,dog=0.3, not {text!r}"
    )


def pixel_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not LOW,HIGH with LOW under HIGH, such as 0,4095"
        )
    return low, high


def size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    if not (height.isdecimal() and width.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 640x640")
    return int(height), int(width)


def size_or_side(text: str) -> tuple[int, int]:
    return size(f"{text}x{text}" if text.isdecimal() else text)


def keywords(args: argparse.Namespace, *own: str) -> dict[str, Any]:
    """All options but the command's `own`. Each has the name of a keyword of its function."""
    return {name: v for name, v in vars(args).items() if name not in (*own, "run", "traceback")}
