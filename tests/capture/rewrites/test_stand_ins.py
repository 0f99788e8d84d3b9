"""Each stand-in with arithmetic of its own, against the function that it replaces."""

import threading

import pytest
import torch
from detectron2 import layers
from detectron2.layers.mask_ops import paste_masks_in_image
from detectron2.modeling.meta_arch.panoptic_fpn import combine_semantic_and_instance_outputs
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import Boxes, Instances, RotatedBoxes, heatmaps_to_keypoints
from torch.nn import functional as F
from torch.testing import assert_close

from d2trace.capture.rewrites import (
    box_head,
    keypoints,
    panoptic,
    pooler,
    rotated_boxes,
    rotated_nms,
)
from d2trace.capture.rewrites.postprocess import paste
from d2trace.capture.rewrites.registry import rewrites_applied
from d2trace.capture.rewrites.selection import top


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def upright(count, extent):
    return (torch.rand(count, 2, 2) * extent).sort(1).values.flatten(1)


def turned(count):
    return torch.rand(count, 5) * torch.tensor([60, 60, 40, 40, 360]) + torch.tensor(
        [0, 0, 9, 9, -180]
    )


@pytest.mark.parametrize("count", [0, 7, 9000])
def test_top_k_is_constant_and_within_tensorrts_limit(count):
    scores = torch.randperm(count).float()
    values, indices, exists = top(scores, 6000)
    assert values.shape == (6000,) and exists.sum() == min(count, 6000)
    assert torch.equal(indices[exists], scores.argsort(descending=True)[:6000])


@pytest.mark.parametrize("classes", [3, 300])
def test_box_head_selection(classes):
    boxes, scores = upright(60 * classes, 200).view(60, -1), torch.randn(60, classes + 1).softmax(1)
    boxes[5, 0] = torch.nan
    arguments = boxes, scores, (150, 180), 1e-4, 0.5, 40
    wanted, got = (
        fast_rcnn_inference_single_image(*arguments)[0],
        box_head.detect_upright(*arguments)[0],
    )
    assert len(wanted) == 40
    assert torch.equal(got.pred_boxes.tensor, wanted.pred_boxes.tensor)
    assert torch.equal(got.pred_classes, wanted.pred_classes)


def test_pooler_puts_boxes_on_their_levels():
    module = ROIPooler(3, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 0, "ROIAlignV2")
    maps = [torch.randn(2, 2, 160 >> n, 160 >> n) for n in range(4)]
    on_the_edge = torch.tensor([[0.0, 0, 112, 112], [0, 0, 224, 224], [0, 0, 448, 448]])
    boxes = [Boxes(upright(30, 640)), Boxes(on_the_edge)]
    assert torch.equal(pooler.pool(module, maps, boxes), module(maps, boxes))


def test_pasting():
    probabilities, boxes = torch.rand(9, 14, 14), upright(9, 80)
    wanted = paste_masks_in_image(probabilities, boxes, (80, 90))
    assert wanted.sum() > 500 and (paste(probabilities, boxes, (80, 90)) != wanted).sum() <= 1


@pytest.mark.parametrize("extent", [3, 100, 900])
def test_keypoints_are_the_best_pixels(extent):
    maps = F.interpolate(torch.randn(6, 17, 28, 28), scale_factor=2, mode="bilinear")
    boxes = upright(6, extent)
    got, wanted = keypoints.best_pixels(maps, boxes), heatmaps_to_keypoints(maps, boxes)
    assert_close(got[..., 2:], wanted[..., 2:], atol=1e-4, rtol=0)
    assert ((got - wanted)[..., :2].abs().amax(2) < 1e-3).float().mean() > 0.97  # the rest are ties


@pytest.mark.parametrize("size", [(1, 700), (56, 112), (125, 461), (640, 333)])
@pytest.mark.parametrize("roughness", [0, 1e-3, 1])
def test_keypoints_are_exact_on_rough_ridges_and_plateaus(size, roughness):
    maps = torch.randn(3, 17, 56, 56) * roughness * 0.1
    maps[0, :, 20] += 3
    maps[1, :, ::4, ::4] += 3
    maps[2] += 3
    boxes = torch.tensor([[0.0, 0, *size]]).repeat(3, 1) + 0.3
    got, wanted = keypoints.best_pixels(maps, boxes), heatmaps_to_keypoints(maps, boxes)
    assert_close(got[..., 2:], wanted[..., 2:], atol=1e-4, rtol=5e-5)


def test_panoptic_merge():
    corners = torch.rand(30, 2) * 40
    masks = paste(torch.ones(30, 4, 4), torch.cat([corners, corners + 18], 1), (60, 60))
    found = Instances((60, 60), pred_masks=masks, scores=torch.rand(30))
    found.pred_classes = torch.arange(30)
    arguments = found, torch.randint(0, 4, (60, 60)), 0.5, 50, 0.2
    wanted, listed = combine_semantic_and_instance_outputs(*arguments)
    got, rows = panoptic.merge(*arguments)
    assert 3 < sum(s["isthing"] for s in listed) < (found.scores >= 0.2).sum()
    assert torch.equal(got, wanted)
    assert rows[:, :3].tolist() == [[s["id"], s["isthing"], s["category_id"]] for s in listed]


def test_rotated_overlap_and_nms():
    boxes, scores, groups = turned(200), torch.rand(200), torch.randint(0, 2, (200,))
    others = torch.cat([turned(190), boxes[190:]])
    wanted = layers.rotated_boxes.pairwise_iou_rotated(boxes, others).diagonal()
    assert_close(rotated_nms.rotated_iou(boxes, others), wanted, atol=1e-4, rtol=0)
    kept = layers.batched_nms_rotated(boxes, scores, groups, 0.3)
    assert 10 < len(kept) < 150
    assert torch.equal(rotated_nms.grouped_rotated_nms(boxes, scores, groups, 0.3), kept)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_rotated_pooling(sampling_ratio):
    module, maps = layers.ROIAlignRotated((3, 4), 0.5, sampling_ratio), torch.randn(2, 3, 30, 25)
    rois = torch.cat([torch.randint(0, 2, (20, 1)), turned(20)], 1)
    assert_close(rotated_boxes.align(module, maps, rois), module(maps, rois), atol=1e-4, rtol=0)


def test_rotated_clipping():
    tensor = turned(20)
    tensor[:10, 4] = 360.5
    wanted, got = RotatedBoxes(tensor.clone()), RotatedBoxes(tensor.clone())
    wanted.clip((40, 50))
    rotated_boxes.clip(got, (40, 50))
    assert_close(got.tensor, wanted.tensor)


def test_rewrites_nest_and_leave_other_threads_the_original():
    def refuses_infinity():
        try:
            Boxes(torch.full((1, 4), torch.inf)).clip((5, 5))
        except AssertionError:
            seen.append(True)
        else:
            seen.append(False)

    seen, model = [], layers.Conv2d(1, 1, 1)
    with rewrites_applied(model):
        with rewrites_applied(model):
            thread = threading.Thread(target=refuses_infinity)
            thread.start()
            thread.join()
        refuses_infinity()
    refuses_infinity()
    assert seen == [True, False, True]
