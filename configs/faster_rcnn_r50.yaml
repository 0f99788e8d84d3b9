_BASE_: zoo://COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml
MODEL:
  WEIGHTS: detectron2://COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/model_final_280758.pkl
