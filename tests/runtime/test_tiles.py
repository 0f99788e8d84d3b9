import pickle
from pathlib import Path

import numpy as np
import pytest

import d2trace
from d2trace.runtime.detections import Detections
from d2trace.runtime.tiles import Tiling
from d2trace.verify.overlaps import box_iou

ARTIFACT = Path(__file__).parents[1] / "data" / "v1" / "onnx"


def see_painted_objects(crops):
    """A perfect model: each grey level is one object, as far as the tile shows it."""
    (crop,) = crops
    levels = np.unique(crop[crop > 0])
    masks = crop[None, ..., 0] == levels[:, None, None]
    spans = [(np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))) for mask in masks]
    boxes = np.array([[x[0], y[0], x[-1] + 1, y[-1] + 1] for x, y in spans], np.float32).reshape(
        -1, 4
    )
    outputs = {"boxes": boxes, "scores": (levels / 255).astype(np.float32), "masks": masks}
    outputs |= {"classes": np.zeros(len(levels), int), "semantic": crop[..., 0].astype(np.int32)}
    outputs["keypoints"] = np.concatenate([boxes[:, :2], boxes[:, :1] * 0], 1)[:, None]
    return [Detections(crop.shape[:2], outputs)]


@pytest.mark.parametrize("seed", range(8))
def test_each_object_is_found_once_and_whole_wherever_the_seams_fall(seed):
    random, image = np.random.default_rng(seed), np.zeros((300, 410, 1), np.uint8)
    for level, (row, column) in enumerate(np.ndindex(5, 10), 1):
        (top, left), (height, width) = random.integers(0, 10, 2), random.integers(8, 30, 2)
        image[40 * row + top :, 40 * column + left :][:height, :width] = level
    image[215:290, 20:390] = 200  # larger than any tile
    found = Tiling((100, 120), 0.25).run(see_painted_objects, image, 1)
    (whole,) = see_painted_objects([image])
    np.testing.assert_array_equal(found.boxes, whole.boxes[::-1])
    np.testing.assert_array_equal(found.masks, whole.masks[::-1])
    np.testing.assert_array_equal(found.semantic, whole.semantic)
    assert np.abs(found.keypoints[1:, 0, :2] - found.boxes[1:, :2]).max() < 30


def test_an_empty_image_and_one_smaller_than_a_tile():
    found = Tiling((100, 100), 0.25).run(see_painted_objects, np.zeros((40, 250, 1), np.uint8), 1)
    assert found.boxes.shape == (0, 4) and found.masks.shape == (0, 40, 250)


def test_small_objects_in_a_large_image_need_tiles_and_the_user_is_told(caplog):
    image, (ys, xs) = np.full((900, 1300, 3), 64, np.uint8), np.ogrid[:900, :1300]
    centres = np.array([(x, y) for x in range(70, 1300, 190) for y in range(60, 900, 190)])
    for x, y in centres:
        image[(xs - x) ** 2 + (ys - y) ** 2 < 22**2] = (230, 60, 90)
    whole = d2trace.load(ARTIFACT, threads=1)
    assert len(whole(image)) < len(centres) / 2 and len(whole(image)) < len(centres)
    assert caplog.text.count("--tile 192") == 1
    tiled = pickle.loads(pickle.dumps(d2trace.load(ARTIFACT, threads=1, tile=(192, 256))))
    found = tiled(image)
    assert len(found) == len(centres) and caplog.text.count("--tile") == 2
    assert box_iou(np.hstack([centres - 22, centres + 22]), found.boxes).max(1).min() > 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 8}, "32 or more"),
        ({"tile": 99, "overlap": 1}, "up to 0.5"),
        ({"overlap": 0.2}, "Add --tile"),
    ],
)
def test_bad_tiles_are_refused(options, message):
    with pytest.raises(d2trace.InputError, match=message):
        d2trace.load(ARTIFACT, **options)
