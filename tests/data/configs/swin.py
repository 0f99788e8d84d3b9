from detectron2.config import LazyCall
from detectron2.modeling import SwinTransformer

from .small_rcnn import dataloader, model  # noqa: F401

model.backbone.bottom_up = LazyCall(SwinTransformer)(
    embed_dim=8, depths=[2, 2, 1, 1], num_heads=[1, 2, 2, 4]
)
model.backbone.in_features = ["p0", "p1", "p2", "p3"]
