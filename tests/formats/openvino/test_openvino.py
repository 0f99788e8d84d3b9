"""An OpenVINO file under that runtime's own defaults, and in a forked process."""

import subprocess
import sys

import numpy as np
import openvino
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.formats.passes.graphs import saved
from tests.paths import ROOT


class Layers(nn.Module):
    """Layers that OpenVINO replaces as it compiles."""

    def __init__(self):
        super().__init__()
        self.first, self.wide = nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3, padding=1)
        self.norm, self.up = nn.GroupNorm(4, 128), nn.ConvTranspose2d(128, 16, 2, 2)
        self.each, self.line = nn.Conv2d(16, 16, 3, groups=16), nn.Conv1d(16, 16, 1)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        self.last, self.scale = nn.Linear(16, 4), nn.Parameter(torch.rand(16, 1, 1))

    def forward(self, image):
        x = self.first(F.pad((image - 0.3) / 1.7, (1, 2, 1, 2)))
        x = self.norm(self.wide(F.max_pool2d(x.relu(), 3, 1, 1)))
        x = self.each(F.interpolate(self.up(x), scale_factor=2.0)) * self.scale
        x = F.interpolate(F.avg_pool2d(x, 3, 1, 1), size=(5, 6), mode="bilinear")
        x = self.block(self.line(x.flatten(2)).transpose(1, 2))[0]
        sides = (lambda x: ((x / 3) @ x.permute(1, 0),), lambda x: ((x / 7) @ x.permute(1, 0),))
        (pairs,) = torch.ops.higher_order.cond(image.sum() > 0, *sides, (x,))
        return {"y": self.last(x), "pairs": pairs}


@pytest.mark.parametrize("axes", [[2, 3], []], ids=["free", "static"])
def test_the_file_computes_in_fp32_where_the_default_is_bf16(axes, tmp_path):
    torch.manual_seed(0)
    module, image = Layers().eval(), torch.rand(1, 3, 14, 18)
    load, used = saved(module, image, axes, "openvino", tmp_path)
    assert "pin_precision" in used
    stock = openvino.compile_model(tmp_path / "model.xml", "CPU", {"INFERENCE_NUM_THREADS": 1})
    for given in (image, -image):
        with torch.no_grad():
            expected = module(given)
        results = stock(given.numpy())
        torch.testing.assert_close(load()(given), expected, atol=1e-4, rtol=1e-4)
        for name, values in expected.items():
            np.testing.assert_allclose(results[name], values, atol=1e-4, rtol=1e-4)


class BoxHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(64, 32), nn.Linear(32, 24), nn.Linear(24, 4)

    def forward(self, image):
        return {"y": self.last(self.second(self.first(image.flatten(1)).relu()).relu())}


def test_int8_takes_the_linear_layers_of_a_head_but_for_the_last(tmp_path):
    torch.manual_seed(0)
    module, rows = BoxHead().eval(), torch.rand(50, 4, 4, 4)
    options = {"calibration": lambda: iter([{"image": rows.numpy()}]), "calibrate": "."}
    load, _ = saved(module, rows, [0], "openvino", tmp_path, precision="int8", **options)
    weights = {
        tuple(node.shape): node.get_element_type().get_type_name()
        for node in openvino.Core().read_model(tmp_path / "model.xml").get_ops()
        if node.get_type_name() == "Constant"
    }
    assert [weights[shape] for shape in ((32, 64), (24, 32), (4, 24))] == ["i8", "i8", "f32"]
    wanted = module(rows[:9])["y"]
    assert 0 < (load()(rows[:9])["y"] - wanted).norm() < 0.1 * wanted.norm()


FORKED = """
import os, signal, sys, d2trace
used, unused = (d2trace.load("tests/data/v1/openvino", threads=2) for _ in range(2))
wanted = used("d2trace/demo/shapes.png").boxes.tolist()
if not (child := os.fork()):
    signal.alarm(100)  # ends a child that hangs
    del unused
assert wanted and used("d2trace/demo/shapes.png").boxes.tolist() == wanted
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_forked_child_gets_the_same_result_and_ends():
    subprocess.run([sys.executable, "-c", FORKED], cwd=ROOT, check=True)
