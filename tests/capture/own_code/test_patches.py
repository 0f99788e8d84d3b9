"""What the user has patched in detectron2 is exported, and no stand-in hides it."""

import pytest
from detectron2.modeling.roi_heads import fast_rcnn
from detectron2.structures import Boxes

import d2trace
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.images.reading import read_image
from d2trace.verify.detector.reference import Reference
from tests.parity import as_predictor, assert_same

STOCK_STEP, STOCK_NMS = fast_rcnn.fast_rcnn_inference_single_image, fast_rcnn.batched_nms


def two_at_most(*args):
    found, rows = STOCK_STEP(*args)
    return found[:2], rows[:2]


def suppresses_little(boxes, scores, classes, _threshold):
    return STOCK_NMS(boxes, scores, classes, 0.93)


def clips_to_a_corner(self, _size):
    self.tensor = self.tensor.clamp(min=0, max=90)


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (fast_rcnn, "fast_rcnn_inference_single_image", two_at_most),
        pytest.param(fast_rcnn, "batched_nms", suppresses_little, marks=pytest.mark.slow),
        (Boxes, "clip", clips_to_a_corner),
    ],
)
def test_a_patch_at_or_below_a_stand_in_is_traced(owner, name, patch, monkeypatch):
    model, image = d2trace.build_model("demo"), read_image(DEMO_IMAGE)
    before = Reference(model)(image).boxes
    monkeypatch.setattr(owner, name, patch)
    found = as_predictor(d2trace.trace(model))(image)
    assert assert_same(model, image, found) > 0
    assert sorted(found.boxes.round().tolist()) != sorted(before.round().tolist())
