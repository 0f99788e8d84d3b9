"""Detectors that keep their score threshold in other places too, and a config for each."""

from functools import partial
from types import SimpleNamespace

import torch
from detectron2.config import get_cfg
from detectron2.modeling import META_ARCH_REGISTRY
from torch.nn import functional as F

from tests.toy import Toy

KEY = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"
SHARED = {}


def config_of(cls, threshold=0.5):
    if cls.__name__ not in META_ARCH_REGISTRY:
        META_ARCH_REGISTRY.register(cls)
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.META_ARCHITECTURE", cls.__name__, KEY, threshold])
    cfg.merge_from_list(["INPUT.MIN_SIZE_TEST", 32, "INPUT.MAX_SIZE_TEST", 32])
    return cfg


class Configured(Toy):
    """Follows its threshold. It holds its config, and another setting that is also 0.5."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.wide = cfg, cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST
        self.test_score_thresh = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST

    def detect(self, one):
        return super().detect({**one, "image": F.interpolate(one["image"][None], (32, 32))[0]})

    def finish(self, found):
        found.scores = found.scores * (0.4 + self.wide)
        return found[found.scores > self.cutoff()]

    def cutoff(self):
        return self.test_score_thresh


class Copies(Configured):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.least = self.test_score_thresh

    def cutoff(self):
        return self.least


class Derives(Configured):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.limits = SimpleNamespace(by_kind={"all": (1.1 * self.test_score_thresh,)})

    def cutoff(self):
        return self.limits.by_kind["all"][0]


class InABuffer(Configured):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.register_buffer("limits", torch.full((3,), self.test_score_thresh), persistent=False)

    def cutoff(self):
        return self.limits[0]


class InAFunction(Configured):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.cutoff = partial(float, self.test_score_thresh)


class InAGlobal(Configured):
    def __init__(self, cfg):
        super().__init__(cfg)
        SHARED["least"] = self.test_score_thresh

    def cutoff(self):
        return SHARED["least"]


class ReadsItsConfig(Configured):
    def cutoff(self):
        return self.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST


class LooksItUp(Configured):
    def cutoff(self):
        return {0.8: 0.9}.get(self.test_score_thresh, 0.1)


class WritesItDown(Configured):
    def cutoff(self):
        return float(f"{self.test_score_thresh:.1f}")


class CountsTheRest(Configured):
    def finish(self, found):
        found.scores = found.scores * (1 - 0.01 * len(found))
        return found


class EarlierStage(Toy):
    """The last module's threshold is the model's. The first is another setting."""

    def __init__(self):
        super().__init__()
        self.test_score_thresh, self.last = 0.7, torch.nn.Identity()
        self.last.test_score_thresh = 0.8

    def finish(self, found):
        return found[found.scores > self.last.test_score_thresh]


class WithArguments(Copies):
    def __init__(self, threshold, least):
        super().__init__(get_cfg())
        self.test_score_thresh, self.least = threshold, least
