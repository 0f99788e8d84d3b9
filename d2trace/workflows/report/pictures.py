"""Draws two results side by side, and keeps the few pairs that differ most."""

import io
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from d2trace.runtime.captions import font_for
from d2trace.runtime.detections import Detections
from d2trace.workflows.report.content import Block, Pair, Picture, counted, sentence
from d2trace.workflows.report.differences import Difference

# Together these keep a report's pictures under 6 MB, in base64.
MOST_PAIRS, _LONGEST_SIDE, _MOST_BYTES = 6, 900, 350_000
_LEAST_PAIRS, _MOST_NUMBERED = 2, 8
_MARK = (255, 0, 60)
_FADE = 0.45  # of what is the same on both sides


class Gallery:
    def __init__(self) -> None:
        self._best: dict[Hashable, tuple[Any, Block]] = {}

    def offer(self, key: Hashable, rank: Any, make: Callable[[], Block]) -> None:
        """`make` is called only for one that is among the best so far, and the best of its key."""
        rivals = [self._best[key]] if key in self._best else self._ranked()[MOST_PAIRS - 1 :]
        if not rivals or rank > rivals[0][0]:
            self._best[key] = rank, make()
        if len(self._best) > MOST_PAIRS:
            del self._best[min(self._best, key=lambda key: self._best[key][0])]

    @property
    def pairs(self) -> list[Block]:
        return [pair for _, pair in self._ranked()]

    def _ranked(self) -> list[tuple[Any, Block]]:
        return sorted(self._best.values(), key=lambda one: one[0], reverse=True)


def worth_showing(ranked: list[Block]) -> list[Block]:
    """Of pairs that look alike, a few will do."""
    rest = [one for one in ranked[_LEAST_PAIRS:] if not isinstance(one, Pair) or one.differs]
    return [*ranked[:_LEAST_PAIRS], *rest]


def pair_of(
    title: str, image: np.ndarray, sides: dict[str, Detections], difference: Difference
) -> Pair:
    """`sides` are by their captions, with the one to be judged second."""
    marks, pixels, found = difference.marks, difference.pixels, []
    if marks:
        listed = f"; the {_MOST_NUMBERED} largest are numbered" * (len(marks) > _MOST_NUMBERED)
        found.append(f"{counted(len(marks), 'difference')}, framed in red{listed}")
    if pixels is not None and pixels.any():
        share = f"{counted(int(pixels.sum()), 'pixel')} ({pixels.mean():.1%})"
        found.append(f"another class in {share}, shown in red on the second picture")
    pictures = []
    for is_second, (caption, result) in enumerate(sides.items()):
        rows = [row for row in difference.rows[is_second] if np.isfinite(result.boxes[row]).all()]
        drawn = _marked(result[rows].draw(image, -np.inf), difference, bool(is_second))
        pictures.append(Picture(caption, _as_jpeg(drawn)))
    summary = " ".join(map(sentence, found or ["no difference to see"]))
    return Pair(
        title, summary, [mark.text for mark in marks[:_MOST_NUMBERED]], pictures, bool(found)
    )


def _marked(drawn: Image.Image, difference: Difference, with_pixels: bool) -> Image.Image:
    scale = _LONGEST_SIDE / max(drawn.size)
    size = max(round(drawn.width * scale), 1), max(round(drawn.height * scale), 1)
    picture = drawn.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    frames = []
    for mark in difference.marks:
        corners = np.nan_to_num(mark.corners * scale)
        frame = np.clip([corners.min(0) - 6, corners.max(0) + 6], 0, np.subtract(size, 1))
        frames.append(frame.round().astype(int).ravel().tolist())
    if difference.is_visible:
        sharp, picture = picture, Image.blend(picture, Image.new("RGB", size, "white"), _FADE)
        for frame in frames:
            picture.paste(sharp.crop(frame), frame[:2])
    if with_pixels and difference.pixels is not None:
        cover = Image.fromarray(difference.pixels * np.uint8(255)).resize(
            size, Image.Resampling.BOX
        )
        picture.paste(_MARK, mask=cover.point(lambda value: 255 * (value > 0)))
    pen, font = ImageDraw.Draw(picture), font_for(frozenset(), 26)
    for frame in frames:
        pen.rectangle(frame, outline=_MARK, width=4)
    for number, (*_, right, bottom) in enumerate(frames[:_MOST_NUMBERED], 1):
        left, top = min(right - 4, size[0] - 35), min(bottom - 4, size[1] - 35)  # off the object
        pen.rectangle((left, top, left + 34, top + 34), _MARK, "white", 2)
        pen.text((left + 9, top + 2), str(number), "white", font)
    return picture


def _as_jpeg(picture: Image.Image) -> bytes:
    for quality in (85, 70, 50, 30, 10):
        picture.save(file := io.BytesIO(), "JPEG", quality=quality)
        if file.tell() <= _MOST_BYTES:
            break
    return file.getvalue()
