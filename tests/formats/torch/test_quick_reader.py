"""d2trace's reader of `.pt2` files gives what torch's own gives."""

import pytest
import torch
import torchvision  # noqa: F401 (registers NMS and ROI operators)
from torch import nn

from d2trace.formats.torch.input_check import InputCheck
from d2trace.formats.torch.quick_reader import read_quickly
from d2trace.models.scenes import drawn_scene
from tests.formats.passes.graphs import saved
from tests.paths import DATA


class Assorted(nn.Module):
    """Each kind of argument and of result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("turned", torch.arange(12.0).view(4, 3)[1:].T)
        self.register_buffer("none", torch.zeros(0, 3))

    def forward(self, image):
        best, place = image.max(1)
        first, rest = image.split([1, 2], 1)
        (whole,) = image.split([3], 1)
        turned = torch.cat([image @ self.turned, self.none]).masked_fill(image > 1, -torch.inf)
        return {
            "best": best.to(torch.float16) * image.shape[0] + torch.arange(image.shape[0]),
            "picked": rest[:, place[:2] % 2].div(0.3, rounding_mode="floor") + first,
            "turned": turned.contiguous(),
            "branch": torch.cond(whole.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (whole,)),
        }


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assorted")
    saved(Assorted(), torch.ones(5, 3), [0], "graphmodule", folder)
    return read_quickly(folder / "model.pt2")


@pytest.mark.parametrize("shift", [-1, 1])
def test_every_kind_of_value_is_read(assorted, shift):
    x = torch.randn(7, 3, generator=torch.Generator().manual_seed(0)) + shift
    torch.testing.assert_close(assorted(x), Assorted()(x), rtol=0, atol=0)


def test_a_released_file_needs_no_other_reader():
    module = read_quickly(DATA / "v1/graphmodule/model.pt2")
    assert {"boxes", "scores"} <= set(module(torch.tensor(drawn_scene(96, 128))))


def test_other_shapes_are_refused(assorted):
    with pytest.raises(RuntimeError, match="axis 1 of image has length 4; the graph takes 3"):
        assorted(torch.ones(5, 4))
    with pytest.raises(RuntimeError, match="3 axes"):
        assorted(torch.ones(5, 3, 1))


def test_a_free_size_is_held_to_its_range_and_to_its_other_places():
    size, ranges = "Symbol('s0', integer=True)", {"s0": {"min_val": 4, "max_val": 9}}
    check = InputCheck({"a": [size], "b": [size]}, ranges)
    check(None, (torch.ones(9), torch.ones(9)))
    for lengths, wanted in [((3, 3), "4 to 9"), ((10, 10), "4 to 9"), ((5, 6), "takes 5")]:
        with pytest.raises(RuntimeError, match=wanted):
            check(None, [torch.ones(length) for length in lengths])
    with pytest.raises(LookupError):
        InputCheck({"a": [f"Mul(Integer(2), {size})"]}, ranges)
