import copy

import pytest
import torch
from detectron2.layers import ASPP, DeformConv, ModulatedDeformConv, get_norm
from detectron2.modeling.meta_arch import retinanet
from detectron2.structures import Boxes, Instances
from torch import nn
from torch.nn import functional as F

from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.repairs import make_runnable


def test_a_group_norm_retinanet_builds():
    overrides = """
        MODEL.META_ARCHITECTURE RetinaNet MODEL.RETINANET.NORM GN MODEL.RETINANET.NUM_CLASSES 2
        MODEL.RETINANET.IN_FEATURES ['p2'] MODEL.ANCHOR_GENERATOR.SIZES [[32]]
    """
    model = build_model("demo", overrides=overrides.split(), random_weights=True)
    assert isinstance(model.head.cls_subnet[1], nn.GroupNorm)
    assert retinanet.get_norm is get_norm


@pytest.mark.parametrize("kind", [DeformConv, ModulatedDeformConv])
def test_deformable_convolution_runs_on_a_cpu_after_deepcopy(kind):
    torch.manual_seed(0)
    layer = kind(4, 6, 3, padding=1, groups=2, deformable_groups=2, activation=F.relu)
    assert "torchvision" in make_runnable(layer)[0]
    x, offset = torch.randn(1, 4, 7, 9), torch.zeros(1, 36, 7, 9)
    offset[:, 1::2] = 1  # every tap reads one pixel to the right
    mask = [torch.full((1, 18, 7, 9), 0.5)] if kind is ModulatedDeformConv else []
    shifted = F.conv2d(F.pad(x, (0, 2, 1, 1)), layer.weight, groups=2) * (0.5 if mask else 1)
    torch.testing.assert_close(copy.deepcopy(layer)(x, offset, *mask), shifted.relu())


def test_pyramid_pooling_is_stock_where_stock_runs_and_takes_other_sizes():
    torch.manual_seed(0)
    stock = ASPP(4, 4, [1, 2, 3], norm="", activation=F.relu, pool_kernel_size=(4, 6)).eval()
    ours = copy.deepcopy(stock)
    assert "ASPP" in make_runnable(ours)[0]
    for size in [(4, 6), (8, 18)]:
        x = torch.randn(1, 4, *size)
        torch.testing.assert_close(ours(x), stock(x))
    x = torch.randn(1, 4, 3, 7)
    torch.testing.assert_close(ours.convs[-1][0](x), F.avg_pool2d(x, (3, 6), stride=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "COCO-Detection/fcos_R_50_FPN_1x.py",
        "COCO-Detection/fast_rcnn_R_50_FPN_1x.yaml",
        "Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5.yaml",
        "new_baselines/mask_rcnn_R_50_FPN_50ep_LSJ.py",
    ],
)
def test_odd_zoo_models_run_on_a_cpu(name):
    assert name in zoo.detection_configs()
    model = copy.deepcopy(build_model(name, random_weights=True))
    proposals = Instances((64, 96), proposal_boxes=Boxes(torch.tensor([[2.0, 2, 40, 40]])))
    image = torch.rand(3, 64, 96, generator=torch.Generator().manual_seed(0)) * 255
    with torch.no_grad():
        found = model([{"image": image, "proposals": proposals}])[0]["instances"]
    assert found.image_size == (64, 96)
    assert found.pred_boxes.tensor.isfinite().all()
