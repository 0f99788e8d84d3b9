"""Draws detections on their image."""

import colorsys
import math

import numpy as np
from PIL import Image, ImageDraw

from d2trace.errors import InputError
from d2trace.runtime.captions import Colour, Point, write_captions
from d2trace.runtime.images.reading import ImageSource, read_for_drawing
from d2trace.runtime.outputs import KEYPOINT_THRESHOLD, Outputs

DRAW_THRESHOLD = 0.5
_OPACITY, _PARTS_OPACITY = 110, 180  # of 255
_SHADES = ((0, 0.62, 1), (-0.045, 0.85, 1), (0.02, 0.25, 1), (0.045, 0.9, 0.85))  # hue's turn, S, V
_STUFF_COLOURS = 50  # Where the colours of semantic classes start, away from the first things'.


def draw(
    image: ImageSource, found: Outputs, channels: int = 3, threshold: float = DRAW_THRESHOLD
) -> Image.Image:
    """A copy of the image with label maps, masks, boxes, keypoints and names on it.

    Of many channels, the first three are shown as red, green and blue.
    """
    pixels = read_for_drawing(image, channels)
    if pixels.shape[:2] != found.image_size:
        raise InputError(
            f"the image is {pixels.shape[:2]}, and these detections are of one that was "
            f"{found.image_size}\n  Pass the image that the model was given."
        )
    picture = Image.fromarray(pixels[..., :3] if channels >= 3 else pixels[..., [0, 0, 0]])
    order = np.argsort(found.scores, kind="stable")  # The surest last, so that it is on top.
    sure = found.with_rows(order[found.scores[order] >= threshold])
    found = Outputs(found.image_size, sure, found.labels, found.image_extras)
    outlines = np.array([corners_of(box) for box in found.boxes]).reshape(-1, 4, 2)
    colours = _object_colours(outlines, found.classes)
    # A large image of small objects is looked at closely, so those set the size of the marks.
    typical = np.median(np.ptp(outlines, axis=1).max(1)) if len(found) else np.inf
    view = min(max(picture.size), max(8 * typical, 640))
    line = max(1, round(view / 320))
    captions = _draw_regions(picture, found, line)
    if found.has_masks and found.panoptic is None:
        for index, colour in enumerate(colours):
            _tint(picture, *found.mask_patch(index), colour, line)
    if found.densepose is not None:
        cover = (found.densepose.labels > 0) * np.uint8(_PARTS_OPACITY)
        picture.paste(found.densepose.picture(), mask=Image.fromarray(cover))

    pen = ImageDraw.Draw(picture)
    for row, (outline, colour) in enumerate(zip(outlines, colours)):
        corners = list(map(tuple, outline.tolist()))
        pen.line([*corners, *corners[:2]], "black", line + 2, joint="curve")
        pen.line([*corners, *corners[:2]], colour, line, joint="curve")
        if found.keypoints is not None:
            _draw_keypoints(pen, found.keypoints[row], found.labels.skeleton, line)
        text = class_name(found.classes[row], found.labels.class_names)
        text += f" {found.scores[row]:.2f}" * ("scores" in found.outputs)
        captions.append((min(corners, key=lambda point: point[::-1]), text, colour))
    write_captions(picture, captions[::-1], max(11, round(view / 60)))
    return picture


def _object_colours(outlines: np.ndarray, classes: np.ndarray) -> list[Colour]:
    """Each class has a hue, and objects that touch get different shades of it."""
    low, high = outlines.min(1) - 2, outlines.max(1) + 2
    shades = np.zeros(len(classes), int)
    for index, label in enumerate(classes):
        touching = ((low[:index] < high[index]) & (high[:index] > low[index])).all(1)
        taken = shades[:index][touching & (classes[:index] == label)]
        shades[index] = np.bincount(taken, minlength=len(_SHADES)).argmin()
    return [_colour(label, shade) for label, shade in zip(classes, shades)]


def _draw_regions(
    picture: Image.Image, found: Outputs, line: int
) -> list[tuple[Point, str, Colour]]:
    """Tint the panoptic map, or else the semantic one. Returns captions for what has no box."""
    if found.panoptic is not None:
        label_map = found.panoptic
        regions = [(s["id"], s["category_id"], s["isthing"]) for s in found.segments or ()]
    elif found.semantic is not None:
        label_map = found.semantic
        regions = [(label, label, False) for label in np.unique(label_map).tolist() if label >= 0]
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
            captions.append((place, class_name(label, found.labels.semantic_names), colour))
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


def corners_of(box: np.ndarray) -> list[Point]:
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
        if score > KEYPOINT_THRESHOLD
    }
    for start, end in skeleton:
        if start in seen and end in seen:
            pen.line([seen[start], seen[end]], _colour(end), line + 1)
    radius = line + 2
    for index, (x, y) in seen.items():
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), _colour(index), "black")


def class_name(label: int, names: list[str]) -> str:
    return " ".join(names[label].split()) if 0 <= label < len(names) else f"class {label}"


def _colour(index: int, shade: int = 0) -> Colour:
    """Steps of the golden ratio keep neighbouring indices far apart in hue."""
    turn, saturation, value = _SHADES[shade]
    hue = (0.13 + int(index) * 0.618034 + turn) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(red * 255), round(green * 255), round(blue * 255)
