# A thin Mask R-CNN that finds the shapes of datasets/shapes.py; tools/train_demo.py trains it.
VERSION: 2
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  DEVICE: cpu
  MASK_ON: true
  PIXEL_STD: [57.0, 57.0, 57.0]
  BACKBONE:
    NAME: build_resnet_fpn_backbone
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
    OUT_FEATURES: [res2, res3, res4, res5]
    STEM_OUT_CHANNELS: 16
    RES2_OUT_CHANNELS: 32
    WIDTH_PER_GROUP: 8
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
    OUT_CHANNELS: 32
  ANCHOR_GENERATOR:
    SIZES: [[16], [32], [64], [128], [256]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    BATCH_SIZE_PER_IMAGE: 64
    PRE_NMS_TOPK_TRAIN: 100
    POST_NMS_TOPK_TRAIN: 100
    PRE_NMS_TOPK_TEST: 200
    POST_NMS_TOPK_TEST: 100
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
    NUM_CLASSES: 3
    BATCH_SIZE_PER_IMAGE: 24
    POSITIVE_FRACTION: 0.34
    SCORE_THRESH_TEST: 0.5
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    POOLER_RESOLUTION: 7
    NUM_FC: 2
    FC_DIM: 64
  ROI_MASK_HEAD:
    NUM_CONV: 2
    CONV_DIM: 16
INPUT:
  MIN_SIZE_TEST: 192
  MAX_SIZE_TEST: 320
