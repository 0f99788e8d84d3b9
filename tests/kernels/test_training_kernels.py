import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import roi_align

from d2trace.kernels import winograd
from d2trace.kernels.anchor_head import AnchorHead
from d2trace.kernels.convolution import Layer, convolve
from d2trace.kernels.roi_align import Bins, PoolLevels


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_gradients(found, expected, inputs, direction, **options):
    assert expected.any()
    torch.testing.assert_close(found, expected, check_stride=False)
    both = [torch.autograd.grad(y, inputs, direction, **options) for y in (found, expected)]
    torch.testing.assert_close(*both, check_stride=False)
    return both


@pytest.mark.parametrize("size", [(1, 1), (5, 9), (40, 37)])
@pytest.mark.parametrize("share", [0, 0.05, 1])
@pytest.mark.parametrize(
    "kernel, stride, gap, groups", [(3, 1, 1, 1), (1, 1, 1, 1), (3, 1, 2, 1), (3, 2, 1, 2)]
)
@pytest.mark.parametrize("summed", [None, "whole", "broadcast"])
def test_a_convolution_and_its_gradients(
    size, share, kernel, stride, gap, groups, summed, monkeypatch
):
    monkeypatch.setattr(winograd, "LEAST_CHANNELS", 1)
    monkeypatch.setattr(winograd, "_LEAST_TILES", 0)
    torch.manual_seed(0)
    x, weight, bias = random(2, 4, *size), random(6, 4 // groups, kernel, kernel), random(6)
    scale, settings = (
        random(6).detach(),
        ((stride,) * 2, (gap * (kernel // 2),) * 2, (gap,) * 2, groups),
    )
    plain = F.conv2d(x, weight, None, *settings) * scale[:, None, None] + bias[:, None, None]
    plus = {None: None, "whole": random(*plain.shape), "broadcast": random(6, 1, 1)}[summed]
    found = convolve(x, weight, scale, bias, plus, Layer(*settings, True, stride == 1))
    direction = torch.randn_like(plain) * (torch.rand_like(plain[:, :1]) < share)
    inputs = [x, weight, bias, *[plus] * bool(summed)]
    assert_same_gradients(found, (plain + (plus if summed else 0)).relu(), inputs, direction)


def test_a_gradient_can_be_differentiated_again():
    torch.manual_seed(0)
    x, weight = random(1, 2, 4, 4), random(2, 2, 3, 3)
    layer = Layer((1, 1), (1, 1), (1, 1), 1, True, True)
    scale = random(2).detach()
    assert torch.autograd.gradgradcheck(
        lambda *a: convolve(*a, scale, None, None, layer), (x, weight)
    )


@pytest.mark.parametrize("share", [0, 0.05, 1])
@pytest.mark.parametrize("again", [False, True])
def test_an_anchor_head_and_its_gradients(share, again):
    torch.manual_seed(0)
    shapes = (2, 4, 9, 11), (5, 4, 3, 3), (5,), (2, 5, 1, 1), (2,), (3, 5, 1, 1), (3,)
    x, *tensors = inputs = [random(*shape) for shape in shapes]
    hidden = F.conv2d(x, *tensors[:2], padding=1).relu()
    expected = torch.cat([F.conv2d(hidden, *tensors[2:4]), F.conv2d(hidden, *tensors[4:])], 1)
    found = torch.cat(AnchorHead.apply(Layer((1, 1), (1, 1), (1, 1), 1, True, False), *inputs), 1)
    direction = torch.randn_like(expected) * (torch.rand_like(expected) < share / 2)
    both = assert_same_gradients(found, expected, inputs, direction, create_graph=again)
    if again:
        torch.testing.assert_close(
            *(torch.autograd.grad(one[0].square().sum(), tensors[0]) for one in both)
        )


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_pooling_and_its_gradients(samples, aligned):
    torch.manual_seed(0)
    maps, scales = (
        [random(2, 3, 20, 24), random(2, 3, 10, 12), random(2, 3, 5, 6)],
        [0.5, 0.25, 0.125],
    )
    corners = torch.rand(90, 2, dtype=torch.float64) * 70 - 15  # Some are outside, some empty.
    sides = (torch.rand(90, 2, dtype=torch.float64) * 50 - 5).clamp(min=0)
    rois = torch.cat([torch.arange(90)[:, None] % 2, corners, corners + sides], 1)
    places = [torch.arange(1, 90, 2), torch.arange(0, 90, 2), torch.arange(0)]
    expected = maps[0].new_zeros(90, 3, 4, 3)
    for x, rows, scale in zip(maps, places, scales):
        expected[rows] = roi_align(x, rois[rows], (4, 3), scale, samples, aligned)
    found = PoolLevels.apply(rois, places, [Bins(s, 4, 3, samples, aligned) for s in scales], *maps)
    assert_same_gradients(found, expected, maps, torch.randn_like(expected))
