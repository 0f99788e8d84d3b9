# The demo model plus semantic and keypoint heads: tools/train_demo.py --panoptic-keypoints
_BASE_: ../../configs/demo.yaml
MODEL:
  META_ARCHITECTURE: PanopticFPN
  KEYPOINT_ON: true
  ROI_KEYPOINT_HEAD:
    NUM_KEYPOINTS: 3
    CONV_DIMS: [16, 16]
  SEM_SEG_HEAD:
    NUM_CLASSES: 3
    CONVS_DIM: 32
