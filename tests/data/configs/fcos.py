from detectron2 import model_zoo
from detectron2.config import LazyCall
from detectron2.modeling import ResNet

from .small_rcnn import dataloader  # noqa: F401

model = model_zoo.get_config("common/models/fcos.py").model
model.backbone.bottom_up.stages = LazyCall(ResNet.make_default_stages)(depth=18, norm="FrozenBN")
model.head.conv_dims = [64]
model.max_detections_per_image = 10
model.test_score_thresh = 0.1
