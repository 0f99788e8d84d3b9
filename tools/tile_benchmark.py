#!/usr/bin/env python
"""AP on a mosaic of labelled images, run in tiles, beside the AP of the same images one by one."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from PIL import Image

import d2trace

COLUMNS, ROWS = 5, 4
MARGIN = (137, 91)  # left and top, so that no seam of the mosaic is one of the tiles'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", help="of a model with upright boxes")
    parser.add_argument("--annotations", required=True, type=Path, help="of images of one size")
    parser.add_argument("--images", required=True, type=Path, help="where each file_name starts")
    args = parser.parse_args()
    data = json.loads(args.annotations.read_bytes())
    images = data["images"][: COLUMNS * ROWS]
    width, height = images[0]["width"], images[0]["height"]
    mosaic = Image.new("RGB", (COLUMNS * width + MARGIN[0], ROWS * height + MARGIN[1]), "grey")
    objects, moved = [], []
    for number, image in enumerate(images):
        left, top = MARGIN[0] + number % COLUMNS * width, MARGIN[1] + number // COLUMNS * height
        mosaic.paste(Image.open(args.images / image["file_name"]), (left, top))
        for entry in (one for one in data["annotations"] if one["image_id"] == image["id"]):
            x, y, *sides = entry["bbox"]
            objects.append({**entry, "segmentation": None})
            moved.append({**objects[-1], "image_id": 1, "bbox": [x + left, y + top, *sides]})

    with tempfile.TemporaryDirectory() as folder:
        mosaic.save(Path(folder, "mosaic.bmp"))
        whole = [{"id": 1, "file_name": "mosaic.bmp"}]
        runs = {
            "one by one": (images, objects, args.images, None),
            "the mosaic in tiles": (whole, moved, Path(folder), (height, width)),
            "the mosaic whole": (whole, moved, Path(folder), None),
        }
        for name, (listed, labels, place, tile) in runs.items():
            truth = Path(folder, "truth.json")
            truth.write_text(json.dumps({**data, "images": listed, "annotations": labels}))
            scores = d2trace.evaluate(args.artifact, truth, place, tile=tile, max_detections=10**4)
            boxes = scores["artifact"]["bbox"]
            print(f"{name}: AP {boxes['AP'] or 0:.1f}, AP50 {boxes['AP50'] or 0:.1f}")


if __name__ == "__main__":
    main()
