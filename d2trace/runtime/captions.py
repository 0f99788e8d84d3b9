"""Writes names on a picture, clear of each other, in a font that has their letters."""

import shutil
import subprocess
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
Point = tuple[float, float]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# For systems without fontconfig. Pillow's own font has few letters beyond ASCII.
_USUAL_FONTS = (
    "DejaVuSans.ttf",
    "Arial Unicode.ttf",
    "arial.ttf",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttf",
)
_NO_LETTER = "\U0010fffd"


def write_captions(
    picture: Image.Image, captions: list[tuple[Point, str, Colour]], size: int
) -> None:
    """Each goes above its point, or a little below if that is taken. The first pick first."""
    pen, taken = ImageDraw.Draw(picture), np.zeros((len(captions), 4))
    for number, ((left, top), text, colour) in enumerate(captions):
        font = font_for(frozenset(letter for letter in text if not letter.isascii()), size)
        width, height = np.add(pen.textbbox((0, 0), text, font)[2:], (4, 2))
        x = max(0, min(left, picture.width - width))
        tops = np.clip(top + height * np.arange(-1, 3), 0, max(picture.height - height, 0))
        beside = taken[(taken[:, 0] < x + width) & (taken[:, 2] > x)]
        covered = np.minimum(beside[:, 3:], tops + height) - np.maximum(beside[:, 1:2], tops)
        y = tops[covered.clip(0).sum(0).argmin()]
        taken[number] = x, y, x + width, y + height
        pen.rectangle(taken[number].tolist(), colour)
        pen.text((x + 2, y), text, "black", font)


@cache
def font_for(letters: frozenset[str], size: int) -> Font:
    """The first font that has the most of `letters`."""
    fonts = []
    for name in (*_USUAL_FONTS, *_suggested(letters)):
        try:
            fonts.append(ImageFont.truetype(name, size))
        except OSError:
            continue
    if fonts:
        return min(fonts, key=lambda font: sum(_lacks(font, letter) for letter in letters))
    try:
        return ImageFont.load_default(size)
    except TypeError:  # Before Pillow 10.1 it has one size.
        return ImageFont.load_default()


def _suggested(letters: frozenset[str]) -> list[str]:
    if not letters or shutil.which("fc-match") is None:
        return []
    wanted = ":charset=" + " ".join(f"{ord(letter):x}" for letter in sorted({*letters, "0"}))
    return [
        subprocess.run(["fc-match", "-f", "%{file}", wanted], capture_output=True, text=True).stdout
    ]


def _lacks(font: Font, letter: str) -> bool:
    return bytes(font.getmask(letter)) == bytes(font.getmask(_NO_LETTER))
