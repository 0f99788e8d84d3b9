_BASE_: zoo://COCO-Detection/retinanet_R_50_FPN_3x.yaml
MODEL:
  WEIGHTS: detectron2://COCO-Detection/retinanet_R_50_FPN_3x/190397829/model_final_5bd44e.pkl
