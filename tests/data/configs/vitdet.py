from detectron2.config import LazyCall
from detectron2.modeling import SimpleFeaturePyramid, ViT
from detectron2.modeling.backbone.fpn import LastLevelMaxPool

from .small_rcnn import dataloader, model  # noqa: F401

model.backbone = LazyCall(SimpleFeaturePyramid)(
    net=LazyCall(ViT)(
        img_size=192,
        embed_dim=32,
        depth=2,
        num_heads=2,
        window_size=5,
        window_block_indexes=[0],
        use_rel_pos=True,
    ),
    in_feature="last_feat",
    out_channels=32,
    scale_factors=(4.0, 2.0, 1.0, 0.5),
    top_block=LazyCall(LastLevelMaxPool)(),
    norm="LN",
    square_pad=192,
)
