"""Tiny models built with detectron2 alone, so that these tests run on every torch release."""

from types import SimpleNamespace

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints

TINY = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.PIXEL_STD": [58.0, 58.0, 58.0],
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 20,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
    "MODEL.ROI_HEADS.NUM_CLASSES": 2,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8, 8),
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 3,
    "MODEL.RETINANET.NUM_CLASSES": 2,
    "TEST.DETECTIONS_PER_IMAGE": 4,
}


def make_model(name="COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", **settings):
    cfg = get_cfg()
    cfg.merge_from_file(model_zoo.get_config_file(name))
    for key, value in {**TINY, **settings}.items():
        cfg.merge_from_list([key, value])
    torch.manual_seed(0)
    return unsettle(build_model(cfg))


def unsettle(model):
    """Fresh norms are the identity, which would hide one that is skipped or applied twice."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 0.9)
        elif name.endswith(("norm.bias", "running_mean")):
            tensor.normal_(0.05, 0.05)
    return model


def make_instances(height, width, count):
    corners = torch.rand(count, 2) * torch.tensor([width, height]) / 4
    sides = (0.15 + 0.6 * torch.rand(count, 1)) * torch.tensor([width, height])
    boxes = torch.cat([corners, corners + sides], 1)
    points = corners[:, None] + torch.rand(count, 17, 2) * sides[:, None]
    return Instances(
        (height, width),
        gt_boxes=Boxes(boxes),
        gt_classes=torch.arange(count) % 2,
        gt_masks=BitMasks(torch.rand(count, height, width) > 0.5),
        gt_keypoints=Keypoints(torch.cat([points, torch.full((count, 17, 1), 2.0)], 2)),
    )


def make_batch(height=64, width=96, images=2):
    return [
        {
            "image": torch.rand(3, height, width) * 255,
            "instances": make_instances(height, width, 2),
            "sem_seg": torch.randint(3, (height, width)),
        }
        for _ in range(images)
    ]


@pytest.fixture(scope="session")
def tiny():
    """Test modules cannot import this file, so its builders come as a fixture."""
    return SimpleNamespace(
        model=make_model, batch=make_batch, instances=make_instances, unsettle=unsettle
    )
