_BASE_: zoo://Misc/cascade_mask_rcnn_R_50_FPN_3x.yaml
MODEL:
  WEIGHTS: detectron2://Misc/cascade_mask_rcnn_R_50_FPN_3x/144998488/model_final_480dd8.pkl
