"""Pass this to --import after `centernet` and `centernet.config`; see docs/own-models.md."""

import torch
from centernet.modeling.dense_heads.centernet import CenterNet
from centernet.modeling.layers.ml_nms import ml_nms
from detectron2.structures import Boxes, Instances

import d2trace


def predict_single_level(self, grids, heatmap, reg_pred, image_sizes, agn_hm, level, **_):
    assert self.only_proposal and not self.center_nms, "written for the CenterNet2 configs"
    heat, reach = heatmap.flatten(), reg_pred[0].flatten(1).t()
    low, high = grids - reach[:, :2], grids + reach[:, 2:]
    boxes = Boxes(torch.cat([low, torch.maximum(high, low + 0.01)], 1))
    found = Instances(
        image_sizes[0], pred_boxes=boxes, scores=heat.sqrt() if self.with_agn_hm else heat
    )
    found.pred_classes = torch.zeros_like(heat).long()
    order = heat.sort(descending=True)[1]
    return [found[order][heat[order] > self.score_thresh][: self.pre_nms_topk_test]]


def nms_and_top_k(self, boxlists, nms=True):
    assert nms, "NMS is what leaves the boxes sorted by score"
    return [ml_nms(found, self.nms_thresh_test)[: self.post_nms_topk_test] for found in boxlists]


d2trace.register_rewrite(CenterNet.predict_single_level, predict_single_level)
d2trace.register_rewrite(CenterNet.nms_and_topK, nms_and_top_k)
