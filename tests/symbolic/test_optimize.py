import copy

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall, instantiate
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling.backbone.resnet import BasicBlock, ResNet
from detectron2.modeling.proposal_generator import proposal_utils
from detectron2.utils.events import EventStorage
from torch import nn

import d2trace
from d2trace.kernels import anchor_head, convolution, winograd
from d2trace.symbolic.faster import steps

pytestmark = pytest.mark.skipif(torch.__version__ < "2.5", reason="needs torch 2.5")
MASK_RCNN = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
MODELS = [
    MASK_RCNN,
    "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
    "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml",
    "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml",
    "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
    "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
]


def step(model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    with EventStorage():
        losses = model.train()(batch)
    sum(losses.values()).backward()
    return losses, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_step(model, batch, caplog):
    """In float64, where rounding decides neither which proposals are sampled nor a ReLU."""
    eager, steps_before = copy.deepcopy(model.double()), list(model.state_dict())
    d2trace.swap_parts(model, optimize=True)
    for _ in range(2):
        found, expected = step(model, batch), step(eager, batch)
        assert sum(bool(one.any()) for one in expected[1].values()) > 20
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-9, check_stride=False)
    assert list(model.state_dict()) == steps_before and "usual speed" not in caplog.text
    assert all(
        p.is_contiguous() and p.grad.is_contiguous() for p in model.parameters() if p.requires_grad
    )


@pytest.fixture(autouse=True)
def nms_of_float64(monkeypatch):
    stock = proposal_utils.batched_nms
    monkeypatch.setattr(
        proposal_utils, "batched_nms", lambda b, s, *more: stock(b, s.float(), *more)
    )


@pytest.fixture
def used(monkeypatch):
    """The savings that ran, with Winograd's method allowed for layers of any size."""
    names = set()
    monkeypatch.setattr(winograd, "LEAST_CHANNELS", 1)
    monkeypatch.setattr(winograd, "_LEAST_TILES", 1)
    for home, name in (
        (winograd, "backward"),
        (convolution, "_backward_at"),
        (anchor_head, "_at_rows"),
        (steps, "rows_of"),
    ):
        function = getattr(home, name)
        monkeypatch.setattr(home, name, lambda *a, f=function: names.add(f.__name__) or f(*a))
    return names


@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients_are_the_originals(name, tiny, used, caplog):
    model = tiny.model(name, **{"MODEL.RPN.BATCH_SIZE_PER_IMAGE": 4})
    assert_same_step(model, tiny.batch(), caplog)
    assert {"backward", "_backward_at" if "retinanet" in name else "_at_rows"} <= used
    assert ("rows_of" in used) == hasattr(getattr(model, "roi_heads", None), "mask_head")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", MODELS)
def test_on_cuda_they_are_the_originals_too(name, tiny, used, caplog):
    model = tiny.model(name, **{"MODEL.RPN.BATCH_SIZE_PER_IMAGE": 4})
    assert_same_step(model.cuda(), tiny.batch(), caplog)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_on_cuda_the_proof_holds_with_tf32_and_autocast(dtype, tiny, caplog):
    eager = copy.deepcopy(model := tiny.model().cuda())
    d2trace.swap_parts(model, optimize=True)
    batch = tiny.batch()
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        (found, gradients), (expected, _) = step(model, batch), step(eager, batch)
    torch.testing.assert_close(found["loss_rpn_cls"], expected["loss_rpn_cls"], rtol=0.02, atol=0)
    assert all(one.isfinite().all() for one in gradients.values())
    assert "usual speed" not in caplog.text


