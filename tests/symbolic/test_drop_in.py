import copy
import pickle

import pytest
import torch
from detectron2.utils.events import EventStorage
from torch import nn

import d2trace

MODELS = {
    "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml": 8,
    "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml": 7,
    "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml": 6,
    "COCO-Detection/retinanet_R_50_FPN_1x.yaml": 2,
    "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml": 11,
}


def losses(model, batch):
    torch.manual_seed(1)
    with EventStorage():
        return model.train()(batch)


def detections(model, batch):
    with torch.no_grad():
        found = model.eval()(batch)[0]["instances"]
    assert len(found) > 0
    return {name: getattr(value, "tensor", value) for name, value in found.get_fields().items()}


@pytest.mark.parametrize("name", MODELS)
def test_swapped_model_equals_eager_and_is_restored(name, tiny):
    eager = tiny.model(name, **{"MODEL.RETINANET.SCORE_THRESH_TEST": 0.0})
    model, batch = copy.deepcopy(eager), tiny.batch()
    originals = list(model.modules())
    paths = d2trace.swap_parts(model)
    assert len(paths) == MODELS[name]
    assert all(isinstance(model.get_submodule(path), torch.fx.GraphModule) for path in paths)
    assert list(model.state_dict()) == list(eager.state_dict())
    torch.testing.assert_close(losses(model, batch), losses(eager, batch), rtol=0, atol=0)
    torch.testing.assert_close(detections(model, batch), detections(eager, batch), rtol=0, atol=0)
    assert d2trace.restore_parts(model) == paths
    assert list(model.modules()) == originals
    assert not any(module.training for module in originals)
    assert d2trace.restore_parts(model) == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent_and_can_be_restored(duplicate, tiny):
    model = tiny.model()
    d2trace.swap_parts(model)
    twin = duplicate(model).double()
    twin.load_state_dict({key: value + 1 for key, value in model.state_dict().items()})
    d2trace.restore_parts(twin)
    assert type(twin.backbone).__name__ == "FPN" and not hasattr(twin.backbone, "graph")
    expected = {key: (value + 1).double() for key, value in model.state_dict().items()}
    torch.testing.assert_close(dict(twin.state_dict()), expected, rtol=0, atol=0)


def test_backbone_keeps_its_interface_and_frozen_norms(tiny):
    backbone = tiny.model().backbone
    traced = d2trace.symbolic_trace(backbone).train()
    assert traced.output_shape() == backbone.output_shape()
    assert traced.size_divisibility == 32
    assert getattr(traced, "padding_constraints", 0) == getattr(backbone, "padding_constraints", 0)
    norms = [m for m in traced.modules() if type(m) is nn.BatchNorm2d]
    assert len(norms) == 52 and not any(norm.training for norm in norms)


def test_settings_reach_the_original_unless_they_are_in_the_graph(tiny):
    model = tiny.model()
    for path in ("roi_heads.box_predictor", "roi_heads.mask_head"):
        d2trace.replace_part(model, path, d2trace.symbolic_trace(model.get_submodule(path)))
    model.roi_heads.box_predictor.test_topk_per_image = 1
    assert len(detections(model, tiny.batch())["scores"]) == 1
    with pytest.raises(d2trace.InputError, match="vis_period"):
        model.roi_heads.mask_head.vis_period = 5


@pytest.mark.parametrize(
    "paths, message",
    [
        (["backbone", "roi_heads.mask"], "roi_heads.mask_head"),
        (["backbone", "backbone.top_block"], "inside another"),
        (["backbone", "roi_heads"], "cannot trace StandardROIHeads"),
    ],
)
def test_a_failed_swap_changes_nothing(paths, message, tiny):
    model = tiny.model()
    before = list(model.modules())
    with pytest.raises(d2trace.D2TraceError, match=message):
        d2trace.swap_parts(model, paths)
    assert list(model.modules()) == before
    assert not any(isinstance(module, torch.fx.GraphModule) for module in before)


def test_restoring_never_drops_a_replaced_layer(tiny):
    model = tiny.model()
    model.roi_heads.box_head = d2trace.symbolic_trace(model.roi_heads.box_head)
    model.roi_heads.box_head.fc2 = nn.Linear(16, 16)
    with pytest.raises(d2trace.InputError, match="were replaced"):
        d2trace.restore_parts(model)


def test_features_by_module_path_and_node_name(tiny):
    backbone, x, expected = tiny.model().backbone, torch.randn(1, 3, 64, 32), {}
    paths = ["bottom_up.stem.conv1", "bottom_up.res2.0.conv3.norm", "bottom_up.res3", "fpn_output2"]
    extractor = d2trace.feature_extractor(backbone, [*paths, "max_pool2d"])
    found = extractor(x)
    for name, path in {**dict(zip(paths, paths)), "max_pool2d": "bottom_up.stem"}.items():
        backbone.get_submodule(path).register_forward_hook(
            lambda _, __, out, name=name: expected.update({name: out.clone()})
        )
    backbone(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found["bottom_up.stem.conv1"].min() < 0  # Taken before the in-place ReLU.


def test_features_of_a_layer_that_runs_several_times(tiny):
    head = tiny.model().proposal_generator.rpn_head
    maps = [torch.randn(1, 8, 4, 4) for _ in range(5)]
    found = d2trace.feature_extractor(head, ["conv", "conv@3"])(maps)
    torch.testing.assert_close(found, {"conv": head.conv(maps[0]), "conv@3": head.conv(maps[3])})
    with pytest.raises(d2trace.InputError, match="Nearest names: conv"):
        d2trace.feature_extractor(head, ["conv@5"])
