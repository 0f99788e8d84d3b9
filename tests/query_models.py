"""A tiny model that classifies masks, with the interface and the loops of Mask2Former's kind."""

from types import SimpleNamespace

import torch
from detectron2.modeling.postprocessing import sem_seg_postprocess
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn
from torch.nn import functional as F

from d2trace.manifest import Labels
from d2trace.models.info import InputRule, ModelInfo


class Queries(nn.Module):
    """Eight queries and four classes, of which the first two are things."""

    metadata = SimpleNamespace(thing_dataset_id_to_contiguous_id={11: 0, 12: 1})
    panoptic_on, overlap_threshold = True, 0.3
    cut = 0.5  # of a pixel's probability, for it to join its query's segment

    def __init__(self):
        super().__init__()
        self.masks, self.classes = nn.Conv2d(3, 8, 4, stride=4), nn.Linear(8, 8 * 5)

    def forward(self, inputs):
        (one,) = inputs
        images = ImageList.from_tensors([one["image"] / 32 - 4], 8)
        with torch.autocast("cpu", enabled=False):
            logits = self.masks(images.tensor.float()) * 3 - 2
        classes = self.classes(logits.tanh().mean((2, 3))).view(8, 5) * 4
        classes = classes - 50 * (one["image"].flatten().amax(0) == 0)  # no segments in the dark
        for least in (-30, -60):  # two pairs of Clips on one tensor, as in an inverse sigmoid
            logits = logits + classes.clamp(-99, 99).clamp(min=least)[:, :1, None] / 99
        steps = torch.linspace(-1, 9, 3).int().tolist()
        if steps != [-1, 4, 9]:
            classes = classes + torch.randn_like(classes)
        logits = F.interpolate(logits, images.tensor.shape[-2:], mode="bilinear")[0]
        logits = sem_seg_postprocess(logits, images.image_sizes[0], one["height"], one["width"])
        result = {"instances": self.instance_inference(classes, logits)}
        # So far from any mask, a runtime's sigmoid may be 0 for every query.
        result["sem_seg"] = torch.einsum("qc,qhw->chw", classes.softmax(1), (logits - 30).sigmoid())
        if self.panoptic_on:
            result["panoptic_seg"] = self.panoptic_inference(classes, logits)
        return [result]

    def instance_inference(self, classes, logits):
        scores, places = classes.softmax(1)[:, :4].flatten().topk(6)
        labels, logits = places % 4, logits[places // 4]
        if self.panoptic_on:
            things = self.metadata.thing_dataset_id_to_contiguous_id.values()
            rows = torch.zeros(6, dtype=torch.bool)
            for n, label in enumerate(labels):
                rows[n] = label in things
            scores, labels, logits = scores[rows], labels[rows], logits[rows]
        fields = {"scores": scores, "pred_classes": labels, "pred_masks": (logits > 0).float()}
        blank = Boxes(torch.zeros(scores.shape[0], 4))
        return Instances(logits.shape[1:], **fields, pred_boxes=blank)

    def panoptic_inference(self, classes, logits):
        scores, labels = classes.sigmoid().max(1)
        sure = (labels < 4) & (scores > 0.6)
        cur_classes, cur_masks = labels[sure], logits[sure].sigmoid()
        cur_prob_masks = cur_masks * scores[sure][:, None, None]
        ids, listed = torch.zeros(logits.shape[1:], dtype=torch.int32), {}
        for query, label in enumerate(cur_classes.tolist()):
            won, area = cur_prob_masks.argmax(0) == query, int((cur_masks[query] >= 0.5).sum())
            shown = won & (cur_masks[query] >= self.cut)
            if area and shown.any() and int(won.sum()) / area >= self.overlap_threshold:
                is_thing = label in self.metadata.thing_dataset_id_to_contiguous_id.values()
                new = {"id": len(listed) + 1, "isthing": is_thing, "category_id": label}
                ids[shown] = listed.setdefault((label, query if is_thing else -1), new)["id"]
        return ids, list(listed.values())


def queries(cls=Queries, **attributes):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = cls().eval()
    vars(model).update(attributes)
    model.d2trace_info = ModelInfo(InputRule("RGB", 36, 60), Labels(list("abcd")))
    return model