def test_a_lazy_config_with_batch_norms(tiny, caplog):
    config = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
    body = config.backbone.bottom_up
    body.stem.norm = config.backbone.norm = "BN"
    body.stem.out_channels = 8
    same = {"block_class": BasicBlock, "norm": "BN", "num_blocks": 2}
    stage = LazyCall(ResNet.make_stage)
    body.stages = [
        stage(in_channels=n, out_channels=n + 4, stride_per_block=[1 + (n > 8), 1], **same)
        for n in (8, 12, 16, 20)
    ]
    config.backbone.out_channels = config.proposal_generator.head.in_channels = 8
    heads = config.roi_heads
    heads.box_head.input_shape = LazyCall(ShapeSpec)(channels=8, height=7, width=7)
    heads.mask_head.input_shape = LazyCall(ShapeSpec)(channels=8, height=14, width=14)
    heads.mask_head.conv_dims, heads.batch_size_per_image = [8, 8], 16
    assert_same_step(instantiate(config), tiny.batch(), caplog)


def test_a_batch_with_no_objects_gives_every_parameter_a_gradient(tiny, caplog):
    batch = [{**one, "instances": one["instances"][:0]} for one in tiny.batch()]
    assert_same_step(model := tiny.model(), batch, caplog)
    step(model, tiny.batch())  # The mask head is proven now.
    assert all(one is not None for one in step(model, batch)[1].values())


class Branching(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view_as(x) * (2 if x.sum() > 0 else 3)


def test_what_is_not_recognised_is_passed_over(tiny, caplog):
    model = tiny.model()
    model.backbone.bottom_up.res3.append(Branching())
    model.backbone.bottom_up.res4.append(nn.Dropout(0.3))
    model.roi_heads.box_head = nn.Sequential(model.roi_heads.box_head)
    model.roi_heads.box_head.__class__ = type("Head", (nn.Sequential,), {
        "forward": lambda self, x: self[0](x if x.sum() > 0 else -x)
    })  # fmt: skip
    with pytest.raises(d2trace.TraceError):
        d2trace.swap_parts(model)
    assert_same_step(model, tiny.batch(), caplog)
    assert "roi_heads.box_head is left as it is" in caplog.text
    assert isinstance(model.backbone, torch.fx.GraphModule)


def test_evaluation_is_bit_for_bit(tiny):
    eager, x = tiny.model().eval(), torch.randn(1, 3, 64, 64)
    d2trace.swap_parts(model := copy.deepcopy(eager), optimize=True)
    torch.testing.assert_close(model.backbone(x), eager.backbone(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name, spoil, named",
    [
        ("forward", lambda result: result * 1.001, "result"),
        ("backward", lambda pair: (pair[0], pair[1].flip(2)), "the gradient of .*weight"),
        ("backward", lambda pair: (pair[0] * 0.9, pair[1]), "the gradient of"),
    ],
)
def test_the_first_batch_finds_a_fault(name, spoil, named, tiny, used, monkeypatch):
    right = getattr(winograd, name)
    monkeypatch.setattr(winograd, name, lambda *args: spoil(right(*args)))
    d2trace.swap_parts(model := tiny.model(), ["backbone"], optimize=True)
    for _ in range(2):  # Catching the error does not make it go away.
        with pytest.raises(d2trace.VerificationError, match=f"optimized backbone .*{named}"):
            step(model, tiny.batch())


def test_the_proof_leaves_no_trace(tiny):
    eager = tiny.model(**{"MODEL.FPN.NORM": "BN"}).train()
    eager.backbone.bottom_up.res4.append(nn.Dropout(0.3))
    d2trace.swap_parts(model := copy.deepcopy(eager), optimize=True)
    x, states = torch.randn(2, 3, 64, 64), []
    for one in (model, eager):
        torch.manual_seed(0)
        one.backbone(x)
        states.append((one.state_dict(), torch.rand(3), [p.grad for p in one.parameters()]))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)


def test_settings_that_keep_changing_end_the_rewriting(caplog):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.factor = Conv2d(2, 2, 1), 1

        def forward(self, x):
            return self.conv(x) * self.factor

    model, x = nn.ModuleDict({"head": Scaled()}), torch.randn(1, 2, 3, 3)
    d2trace.swap_parts(model, optimize=True)
    for model.head.factor in range(1, 10):
        torch.testing.assert_close(model.head(x), model.head.conv(x) * model.head.factor)
    assert caplog.text.count("keep changing") == 1
