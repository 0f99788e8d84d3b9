"""A detector of one layer, which exports in a moment. Subclasses add their own inference code."""

import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import nn

from d2trace.manifest import Labels
from d2trace.models.info import InputRule, ModelInfo


class Toy(nn.Module):
    """Each cell of a 4 x 4 grid proposes one box."""

    test_score_thresh = 0.3
    test_topk_per_image = 12
    channels = 3

    def __init__(self):
        super().__init__()
        self.cells = nn.Conv2d(self.channels, 7, 8, stride=8)
        nn.init.normal_(self.cells.weight, std=0.1)

    def forward(self, inputs):
        return [self.describe(self.finish(self.detect(one)), one) for one in inputs]

    def detect(self, one):
        cells = self.cells(one["image"][None] / 64 - 2)[0].flatten(1).T
        scores, classes = cells[:, :3].sigmoid().max(1)
        place = torch.arange(16)
        corner = torch.stack([place % 4, place // 4], 1) * 8.0 + cells[:, 3:5].tanh()
        boxes = Boxes(torch.cat([corner, corner + 6 + cells[:, 5:].tanh()], 1))
        found = Instances((32, 32), pred_boxes=boxes, scores=scores, pred_classes=classes)
        found = found[scores.topk(self.test_topk_per_image)[1]]
        found = found[found.scores > self.test_score_thresh]
        return detector_postprocess(found, one["height"], one["width"])

    def finish(self, found):
        return found

    def describe(self, found, one):
        return {"instances": found}


def toy(cls=Toy):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = cls().eval()
    rule = InputRule("RGB", fixed_size=(32, 32), channels=cls.channels)
    model.d2trace_info = ModelInfo(rule, Labels(["a", "b", "c"]))
    return model
