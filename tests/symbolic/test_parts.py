"""Every kind of part, against eager: outputs and gradients, in both modes, at two sizes."""

import copy
import pickle

import pytest
import torch
from detectron2 import modeling
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone import regnet, resnet
from detectron2.modeling.meta_arch.fcos import FCOSHead
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import KRCNNConvDeconvUpsampleHead
from detectron2.structures import Boxes, Instances, RotatedBoxes
from detectron2.utils.events import EventStorage
from torch import nn

import d2trace

PANOPTIC = "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml"
RETINANET = "COCO-Detection/retinanet_R_50_FPN_1x.yaml"
KEYPOINT = "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml"
C4 = "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml"
SIZES = [(2, 64, 96), (3, 128, 32)]


def image(tiny, n, h, w):
    return [torch.randn(n, 3, h, w)]


def maps(tiny, n, h, w, levels=5):
    return [[torch.randn(n, 8, -(-h // (4 << i)), -(-w // (4 << i))) for i in range(levels)]]


def maps_and_boxes(tiny, n, h, w, levels=4):
    boxes = [tiny.instances(h, w, 3 * i).gt_boxes for i in range(n)]
    boxes[-1].tensor[:3] *= torch.tensor([[3.0], [7.0], [15.0]])  # To reach the coarser levels.
    return [*maps(tiny, n, h, w, levels), boxes]


def maps_and_rotated_boxes(tiny, n, h, w):
    return [*maps(tiny, n, h, w, 2), [RotatedBoxes(torch.rand(3, 5) * 30 + 5) for _ in range(n)]]


def rois(*shape):
    return lambda tiny, n, h, w: [torch.randn(n, *shape)]


def rois_and_instances(tiny, n, h, w):
    instances = [tiny.instances(h, w, 2) for _ in range(n)]
    for one in instances:
        one.proposal_boxes = one.pred_boxes = one.gt_boxes
        one.pred_classes = one.gt_classes
    return [torch.randn(2 * n, 8, 14, 14), instances]


def named_maps_and_labels(tiny, n, h, w):
    features = dict(zip(["p2", "p3", "p4", "p5"], maps(tiny, n, h, w)[0]))
    return [features, torch.randint(3, (n, h, w))]


def part(path, *config, **settings):
    return lambda tiny: tiny.model(*config, **settings).get_submodule(path)


def reg_net(tiny):
    shape = {"depth": 4, "w_a": 8, "w_0": 8, "w_m": 2, "group_width": 4, "se_ratio": 0.25}
    return regnet.RegNet(
        stem_class=regnet.SimpleStem, stem_width=8, block_class=regnet.ResBottleneckBlock, **shape
    )


def basic_resnet(tiny):
    stage = resnet.ResNet.make_stage(resnet.BasicBlock, 2, in_channels=8, out_channels=4, norm="BN")
    return resnet.ResNet(resnet.BasicStem(3, 8), [stage], 5, ["stem", "res2", "linear"])


def fcos_head(tiny):
    return FCOSHead(input_shape=[ShapeSpec(channels=8)] * 5, num_classes=2, conv_dims=[8])


def pooler(kind, levels):
    return lambda tiny: ROIPooler(3, [1 / (4 << i) for i in range(levels)], 0, kind)


# name -> how to build it, its inputs, and the registry entry that it stands for
PARTS = {
    "resnet": (part("backbone", C4), image, "build_resnet_backbone"),
    "resnet_basic": (basic_resnet, image, None),
    "resnext": (part("backbone", C4, **{"MODEL.RESNETS.NUM_GROUPS": 2}), image, None),
    "regnet": (reg_net, image, None),
    "fpn": (part("backbone"), image, "build_resnet_fpn_backbone"),
    "fpn_bn_avg": (
        part("backbone", **{"MODEL.FPN.NORM": "BN", "MODEL.FPN.FUSE_TYPE": "avg"}),
        image,
        None,
    ),
    "fpn_p6p7": (part("backbone", RETINANET), image, "build_retinanet_resnet_fpn_backbone"),
    "rpn_head": (part("proposal_generator.rpn_head"), maps, "StandardRPNHead"),
    "retinanet_head": (part("head", RETINANET), maps, None),
    "fcos_head": (fcos_head, maps, None),
    "pooler": (part("roi_heads.box_pooler"), maps_and_boxes, None),
    "pooler_one_level": (pooler("ROIAlign", 1), lambda *a: maps_and_boxes(*a, levels=1), None),
    "pooler_max": (pooler("ROIPool", 4), maps_and_boxes, None),
    "pooler_rotated": (pooler("ROIAlignRotated", 2), maps_and_rotated_boxes, None),
    "box_head": (part("roi_heads.box_head"), rois(8, 7, 7), "FastRCNNConvFCHead"),
    "box_predictor": (part("roi_heads.box_predictor"), rois(16), None),
    "box_predictor_4d": (part("roi_heads.box_predictor"), rois(4, 2, 2), None),
    "mask_head": (part("roi_heads.mask_head"), rois_and_instances, "MaskRCNNConvUpsampleHead"),
    "keypoint_head": (
        part("roi_heads.keypoint_head", KEYPOINT),
        rois_and_instances,
        "KRCNNConvDeconvUpsampleHead",
    ),
    "sem_seg_head": (part("sem_seg_head", PANOPTIC), named_maps_and_labels, "SemSegFPNHead"),
}


def tensors(value):
    if isinstance(value, Instances):
        value = value.get_fields()
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def outputs_and_gradients(module, inputs):
    inputs = copy.deepcopy(inputs)
    sources = [x.requires_grad_() for x in tensors(inputs[0])]
    sources += [p for p in module.parameters() if p.requires_grad]
    with EventStorage():
        outputs = tensors(module(*inputs))
    if hasattr(module, "score_lowres") and not module.training:
        return outputs  # detectron2 detaches predicted keypoints.
    loss = sum(x.sin().sum() for x in outputs if x.requires_grad)
    gradients = torch.autograd.grad(loss, sources, allow_unused=True)
    assert any(g is not None and g.abs().sum() > 0 for g in gradients)
    return [*outputs, *gradients, *module.buffers()]


@pytest.mark.parametrize("name", PARTS)
def test_part_equals_eager(name, tiny):
    build, make_inputs, _ = PARTS[name]
    torch.manual_seed(0)
    module = tiny.unsettle(build(tiny))
    eager = copy.deepcopy(module)
    traced = d2trace.symbolic_trace(module)

    assert isinstance(traced, torch.fx.GraphModule)
    assert list(traced.state_dict()) == list(eager.state_dict())
    assert list(map(id, traced.parameters())) == list(map(id, module.parameters()))
    called = [traced.get_submodule(n.target) for n in traced.graph.nodes if n.op == "call_module"]
    assert called
    assert name.startswith("pooler") or all(type(m).__module__.startswith("torch.") for m in called)
    weighted = [m for m in traced.modules() if isinstance(m, (nn.Conv2d, nn.Linear))]
    assert set(weighted) <= set(called)

    for size in SIZES:
        for training in (True, False):
            inputs = make_inputs(tiny, *size)
            expected = outputs_and_gradients(eager.train(training), inputs)
            found = outputs_and_gradients(traced.train(training), inputs)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
        traced = pickle.loads(pickle.dumps(copy.deepcopy(traced)))  # Serves the second size.


def test_no_registered_part_is_missed():
    registries = [
        modeling.BACKBONE_REGISTRY,
        modeling.RPN_HEAD_REGISTRY,
        modeling.ROI_BOX_HEAD_REGISTRY,
        modeling.ROI_MASK_HEAD_REGISTRY,
        modeling.ROI_KEYPOINT_HEAD_REGISTRY,
        modeling.SEM_SEG_HEADS_REGISTRY,
    ]
    stock = {
        name
        for registry in registries
        for name, entry in registry
        if entry.__module__.startswith("detectron2.modeling.")
    }
    assert stock == {entry for _, _, entry in PARTS.values()} - {None}


@pytest.mark.parametrize("images", [0, 2])
def test_pooler_without_boxes(images, tiny):
    eager = pooler("ROIAlignV2", 4)(tiny)
    inputs = *maps(tiny, images, 64, 64, 4), [Boxes(torch.zeros(0, 4))] * images
    assert d2trace.symbolic_trace(eager)(*inputs).shape == eager(*inputs).shape == (0, 8, 3, 3)


def test_another_number_of_levels_is_refused_with_the_way_out(tiny):
    head = tiny.model().proposal_generator.rpn_head
    inputs = maps(tiny, 1, 64, 64, levels=6)
    with pytest.raises(d2trace.InputError, match=r"\[torch.fx.PH\] \* 6"):
        d2trace.symbolic_trace(head)(*inputs)
    traced = d2trace.symbolic_trace(head, {"features": [torch.fx.PH] * 6})
    torch.testing.assert_close(traced(features=inputs[0]), head(*inputs))


class Refiner(nn.Module):
    """A user's head that reads, changes and builds detectron2's structures."""

    def forward(self, shift, instances):
        old = instances.gt_boxes
        instances.gt_boxes = Boxes(old.tensor + shift)
        made = Instances(instances.image_size, pred_boxes=Boxes(old.tensor * 2))
        made.areas = made.pred_boxes.area()
        return made


def test_structures_in_a_users_head(tiny):
    given = tiny.instances(40, 50, 3)
    before = given.gt_boxes.clone()
    made = d2trace.symbolic_trace(Refiner())(torch.ones(4), given)
    assert made.image_size == (40, 50)
    torch.testing.assert_close(made.pred_boxes.tensor, before.tensor * 2)
    torch.testing.assert_close(made.areas, before.area() * 4)
    torch.testing.assert_close(given.gt_boxes.tensor, before.tensor + 1)


class Pose(nn.Module):
    def __init__(self):
        super().__init__()
        shape = ShapeSpec(channels=2, height=7, width=7)
        self.head = KRCNNConvDeconvUpsampleHead(shape, num_keypoints=3, conv_dims=[2])

    def forward(self, crops, corners):
        people = Instances((64, 64), pred_boxes=Boxes(corners))
        (people,) = self.head(crops, [people])  # Only in evaluation is the result a list.
        people.best = people.pred_keypoints[:, :, 2].amax(1)
        people.remove("pred_keypoint_heatmaps")
        return people[people.best > 0]


def test_instances_built_in_forward_are_one_object_in_the_graph():
    pose, inputs = Pose().eval(), (torch.randn(2, 2, 7, 7), torch.tensor([[4.0, 6, 30, 50]] * 2))
    traced = d2trace.symbolic_trace(pose)
    found, expected = traced(*inputs), pose(*inputs)
    assert len(found) == 2 and found.get_fields().keys() == expected.get_fields().keys()
    assert torch.equal(found.best, expected.best)
    with pytest.raises(d2trace.TraceError, match="in training mode"):
        traced.train()(*inputs)


def test_a_whole_detector_is_pointed_to_trace(tiny):
    with pytest.raises(d2trace.TraceError, match=r"d2trace\.trace\(model\)"):
        d2trace.symbolic_trace(tiny.model())
