"""A model that was trained on 16-bit or float values takes them."""

import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from PIL import Image

import d2trace
from d2trace.capture.detector.capture import inputs_of
from d2trace.capture.detector.resize import Resize
from d2trace.errors import InputError
from d2trace.models.info import InputRule
from d2trace.models.preprocess import eager_inputs
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.settings import ExportSettings
from d2trace.verify.samples import read_samples
from tests.configs import describe


def described(mean, spread, *more):
    return describe("demo", ["MODEL.PIXEL_MEAN", mean, "MODEL.PIXEL_STD", spread, *more])


@pytest.mark.parametrize(
    "mean, spread, more, dtype",
    [
        ([103.5, 116.3, 123.7], [1.0] * 3, [], "uint8"),
        ([0.0] * 3, [255.0] * 3, [], "uint8"),
        ([0.0] * 3, [1.0] * 3, [], "uint8"),
        ([2100.0] * 3, [1.0] * 3, [], "float32"),
        ([-400.0], [200.0], [], "float32"),
        ([103.5, 116.3, 123.7, 3000.0], [57.0, 57.0, 57.0, 900.0], [], "float32"),
        ([0.4] * 3, [0.2] * 3, [], "float32"),
        ([0.4] * 3, [0.2] * 3, ["INPUT.PIXEL_TYPE", "uint8"], "uint8"),
        ([90.0], [40.0], ["INPUT.PIXEL_TYPE", "float32"], "float32"),
    ],
)
def test_the_mean_and_spread_say_what_the_graph_takes(mean, spread, more, dtype):
    info = described(mean, spread, *more)
    assert inputs_of(info, ExportSettings()).image.dtype == dtype
    if dtype == "float32":
        grey = info.rule.at_depth(np.full((1, 1, len(mean)), 113, np.uint8))
        assert grey.ravel() == pytest.approx(mean, rel=0.02)


def test_own_code_with_a_mean_under_one_may_scale_by_itself():
    with pytest.raises(InputError, match="INPUT.PIXEL_TYPE=uint8"):
        described([0.4] * 3, [0.2] * 3, "MODEL.META_ARCHITECTURE", "Mine")


@pytest.mark.parametrize("size", [(37, 53), (500, 333)])
def test_deep_values_are_resized_as_detectron2_resizes_floats(size):
    resize = Resize(described([2100.0] * 3, [900.0] * 3).rule)
    image = np.random.default_rng(0).integers(0, 4096, (*size, 3)).astype(np.float32)
    bgr = image[:, :, ::-1]
    wanted = T.ResizeShortestEdge([192] * 2, 320).get_transform(bgr).apply_image(bgr)
    found = resize(torch.from_numpy(image), resize.new_size(*size))
    np.testing.assert_allclose(found.permute(1, 2, 0), wanted, atol=0.3)


def test_samples_of_another_depth_take_a_stated_range(tmp_path):
    Image.fromarray(np.full((4, 4), 2048, np.uint16)).save(file := tmp_path / "a.png")
    with pytest.raises(InputError, match="--pixel-range"):
        read_samples([np.full((4, 4, 3), 255, np.uint8)], InputRule(ranges=((0, 4095),) * 3))
    assert (read_samples([file], InputRule(), (0, 4095))["a.png"] == 128).all()
    assert (read_samples([file], InputRule(ranges=((0, 4095),) * 3))["a.png"] == 2048).all()


@pytest.mark.slow
def test_a_16_bit_model_finds_in_raw_values_what_its_twin_finds_in_bytes(tmp_path):
    twin = d2trace.build_model("demo")
    mean, spread = ((one.flatten() * 257).tolist() for one in (twin.pixel_mean, twin.pixel_std))
    overrides = ["MODEL.PIXEL_MEAN", mean, "MODEL.PIXEL_STD", spread]
    d2trace.export("demo", tmp_path, overrides=overrides, format="onnx")
    small = Image.open(DEMO_IMAGE).convert("RGB").resize((256, 192))  # the model's own size
    with torch.no_grad():
        (wanted,) = twin([eager_inputs(twin.d2trace_info, np.array(small))])
    found = d2trace.load(tmp_path)(np.array(small, np.uint16) * 257)
    assert len(found) == 6
    np.testing.assert_allclose(found.boxes, wanted["instances"].pred_boxes.tensor, atol=0.01)
    assert d2trace.verify_artifact(tmp_path, recorded=True)["detections"] > 0
