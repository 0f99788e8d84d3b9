from detectron2 import model_zoo

dataloader = model_zoo.get_config("common/data/coco.py").dataloader
resize = dataloader.test.mapper.augmentations[0]
resize.short_edge_length, resize.max_size = 96, 160

model = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
model.backbone.out_channels = 32
model.proposal_generator.head.in_channels = 32
model.proposal_generator.post_nms_topk = (30, 30)
heads = model.roi_heads
heads.box_head.input_shape = {
    "_target_": "detectron2.layers.ShapeSpec",
    "channels": 32,
    "height": 7,
    "width": 7,
}
heads.box_head.fc_dims = [32]
heads.box_predictor.input_shape = {"_target_": "detectron2.layers.ShapeSpec", "channels": 32}
heads.box_predictor.test_topk_per_image = 10
heads.mask_head = None
heads.mask_in_features = None
heads.mask_pooler = None
