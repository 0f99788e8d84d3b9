_BASE_: zoo://COCO-PanopticSegmentation/panoptic_fpn_R_50_3x.yaml
MODEL:
  WEIGHTS: detectron2://COCO-PanopticSegmentation/panoptic_fpn_R_50_3x/139514569/model_final_c10459.pkl
