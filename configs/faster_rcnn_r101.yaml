_BASE_: zoo://COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml
MODEL:
  WEIGHTS: detectron2://COCO-Detection/faster_rcnn_R_101_FPN_3x/137851257/model_final_f6e8b1.pkl
