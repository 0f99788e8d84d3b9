import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.formats.passes.graphs import saved_and_loaded


class Pyramid(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.coarse, self.lateral, self.mode = nn.Conv2d(4, 8, 2, 2), nn.Conv2d(4, 8, 1), mode

    def forward(self, image):
        fine = F.interpolate(image, scale_factor=2.0).sin()
        larger = F.interpolate(self.coarse(fine), scale_factor=2.0, mode=self.mode)
        return {"y": self.lateral(fine) + larger}


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_pyramid_keeps_its_values(mode, tmp_path):
    torch.manual_seed(0)
    module = Pyramid(mode)
    run, used = saved_and_loaded(module, torch.zeros(1, 4, 6, 9), [2, 3], "openvino", tmp_path)
    assert ("sized_upsampling" in used) == (mode == "nearest")
    for x in (torch.randn(1, 4, 1, 1), torch.randn(1, 4, 41, 23)):
        torch.testing.assert_close(run(x), module(x)["y"], atol=1e-5, rtol=0)
