_BASE_: zoo://COCO-Keypoints/keypoint_rcnn_R_50_FPN_3x.yaml
MODEL:
  WEIGHTS: detectron2://COCO-Keypoints/keypoint_rcnn_R_50_FPN_3x/137849621/model_final_a6e10b.pkl
