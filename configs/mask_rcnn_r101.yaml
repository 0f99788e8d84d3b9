_BASE_: zoo://COCO-InstanceSegmentation/mask_rcnn_R_101_FPN_3x.yaml
MODEL:
  WEIGHTS: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_101_FPN_3x/138205316/model_final_a3ec72.pkl
