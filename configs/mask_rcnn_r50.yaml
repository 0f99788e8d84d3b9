_BASE_: zoo://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml
MODEL:
  WEIGHTS: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl
