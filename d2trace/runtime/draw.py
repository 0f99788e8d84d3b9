"""Draws detections on their image."""

import colorsys
import math
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from d2trace.runtime.detections import Detections
from d2trace.runtime.images import ImageSource, read_image

Colour = tuple[int, int, int]
Point = tuple[float, float]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_OPACITY, _PARTS_OPACITY = 110, 180  # of 255
_KEYPOINT_THRESHOLD = 0.05
_STUFF_COLOURS = 50  # Where the colours of semantic classes start, away from the first things'.


def draw(image: ImageSource, found: Detections, channels: int = 3) -> Image.Image:
    """A copy of the image with label maps, masks, boxes, keypoints and names on it.

    Of many channels, the first three are shown as red, green and blue.
    """
    pixels = read_image(image, channels)
    picture = Image.fromarray(pixels[..., :3] if channels >= 3 else pixels[..., [0, 0, 0]])
    line = max(1, round(max(picture.size) / 320))
    captions = _draw_regions(picture, found, line)
    if found.has_masks and found.panoptic is None:
        for index in np.argsort(found.scores):
            _tint(picture, *found.mask_patch(index), _colour(found.classes[index]), line)
    if found.densepose is not None:
        cover = (found.densepose.labels > 0) * np.uint8(_PARTS_OPACITY)
        picture.paste(found.densepose.picture(), mask=Image.fromarray(cover))

    pen = ImageDraw.Draw(picture)
    for index in np.argsort(found.scores):  # The surest last, so that it is on top.
        label = int(found.classes[index])
        corners = _corners(found.boxes[index])
        pen.line([*corners, *corners[:2]], _colour(label), line, joint="curve")
        if found.keypoints is not None:
            _draw_keypoints(pen, found.keypoints[index], found.labels.skeleton, line)
        text = f"{_name(label, found.labels.class_names)} {found.scores[index]:.2f}"
        captions.append((min(corners, key=lambda point: point[::-1]), text, _colour(label)))
    font = _font(max(11, round(max(picture.size) / 60)))
    for corner, text, colour in captions:
        _draw_caption(pen, picture.size, corner, text, colour, font)
    return picture


def _draw_regions(
    picture: Image.Image, found: Detections, line: int
) -> list[tuple[Point, str, Colour]]:
    """Tint the panoptic map, or else the semantic one. Returns captions for what has no box."""
    if found.panoptic is not None:
        label_map = found.panoptic
        regions = [(s["id"], s["category_id"], s["isthing"]) for s in found.segments or ()]
    elif found.semantic is not None:
        label_map = found.semantic
        regions = [(label, label, False) for label in np.unique(label_map).tolist()]
    else:
        return []
    captions: list[tuple[Point, str, Colour]] = []
    for value, label, is_thing in regions:
        mask = label_map == value
        colour = _colour(label if is_thing else label + _STUFF_COLOURS)
        _tint(picture, 0, 0, mask, colour, line)
        if not (is_thing and len(found)) and mask.any():
            # A pixel of the region itself: the centre of a ring would be outside it.
            row = int(np.searchsorted(mask.sum(1).cumsum(), mask.sum() / 2))
            columns = np.flatnonzero(mask[row])
            place = (float(columns[len(columns) // 3]), float(row))
            captions.append((place, _name(label, found.labels.semantic_names), colour))
    return captions


def _tint(
    picture: Image.Image, top: int, left: int, mask: np.ndarray, colour: Colour, line: int
) -> None:
    """See-through inside and solid at the edge, so that touching masks can be told apart."""
    if not mask.size:
        return
    padded, far = np.pad(mask, line), 2 * line
    inside = mask & padded[:-far, line:-line] & padded[far:, line:-line]
    inside &= padded[line:-line, :-far] & padded[line:-line, far:]
    alpha = mask.astype(np.uint8) * 255
    alpha[inside] = _OPACITY
    area = (left, top, left + mask.shape[1], top + mask.shape[0])
    picture.paste(colour, area, Image.fromarray(alpha))


def _corners(box: np.ndarray) -> list[Point]:
    if len(box) == 4:
        x0, y0, x1, y1 = box.tolist()
        return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
    x, y, width, height, degrees = box.tolist()
    # Positive angles turn anticlockwise on screen, where y points down.
    turn = complex(math.cos(math.radians(degrees)), -math.sin(math.radians(degrees)))
    signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
    offsets = [complex(across * width, down * height) / 2 * turn for across, down in signs]
    return [(x + offset.real, y + offset.imag) for offset in offsets]


def _draw_keypoints(
    pen: ImageDraw.ImageDraw, keypoints: np.ndarray, skeleton: list[list[int]], line: int
) -> None:
    seen = {
        index: (x, y)
        for index, (x, y, score) in enumerate(keypoints.tolist())
        if score > _KEYPOINT_THRESHOLD
    }
    for start, end in skeleton:
        if start in seen and end in seen:
            pen.line([seen[start], seen[end]], _colour(end), line + 1)
    radius = line + 2
    for index, (x, y) in seen.items():
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), _colour(index), "black")


def _draw_caption(
    pen: ImageDraw.ImageDraw,
    size: tuple[int, int],
    corner: Point,
    text: str,
    colour: Colour,
    font: Font,
) -> None:
    _, _, width, height = pen.textbbox((0, 0), text, font)
    x = max(0, min(corner[0], size[0] - width - 4))
    y = max(0, min(corner[1], size[1]) - height - 2)
    pen.rectangle((x, y, x + width + 4, y + height + 2), colour)
    pen.text((x + 2, y), text, "black", font)


def _name(label: int, names: list[str]) -> str:
    return " ".join(names[label].split()) if 0 <= label < len(names) else f"class {label}"


def _colour(index: int) -> Colour:
    """Steps of the golden ratio keep neighbouring indices far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.13 + int(index) * 0.618034) % 1, 0.62, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


@cache
def _font(size: int) -> Font:
    # Pillow's own font has few letters beyond ASCII, so try those that systems usually have.
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    try:
        return ImageFont.load_default(size)
    except TypeError:  # Before Pillow 10.1 it has one size.
        return ImageFont.load_default()
