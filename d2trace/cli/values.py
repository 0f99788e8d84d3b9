"""Reads the values of options."""

import argparse


def integers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,2,3, not {text!r}") from None


def size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    if not (height.isdecimal() and width.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 640x640")
    return int(height), int(width)


def size_or_side(text: str) -> tuple[int, int]:
    return size(f"{text}x{text}" if text.isdecimal() else text)
