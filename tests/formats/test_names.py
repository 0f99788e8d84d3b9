"""Every format keeps the names, the order and the ranks of a graph's outputs."""

import onnxruntime
import openvino
import pytest
import torch
from torch import nn

import d2trace
from d2trace.formats import FORMATS, optional_passes
from tests.formats.passes.graphs import saved


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(5, 2, 1)
        self.register_buffer("table", torch.arange(3.0))

    def forward(self, image):
        x = self.conv(image).relu()
        return {
            "pose.u": x,
            "mean": x.sum(),
            "again": x,
            "conv2d": x + 1,  # also the name of an inner value
            "größe 1/2": (image > 0).sum(),
            "as_given": image,
            "stored": self.table,
        }


@pytest.mark.parametrize("format", ["graphmodule", "torchscript", "onnx", "openvino"])
def test_outputs_keep_their_names_and_order(format, tmp_path):
    torch.manual_seed(0)
    module, x = Awkward(), torch.randn(1, 5, 4, 7)
    load, _ = saved(module, torch.zeros(1, 5, 3, 3), [2, 3], format, tmp_path)
    found, expected, file = load()(x), module(x), tmp_path / FORMATS[format].files[0]
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected)
    if format == "onnx":
        assert [one.name for one in onnxruntime.InferenceSession(file).get_outputs()] == [*expected]
    if format == "openvino":
        results = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(
            x.numpy()
        )
        torch.testing.assert_close({k: torch.tensor(results[k]) for k in expected}, expected)


def test_onnx_refuses_an_output_named_as_an_input(tmp_path):
    class Clashing(nn.Module):
        def forward(self, image):
            return {"image": image + 1}

    with pytest.raises(d2trace.TraceError, match="'image' is taken"):
        saved(Clashing(), torch.zeros(3), [0], "onnx", tmp_path)


def test_the_first_releases_pass_names_can_still_be_skipped():
    names = "late_decode fold_batch_norm own_class_masks channels_last early_nms_stop winograd"
    assert {*names.split(), "row_pooling", "fused_layers"} <= set(optional_passes())
