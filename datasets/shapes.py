#!/usr/bin/env python
"""Seeded pictures of circles, squares and triangles on sky and ground, with every kind of label.

Run it to write a COCO data set: python datasets/shapes.py FOLDER --count 100
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

CLASS_NAMES = ["circle", "square", "triangle"]
CLASS_IDS = [1, 3, 7]  # with gaps, as in COCO, so that a wrong mapping shows
SEMANTIC_NAMES = ["things", "sky", "ground"]
KEYPOINT_NAMES = ["centre", "top", "bottom"]
SKELETON = [[0, 1], [0, 2]]

_CORNERS = [48, 4, 3]
_SMOOTHING = 3  # shapes are drawn this much larger, then shrunk, for soft edges


@dataclass(frozen=True)
class Shape:
    label: int
    box: list[float]  # xyxy
    mask: np.ndarray  # HxW bool
    keypoints: np.ndarray  # Kx2


@dataclass(frozen=True)
class Scene:
    image: np.ndarray  # HxWx3 uint8, RGB
    shapes: list[Shape]
    semantic: np.ndarray  # HxW uint8, an index into SEMANTIC_NAMES


def make_scene(seed: int, height: int = 192, width: int = 256, count: int | None = None) -> Scene:
    """Up to `count` shapes, fewer if there is no room; by default between one and six."""
    rng = np.random.default_rng(seed)
    pixels, semantic = _background(rng, height, width)
    wanted = int(rng.integers(1, 7)) if count is None else count
    shapes: list[Shape] = []
    for _ in range(wanted * 10):
        if len(shapes) == wanted:
            break
        shape, cover = _shape(rng, height, width)
        if not shape.mask.any() or (semantic[shape.mask] == 0).any():
            continue
        behind = pixels[shape.mask].mean(axis=0)
        colour = rng.uniform(0, 255, 3)
        while np.abs(colour - behind).max() < 90:
            colour = rng.uniform(0, 255, 3)
        pixels += cover[..., None] * (colour - pixels)
        semantic[shape.mask] = 0
        shapes.append(shape)
    pixels += rng.normal(0, rng.uniform(0, 5), pixels.shape)
    return Scene(pixels.clip(0, 255).astype(np.uint8), shapes, semantic)


def write_coco(folder: Path, count: int, seed: int = 0, size: tuple[int, int] = (192, 256)) -> Path:
    """Write images/, semantic/ and annotations.json, and return the path of the last."""
    images: list[dict] = []
    annotations: list[dict] = []
    for index in range(count):
        scene, name = make_scene(seed + index, *size), f"{index:05}.png"
        for part, pixels in (("images", scene.image), ("semantic", scene.semantic)):
            (folder / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / part / name)
        images.append({"id": index + 1, "file_name": name, "height": size[0], "width": size[1]})
        for shape in scene.shapes:
            ids = {"id": len(annotations) + 1, "image_id": index + 1}
            annotations.append(ids | _annotation(shape))
    limbs = [[a + 1, b + 1] for a, b in SKELETON]
    categories = [
        {"id": id_, "name": name, "keypoints": KEYPOINT_NAMES, "skeleton": limbs}
        for id_, name in zip(CLASS_IDS, CLASS_NAMES)
    ]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    file = folder / "annotations.json"
    file.write_text(json.dumps(content))
    return file


def _background(rng: np.random.Generator, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.mgrid[:height, :width]
    ground = rows > height * rng.uniform(0.3, 0.7) + (columns - width / 2) * rng.uniform(-0.2, 0.2)
    sky_colour = rng.uniform((120, 160, 200), (190, 220, 255))
    ground_colour = rng.uniform((50, 90, 30), (130, 150, 90))
    pixels = np.where(ground[..., None], ground_colour, sky_colour)
    pixels += (rows / height - 0.5)[..., None] * rng.uniform(-30, 30)
    return pixels, (1 + ground).astype(np.uint8)


def _shape(rng: np.random.Generator, height: int, width: int) -> tuple[Shape, np.ndarray]:
    label = int(rng.integers(len(CLASS_NAMES)))
    radius = min(height, width) * rng.uniform(0.08, 0.24)
    centre = rng.uniform(radius, (width - radius, height - radius))
    corners = _CORNERS[label]
    angles = (np.arange(corners) + 0.5) * 2 * np.pi / corners + rng.uniform(-0.2, 0.2)
    outline = centre + radius * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    canvas = Image.new("L", (width * _SMOOTHING, height * _SMOOTHING))
    ImageDraw.Draw(canvas).polygon((outline * _SMOOTHING).ravel().tolist(), fill=255)
    cover = np.asarray(canvas.reduce(_SMOOTHING)) / 255
    (left, top), (right, bottom) = outline.min(axis=0).tolist(), outline.max(axis=0).tolist()
    keypoints = np.array([centre, (centre[0], top + 1), (centre[0], bottom - 1)])
    return Shape(label, [left, top, right, bottom], cover > 0.5, keypoints), cover


def _annotation(shape: Shape) -> dict:
    left, top, right, bottom = shape.box
    encoded = rle.encode(np.asfortranarray(shape.mask, dtype=np.uint8))
    return {
        "category_id": CLASS_IDS[shape.label],
        "bbox": [left, top, right - left, bottom - top],
        "area": int(shape.mask.sum()),
        "iscrowd": 0,
        "segmentation": {"size": encoded["size"], "counts": encoded["counts"].decode()},
        "keypoints": [value for x, y in shape.keypoints.tolist() for value in (x, y, 2)],
        "num_keypoints": len(shape.keypoints),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a COCO data set of shapes.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, nargs=2, default=(192, 256), metavar=("H", "W"))
    args = parser.parse_args()
    print(write_coco(args.folder, args.count, args.seed, (args.size[0], args.size[1])))


if __name__ == "__main__":
    main()
