import json

import numpy as np
import pytest
import torch
from detectron2.layers import paste_masks_in_image
from pycocotools import mask as coco_mask

from d2trace.errors import D2TraceError
from d2trace.manifest import Labels
from d2trace.runtime import rle
from d2trace.runtime.detections import Detections
from d2trace.runtime.draw import draw
from d2trace.runtime.records import to_json, to_record


def random_masks(seed, size, count=12):
    random = np.random.default_rng(seed)
    corners = np.sort(random.uniform(-0.2, 1.2, (count, 2, 2)), axis=1) * size[::-1]
    boxes = corners.reshape(count, 4).clip(0, size[::-1] * 2).astype(np.float32)
    boxes[0] = (0, 0, size[1], size[0])
    boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]
    probs = random.random((len(boxes), 28, 28), np.float32)
    return Detections(size, {"boxes": boxes, "mask_probs": probs})


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (37, 23), (600, 801)])
def test_pasting_is_detectron2s(size):
    found = random_masks(0, size, 20)
    found.mask_probs[0] += 0.3
    arguments = torch.tensor(found.mask_probs), torch.tensor(found.boxes), size
    expected = paste_masks_in_image(*arguments).numpy()
    assert expected.any()
    # Only a pixel within float rounding of the threshold may differ.
    assert (paste_masks_in_image(*arguments, 0.5 + 1e-5).numpy() <= found.masks).all()
    assert (paste_masks_in_image(*arguments, 0.5 - 1e-5).numpy() >= found.masks).all()
    assert (found.masks != expected).sum() <= expected.sum() * 1e-5


def test_absent_and_empty_outputs():
    found = Detections((4, 5), {"semantic": np.zeros((4, 5), np.int32)})
    assert (len(found), found.boxes.shape, found.masks, found.segments) == (0, (0, 4), None, None)
    empty = {"boxes": np.zeros((0, 4), np.float32), "mask_probs": np.zeros((0, 28, 28))}
    assert Detections((4, 5), empty).masks.shape == (0, 4, 5)


def test_rle_of_a_patch_is_that_of_the_whole_image():
    random = np.random.default_rng(0)
    for _ in range(300):
        size = random.integers(1, 7, 2).tolist()
        (top, bottom), (left, right) = (np.sort(random.integers(0, n + 1, 2)) for n in size)
        patch = random.random((bottom - top, right - left)) < random.choice([0.5, 1])
        whole = np.zeros(size, np.uint8, order="F")
        whole[top:bottom, left:right] = patch
        expected = coco_mask.encode(whole)["counts"].decode()
        assert rle.encode(top, left, patch, size) == {"size": size, "counts": expected}


def test_records_hold_the_masks_without_pasting_them():
    found = random_masks(1, (40, 50))
    record = to_record(found, "a.png")
    assert "masks" not in vars(found)
    decoded = [coco_mask.decode(entry["mask"]) for entry in record["detections"]]
    np.testing.assert_array_equal(decoded, found.masks)
    pasted = Detections((40, 50), {"boxes": found.boxes, "masks": found.masks})
    assert to_record(pasted, "a.png") == record


@pytest.fixture
def panoptic():
    ids = np.full((80, 120), 2, np.int32)
    ids[30:60, 20:50] = 1
    ids[:, 100:] = 0
    outputs = {
        "boxes": np.array([[20, 30, 50, 60]], np.float32),
        "scores": np.array([0.75], np.float32),
        "classes": np.array([1]),
        "keypoints": np.array([[[105, 70, 1], [115, 70, 1], [110, 40, 0]]], np.float32),
        "depth": np.array([2.5]),
        "semantic": (ids == 2).astype(np.int32),
        "panoptic": ids,
        "segments": np.array([[1, 1, 1, 0, 900], [2, 0, 1, -1, 7100], [0, 0, 0, 0, 0]]),
    }
    labels = Labels(["x", '007 "é"\n'], [4, 9], ["things", "sky"], skeleton=[[0, 1], [1, 2]])
    return Detections((80, 120), outputs, labels)


def test_a_record_has_every_output_and_names_stay_text(panoptic):
    record = json.loads(to_json(to_record(panoptic, "001")))
    assert record["file"] == "001"
    assert record["detections"] == [
        {
            "class": 1,
            "class_name": '007 "é"\n',
            "category_id": 9,
            "score": 0.75,
            "box": [20, 30, 50, 60],
            "keypoints": [[105, 70, 1], [115, 70, 1], [110, 40, 0]],
            "extras": {"depth": 2.5},
        }
    ]
    assert [entry["class_name"] for entry in record["semantic"]] == ["things", "sky"]
    assert [coco_mask.area(segment.pop("mask")) for segment in record["segments"]] == [900, 7100]
    assert record["segments"] == [
        {"id": 1, "isthing": True, "category_id": 1, "instance_id": 0, "score": 0.75, "area": 900},
        {"id": 2, "isthing": False, "category_id": 1, "area": 7100},
    ]


def test_nan_is_not_written_as_json(panoptic):
    panoptic.scores[0] = np.nan
    with pytest.raises(D2TraceError, match="NaN"):
        to_json(to_record(panoptic, "a.png"))


def test_drawing_segments_and_keypoints(panoptic):
    picture = np.asarray(draw(np.zeros((80, 120, 3), np.uint8), panoptic))
    thing, stuff, void, limb, unseen = picture[[50, 75, 3, 70, 45], [35, 5, 115, 110, 110]]
    assert thing.any() and stuff.any() and (thing != stuff).any() and limb.any()
    assert not void.any() and not unseen.any()


def test_a_rotated_box_turns_anticlockwise():
    found = Detections((200, 200), {"boxes": np.array([[100, 100, 160, 2, 45]], np.float32)})
    picture = np.asarray(draw(np.zeros((200, 200, 3), np.uint8), found))
    assert picture[67:73, 127:133].any() and not picture[120:140, 120:140].any()
    assert "rotated_box" in to_record(found, "a.png")["detections"][0]


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (300, 2)])
def test_drawing_on_thin_images(size):
    picture = draw(np.zeros((*size, 3), np.uint8), random_masks(0, size, 3))
    assert picture.size == size[::-1] and np.asarray(picture).any()
