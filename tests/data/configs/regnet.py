from detectron2.config import LazyCall
from detectron2.modeling.backbone import RegNet
from detectron2.modeling.backbone.regnet import ResBottleneckBlock, SimpleStem

from .small_rcnn import dataloader, model  # noqa: F401

model.backbone.bottom_up = LazyCall(RegNet)(
    stem_class=SimpleStem,
    stem_width=8,
    block_class=ResBottleneckBlock,
    depth=4,
    w_a=24.0,
    w_0=16,
    w_m=1.5,
    group_width=8,
    se_ratio=0.25,
    norm="FrozenBN",
    out_features=["s1", "s2", "s3", "s4"],
)
model.backbone.in_features = ["s1", "s2", "s3", "s4"]
