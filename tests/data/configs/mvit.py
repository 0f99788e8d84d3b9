from detectron2.config import LazyCall
from detectron2.modeling import MViT

from .small_rcnn import dataloader, model  # noqa: F401

stages = ["scale2", "scale3", "scale4", "scale5"]
model.backbone.bottom_up = LazyCall(MViT)(
    embed_dim=8, depth=4, num_heads=1, last_block_indexes=(0, 1, 2, 3), out_features=stages
)
model.backbone.in_features = stages
