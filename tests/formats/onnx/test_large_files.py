"""Weights beyond the 2 GB that one ONNX file can hold."""

import logging
import threading

import pytest
import torch
from torch import nn

import d2trace
from d2trace.formats import FORMATS
from d2trace.models.zoo import DEMO_IMAGE
from tests.formats.passes.graphs import saved


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 1))

    def forward(self, image):
        return {"y": self.layers(image)}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_external_data_under_a_lowered_limit(format, precision, tmp_path, monkeypatch):
    monkeypatch.setattr("d2trace.formats.onnx.files._MOST_BYTES", 1000)
    torch.manual_seed(0)
    module, x = Layers(), torch.rand(1, 3, 20, 20)
    module.layers.insert(2, nn.Conv2d(32, 32, 3)).insert(3, nn.ReLU())
    int8 = {"calibrate": ".", "calibration": lambda: iter([{"image": x.numpy()}])}
    options = int8 if precision == "int8" else {}
    load, _ = saved(module, x, [], format, tmp_path, precision=precision, **options)
    extra = ["model.onnx.data"] if format == "onnx" else []
    assert {file.name for file in tmp_path.iterdir()} == {*FORMATS[format].files, *extra}
    torch.testing.assert_close(load()(x), module(x), atol=0.01 if options else 1e-5, rtol=0)


def test_calibrating_leaves_other_threads_their_logging(tmp_path, caplog):
    def calibration():
        other = threading.Thread(target=logging.warning, args=["from another thread"])
        other.start(), other.join()
        yield {"image": x.numpy()}

    x = torch.rand(1, 3, 20, 20)
    options = {"precision": "int8", "calibrate": ".", "calibration": calibration}
    saved(Layers(), x, [], "onnx", tmp_path, **options)
    assert [one.getMessage() for one in caplog.records if one.name == "root"] == [
        "from another thread"
    ]


@pytest.mark.slow
def test_a_detector_of_more_than_2_gb_verifies(tmp_path):
    """One test, since two at once would not fit in memory."""
    model = d2trace.build_model("demo", overrides=["MODEL.RPN.POST_NMS_TOPK_TEST", "12"])
    head = model.roi_heads.box_predictor
    width = head.cls_score.in_features
    sizes = [width, 17_000, 17_000, 17_000, width]
    torch.manual_seed(0)
    detour = nn.Sequential()
    for taken, made in zip(sizes, sizes[1:]):
        detour.extend([nn.Linear(taken, made), nn.ReLU()])
    head.cls_score = Detoured(detour, head.cls_score)
    for format, weights in {"onnx": "model.onnx.data", "openvino": "model.bin"}.items():
        manifest = d2trace.export(model, tmp_path, format=format, sample_images=[DEMO_IMAGE])
        assert manifest.verification["detections"] > 5
        files = {*FORMATS[format].files, weights}
        assert set(manifest.checksums) == {*files, "recorded.npz"}
        assert {file.name for file in tmp_path.glob("model.*")} == files
        assert (tmp_path / weights).stat().st_size > 2**31
    (tmp_path / weights).unlink()


class Detoured(nn.Module):
    """Shifts the trained scores by the result of huge layers."""

    def __init__(self, detour, layer):
        super().__init__()
        self.detour, self.layer = detour, layer

    def forward(self, x):
        return self.layer(x + self.detour(x))
