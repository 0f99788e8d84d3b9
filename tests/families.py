"""One small model of each supported family, with random weights that find something."""

from importlib.util import find_spec
from pathlib import Path

import pytest

import d2trace

CONFIGS = Path(__file__).parent / "data" / "configs"

SMALL = """INPUT.MIN_SIZE_TEST 96 INPUT.MAX_SIZE_TEST 160 TEST.DETECTIONS_PER_IMAGE 10
MODEL.RESNETS.STEM_OUT_CHANNELS 16 MODEL.FPN.OUT_CHANNELS 32 MODEL.ROI_BOX_HEAD.FC_DIM 32
MODEL.RPN.PRE_NMS_TOPK_TEST 100 MODEL.RPN.POST_NMS_TOPK_TEST 30 MODEL.ROI_MASK_HEAD.CONV_DIM 32
MODEL.ROI_MASK_HEAD.NUM_CONV 1 MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS (16,) MODEL.RETINANET.NUM_CONVS 1
MODEL.SEM_SEG_HEAD.CONVS_DIM 32 MODEL.RESNETS.WIDTH_PER_GROUP 4 """
R18 = SMALL + "MODEL.RESNETS.DEPTH 18 MODEL.RESNETS.RES2_OUT_CHANNELS 64 "
R50 = SMALL + "MODEL.RESNETS.RES2_OUT_CHANNELS 16 "
MASK = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
DEFORM = R50 + "MODEL.RESNETS.DEFORM_ON_PER_STAGE [False,False,False,True] "

# name: (config, overrides, modules to import)
FAMILIES = {
    "faster_rcnn": ("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", R18, ()),
    "mask_rcnn": (MASK, R18, ()),
    "retinanet": ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", R18, ()),
    "c4": ("COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml", R18, ()),
    "dc5": ("COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml", R50, ()),
    "rpn": ("COCO-Detection/rpn_R_50_C4_1x.yaml", R18, ()),
    "fast_rcnn": ("COCO-Detection/fast_rcnn_R_50_FPN_1x.yaml", R18, ()),
    "cascade": ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", R18, ()),
    "keypoint": ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml", R18, ()),
    "semantic": ("Misc/semantic_R_50_FPN_1x.yaml", R18, ()),
    "panoptic": (
        "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
        R18 + "MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH 0.1 "
        "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT 200",
        (),
    ),
    "fcos": (CONFIGS / "fcos.py", "", ()),
    "group_norm": (
        "Misc/mask_rcnn_R_50_FPN_3x_gn.yaml",
        R18 + "MODEL.RESNETS.STEM_OUT_CHANNELS 32 MODEL.ROI_BOX_HEAD.CONV_DIM 32",
        (),
    ),
    "sync_bn": ("Misc/mask_rcnn_R_50_FPN_3x_syncbn.yaml", R18, ()),
    "class_agnostic": ("Misc/mask_rcnn_R_50_FPN_1x_cls_agnostic.yaml", R18, ()),
    "lvis": ("LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", R18, ()),
    "resnext": (
        "COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x.yaml",
        R50 + "MODEL.RESNETS.DEPTH 50 MODEL.RESNETS.NUM_GROUPS 2",
        (),
    ),
    "regnet": (CONFIGS / "regnet.py", "", ()),
    "deformable_v1": (MASK, DEFORM + "MODEL.MASK_ON False", ()),
    "deformable_v2": (MASK, DEFORM + "MODEL.MASK_ON False MODEL.RESNETS.DEFORM_MODULATED True", ()),
    "rotated": (CONFIGS / "rotated.yaml", R18, ()),
    "point_rend": (CONFIGS / "point_rend.yaml", R18, ("detectron2.projects.point_rend",)),
    "deeplab": (CONFIGS / "deeplab.yaml", R50, ("detectron2.projects.deeplab",)),
    "vitdet": (CONFIGS / "vitdet.py", "", ()),
    "swin": (CONFIGS / "swin.py", "", ()),
    "mvit": (CONFIGS / "mvit.py", "", ()),
}
ONLY_ON_MAIN = ("vitdet", "swin", "mvit")


def is_available(family):
    on_main = find_spec("detectron2.modeling.backbone.vit") and find_spec("timm")
    return family not in ONLY_ON_MAIN or bool(on_main)


def build(family, *more):
    if not is_available(family):
        pytest.skip("needs detectron2's git main, and timm")
    config, overrides, imports = FAMILIES[family]
    words = [*overrides.split(), *more]
    return d2trace.build_model(config, overrides=words, imports=imports, random_weights=True)
