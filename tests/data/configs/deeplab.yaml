VERSION: 2
MODEL:
  META_ARCHITECTURE: SemanticSegmentor
  BACKBONE: {NAME: build_resnet_deeplab_backbone}
  RESNETS: {OUT_FEATURES: [res2, res5], RES5_DILATION: 2, STEM_TYPE: deeplab, NORM: SyncBN}
  SEM_SEG_HEAD:
    NAME: DeepLabV3PlusHead
    IN_FEATURES: [res2, res5]
    PROJECT_FEATURES: [res2]
    PROJECT_CHANNELS: [8]
    ASPP_CHANNELS: 16
    NUM_CLASSES: 5
    NORM: SyncBN
